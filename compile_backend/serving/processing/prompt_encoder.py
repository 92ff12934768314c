"""From a request's text to tokens, at a cost that the limit bounds and not the text."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from transformers import PreTrainedTokenizerBase

from accelerate_awq.generation.chat_template import ChatTemplate, TemplateRefusal
from accelerate_awq.serving.errors import APIError
from accelerate_awq.serving.parsers.output_format import OutputFormat
from accelerate_awq.serving.request import Json

_SLICE = 1 << 16  # characters. A tokenizer takes over 100 bytes for each
_SHORT = 1 << 12  # characters, for which that memory does not matter
_TOKENS_PER_CUT = 64  # more than cutting a text can add


class TooLong(Exception):
    pass


class PromptEncoder:
    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer, self._template = tokenizer, ChatTemplate(tokenizer)
        self.output_format = OutputFormat(tokenizer, self._template)
        self._thread = ThreadPoolExecutor(1)

    def render(
        self, messages: list[Json], tools: list[Json], variables: Json | None, add_generation_prompt: bool = True
    ) -> list[str]:
        if not self._template.source:
            cure = "Use /v1/completions, or start the server with --chat-template."
            raise APIError(400, f"This model has no chat template. {cure}", "messages")
        try:
            return self._template.render(messages, tools, variables, add_generation_prompt)
        except TemplateRefusal as error:
            raise APIError(400, str(error), "messages") from error

    def encode_chat(self, pieces: list[str], limit: int) -> list[int]:
        """Raises `TooLong` for a text that is far over the `limit`. One that is near it is the caller's to refuse."""
        if len(pieces) > limit:
            raise TooLong
        self._check(text := "".join(pieces), limit)
        return self._run(lambda: self._template.encode(pieces), len(text))

    def encode(self, text: str, add_special_tokens: bool, limit: int) -> list[int]:
        """As `encode_chat`, but control tokens in the text are those tokens."""
        self._check(text, limit)
        return self._encode(text, add_special_tokens)

    def encode_start(self, text: str, limit: int) -> list[int]:
        return self._encode(text[: 4 * _SLICE], add_special_tokens=False)[:limit]

    def _check(self, text: str, limit: int) -> None:
        count = 0
        for start in range(0, len(text), _SLICE) if len(text) > _SLICE else ():
            count += len(self._encode(text[start : start + _SLICE], add_special_tokens=False)) - _TOKENS_PER_CUT
            if count > limit:
                raise TooLong

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        return self._run(
            lambda: self._tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False), len(text)
        )

    def _run(self, encode: Callable[[], list[int]], length: int) -> list[int]:
        """malloc keeps each thread's peak, so the many threads that read small requests share one for this.

        A text past a slice would hold the others up, and comes from one of the few that read large requests.
        """
        return self._thread.submit(encode).result() if _SHORT < length <= _SLICE else encode()
