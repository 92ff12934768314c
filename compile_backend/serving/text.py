"""From tokens to text as they come: never half a character, and never the start of a stop string."""

import re
from collections.abc import Sequence
from functools import cache
from typing import Any

from transformers.convert_slow_tokenizer import bytes_to_unicode

_BROKEN = "\ufffd"
_LONGEST_WAIT = 8  # tokens; bytes that are no character by then never will be


class TextStream:
    def __init__(self, tokenizer: Any, context: Sequence[int], stops: Sequence[str]) -> None:
        """`context` is the end of the text that this continues, which decides whether a space comes first."""
        self._tokenizer, self._stops = tokenizer, stops
        self._tokens, self._known = list(context), len(context)  # the first `_known` have been turned into text
        self._held = ""
        self.is_stopped = False

    def add(self, token: int | None, is_last: bool) -> str:
        self._tokens += [] if token is None else [token]
        before, now = (_decode(self._tokenizer, ids) for ids in (self._tokens[: self._known], self._tokens))
        waits = now.endswith(_BROKEN) and len(self._tokens) - self._known < _LONGEST_WAIT
        if is_last or (len(now) > len(before) and not waits):
            self._held += now[len(before) :]
            self._tokens = self._tokens[self._known :]
            self._known = len(self._tokens)
        if found := [at for stop in self._stops if (at := self._held.find(stop)) >= 0]:
            self.is_stopped = True
            return self._held[: min(found)]
        starts = (at for at in range(len(self._held)) if any(stop.startswith(self._held[at:]) for stop in self._stops))
        safe = len(self._held) if is_last else next(starts, len(self._held))
        text, self._held = self._held[:safe], self._held[safe:]
        return text


def spelling(tokenizer: Any, token: int) -> tuple[str, bytes]:
    """A token as it reads in the middle of a text, and its bytes, which may be part of a character."""
    anchor = tokenizer.encode("a", add_special_tokens=False)[-1:]
    before, now = (_decode(tokenizer, ids, skip=False) for ids in (anchor, [*anchor, token]))
    if _BROKEN not in (text := now[len(before) :]):
        return text, text.encode()
    piece = tokenizer.convert_ids_to_tokens(token)
    if match := re.fullmatch("<0x([0-9A-F]{2})>", piece):
        raw = bytes.fromhex(match[1])
    else:
        raw = bytes(map(_byte_of().__getitem__, piece)) if set(piece) <= _byte_of().keys() else text.encode()
    return raw.decode(errors="backslashreplace"), raw


def _decode(tokenizer: Any, ids: Sequence[int], skip: bool = True) -> str:
    return tokenizer.decode(ids, skip_special_tokens=skip, clean_up_tokenization_spaces=False)


@cache
def _byte_of() -> dict[str, int]:
    return {letter: byte for byte, letter in bytes_to_unicode().items()}
