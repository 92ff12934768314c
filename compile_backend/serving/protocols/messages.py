"""The shapes of Anthropic's /v1/messages, whole or as events, and of its errors."""

import json
from dataclasses import dataclass, field

from accelerate_awq.serving.errors import APIError
from accelerate_awq.serving.parsers.parts import Arguments, Call, CallEnd, Part
from accelerate_awq.serving.processing.detokenizer import Detokenizer
from accelerate_awq.serving.processing.request_processor import EngineRequest
from accelerate_awq.serving.processing.response_builder import Choice, ResponseBuilder
from accelerate_awq.serving.request import ChatRequest, Json

_ERROR_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    429: "rate_limit_error",
    500: "api_error",
    503: "api_error",
}
_DELTAS = {  # a block's type of delta, and that one's field
    "text": ("text_delta", "text"),
    "thinking": ("thinking_delta", "thinking"),
    "tool_use": ("input_json_delta", "partial_json"),
}


@dataclass
class _Block:
    start: Json  # as it is before any delta
    texts: list[str] = field(default_factory=list)

    def whole(self) -> Json:
        kind = self.start["type"]
        text = "".join(self.texts)
        return self.start | ({"input": json.loads(text)} if kind == "tool_use" else {kind: text})


class MessagesBuilder(ResponseBuilder):
    id_prefix = "msg_"
    trailer = ""

    def __init__(self, detokenizer: Detokenizer, chat: ChatRequest, engine_request: EngineRequest) -> None:
        super().__init__(detokenizer, chat, engine_request)
        (self._choice,) = self.choices.values()
        self._blocks: list[_Block] = []
        self._open_kind: str | None = None  # of the last block

    def first_events(self) -> list[Json]:
        message = self._message([]) | {"stop_reason": None, "stop_sequence": None}
        return [{"type": "message_start", "message": message}]

    def keep_alive_events(self) -> list[Json]:
        return [{"type": "ping"}]

    def last_events(self) -> list[Json]:
        delta = {"type": "message_delta", "delta": self._stop(), "usage": self._usage()}
        return [*self._close(), delta, {"type": "message_stop"}]

    def error_event(self, error: APIError) -> Json:
        return error_body(error)

    def whole(self) -> Json:
        self._events(self._choice)
        return self._message([block.whole() for block in self._blocks]) | self._stop()

    def _events(self, choice: Choice) -> list[Json]:
        return [event for part in choice.parts for event in self._place(part)]

    def _place(self, part: Part) -> list[Json]:
        if isinstance(part, Call):
            return self._open({"type": "tool_use", "id": part.id, "name": part.name, "input": {}})
        if isinstance(part, CallEnd):
            return self._close()
        events = []
        if not isinstance(part, Arguments):
            start = {"type": "text", "text": ""}
            if part.is_reasoning:
                start = {"type": "thinking", "thinking": "", "signature": ""}
            if start["type"] != self._open_kind:
                events = self._open(start)
        block = self._blocks[-1]
        block.texts.append(part.text)
        kind, name = _DELTAS[block.start["type"]]
        return [*events, self._block_event("delta", delta={"type": kind, name: part.text})]

    def _open(self, start: Json) -> list[Json]:
        events = self._close()
        self._blocks.append(_Block(start))
        self._open_kind = start["type"]
        return [*events, self._block_event("start", content_block=start)]

    def _close(self) -> list[Json]:
        events = [] if self._open_kind is None else [self._block_event("stop")]
        self._open_kind = None
        return events

    def _block_event(self, stage: str, **fields: object) -> Json:
        return {"type": f"content_block_{stage}", "index": len(self._blocks) - 1, **fields}

    def _message(self, content: list[Json]) -> Json:
        head = {"id": self.id, "type": "message", "role": "assistant", "model": self.model}
        return head | {"content": content, "usage": self._usage()}

    def _stop(self) -> Json:
        choice = self._choice
        sequence = choice.stop_strings.found if choice.stop_strings else None
        if sequence is not None:
            reason = "stop_sequence"
        elif choice.finish == "length":
            reason = "max_tokens" if choice.num_tokens == self.request.max_tokens else "model_context_window_exceeded"
        else:
            reason = "tool_use" if choice.awaits_results else "end_turn"
        return {"stop_reason": reason, "stop_sequence": sequence}

    def _usage(self) -> Json:
        """Here the input does not include what was cached."""
        return {
            "input_tokens": self.num_prompt_tokens - self.num_cached_tokens,
            "cache_read_input_tokens": self.num_cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": self.num_new_tokens,
            "output_tokens_details": {"thinking_tokens": self._choice.num_reasoning_tokens},
        }


def error_body(error: APIError) -> Json:
    kind = _ERROR_TYPES.get(error.status, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": str(error)}}
