"""From a request's text to tokens, at a cost that the limit bounds and not the text."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import get_args

from transformers import PreTrainedTokenizerBase

from accelerate_awq.generation.chat_template import ChatTemplate, TemplateRefusal
from accelerate_awq.generation.seams import secret_mark
from accelerate_awq.serving.errors import APIError
from accelerate_awq.serving.parsers.output_format import OutputFormat
from accelerate_awq.serving.processing.conversation import template_messages, with_tools_described
from accelerate_awq.serving.processing.roles import arranged
from accelerate_awq.serving.request import ChatRequest, Effort, Json, reasoning_switch

_EFFORTS = get_args(Effort)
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
        self._takes_effort = cache(self._try_effort)

    def render_chat(self, chat: ChatRequest, tools: list[Json], template: ChatTemplate | None = None) -> list[str]:
        """The prompt's text, in the pieces that `encode_chat` takes. Images may need another `template`."""
        template = template or self._template
        if not template.source:
            hint = "Use /v1/completions, or start the server with --chat-template."
            raise APIError(400, f"This model has no chat template. {hint}", "messages")
        variables = self._reasoning_variables(chat.reasoning_effort) | (chat.chat_template_kwargs or {})
        render = partial(template.render, variables=variables, add_generation_prompt=chat.starts_a_turn)
        messages = template_messages(chat.messages, self.output_format)
        if tools and not self.output_format.conventions.shows_tools:
            messages = with_tools_described(messages, tools)
        try:
            messages = arranged(messages, partial(render, tools=tools[:1]), self.output_format.conventions)
            if chat.continue_final_message:
                return _continued(messages, partial(render, tools=tools))
            return render(messages, tools)
        except TemplateRefusal as error:
            raise APIError(400, str(error), "messages") from error

    def _reasoning_variables(self, effort: Effort | None) -> Json:
        """A template that knows only some efforts gets the nearest of those."""
        if effort is None:
            return {}
        variables: Json = reasoning_switch(effort != "none")
        distances = {other: abs(index - _EFFORTS.index(effort) - 0.25) for index, other in enumerate(_EFFORTS)}
        for nearest in sorted(_EFFORTS if effort == "none" else _EFFORTS[1:], key=distances.__getitem__):
            if self._takes_effort(nearest):
                return variables | {"reasoning_effort": nearest}
        return variables

    def _try_effort(self, effort: str) -> bool:
        variables = reasoning_switch(effort != "none") | {"reasoning_effort": effort}
        try:
            self._template.render([{"role": "user", "content": "?"}], variables=variables)
        except TemplateRefusal:
            return False
        return True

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


def _continued(messages: list[Json], render: Callable[[list[Json]], list[str]]) -> list[str]:
    """The prompt up to the end of the last message's text."""
    *earlier, last = messages
    if last["role"] != "assistant" or "tool_calls" in last:
        raise APIError(400, "Only a last message of the assistant's, without calls, can be continued.", "messages")
    mark = secret_mark()
    pieces = render([*earlier, last | {"content": last["content"] + mark}])
    for index, piece in enumerate(pieces):
        if mark in piece:
            return [*pieces[:index], piece.partition(mark)[0]]
    raise APIError(400, "The model's chat template leaves out the message that is to be continued.", "messages")
