"""From tokens to text as they come: never half a character, and never the start of a stop string."""

import re
from collections.abc import Mapping, Sequence
from functools import cache

from tokenizers import Tokenizer, models
from tokenizers.decoders import Decoder, DecodeStream
from transformers import PreTrainedTokenizerBase
from transformers.convert_slow_tokenizer import bytes_to_unicode

_LONGEST_WAIT = 32  # tokens; bytes that are no character by then never will be


class Detokenizer:
    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.backend: Tokenizer = getattr(tokenizer, "backend_tokenizer", None) or _backend_for(tokenizer)
        # Decoders treat the start of a text specially. After this word, tokens read as in the middle of one.
        self.anchor: list[int] = tokenizer.encode("a", add_special_tokens=False)[-1:]
        self.special_ids = {token_id for token_id, token in tokenizer.added_tokens_decoder.items() if token.special}
        self.special_ids |= set(tokenizer.all_special_ids)
        self.spelling = cache(self._spelling)

    def after(self, context: list[int], ids: list[int], skip_special_tokens: bool) -> str:
        before, now = (self.backend.decode(each, skip_special_tokens) for each in (context, context + ids))
        return now[len(before) :]

    def _spelling(self, token_id: int) -> tuple[str, bytes]:
        """A token as it reads in the middle of a text, and its bytes, which may be part of a character."""
        if "\ufffd" not in (text := self.after(self.anchor, [token_id], skip_special_tokens=False)):
            return text, text.encode()
        piece = self.backend.id_to_token(token_id) or ""
        if match := re.fullmatch("<0x([0-9A-F]{2})>", piece):
            raw = bytes.fromhex(match[1])
        else:
            raw = bytes(map(_byte_of().__getitem__, piece)) if set(piece) <= _byte_of().keys() else text.encode()
        return raw.decode(errors="backslashreplace"), raw


class TextStream:
    def __init__(
        self,
        detokenizer: Detokenizer,
        continues: bool = False,
        markers: Mapping[int, str] | None = None,
        skip_special_tokens: bool = True,
    ) -> None:
        """`continues` says that text comes before, so that a first space is kept. `markers` respell tokens."""
        self._detokenizer = detokenizer
        self._markers = markers or {}
        self._skips = skip_special_tokens
        self._start(detokenizer.anchor if continues else [])

    def add(self, token_id: int | None, is_last: bool) -> str:
        text = ""
        if token_id is not None:
            text = self._flush() + self._markers[token_id] if token_id in self._markers else self._step(token_id)
        return text + self._flush() if is_last else text

    def _start(self, context: list[int]) -> None:
        self._stream, self._context, self._pending = DecodeStream(context, self._skips), context, list[int]()

    def _step(self, token_id: int) -> str:
        if self._skips and token_id in self._detokenizer.special_ids:
            return ""
        self._pending.append(token_id)
        try:
            text = self._stream.step(self._detokenizer.backend, token_id)
        except Exception:  # it has no narrower type. With byte fallback, a stray byte spoils characters already sent
            return self._flush()
        if text is None:
            return self._flush() if len(self._pending) >= _LONGEST_WAIT else ""
        self._context, self._pending = self._detokenizer.anchor, []
        return text

    def _flush(self) -> str:
        text = self._detokenizer.after(self._context, self._pending, self._skips) if self._pending else ""
        self._start(self._detokenizer.anchor)
        return text


class StopStrings:
    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""
        self.found: str | None = None

    def add(self, text: str) -> str:
        """What is certain to come before any of them."""
        held = self._held + text
        places = {stop: held.find(stop) for stop in self._stops if stop in held}
        if places:
            self.found = min(places, key=places.__getitem__)
            self._held = ""
            return held[: places[self.found]]
        starts = (at for at in range(len(held)) if any(stop.startswith(held[at:]) for stop in self._stops))
        safe = next(starts, len(held))
        self._held = held[safe:]
        return held[:safe]

    def flush(self) -> str:
        held = self._held
        self._held = ""
        return held


class _Joiner:
    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer = tokenizer

    def decode_chain(self, tokens: list[str]) -> list[str]:
        return [self._tokenizer.convert_tokens_to_string(tokens)]


def _backend_for(tokenizer: PreTrainedTokenizerBase) -> Tokenizer:
    """One that only decodes, for a tokenizer that is written in Python."""
    backend = Tokenizer(models.WordLevel(tokenizer.get_vocab()))
    backend.decoder = Decoder.custom(_Joiner(tokenizer))
    return backend


@cache
def _byte_of() -> dict[str, int]:
    return {letter: byte for byte, letter in bytes_to_unicode().items()}
