"""The shapes of /v1/responses, whole or as events."""

import uuid
from itertools import count

from accelerate_awq.serving.errors import APIError
from accelerate_awq.serving.parsers.parts import Arguments, Call, CallEnd, Part, Text
from accelerate_awq.serving.processing.detokenizer import Detokenizer
from accelerate_awq.serving.processing.request_processor import EngineRequest
from accelerate_awq.serving.processing.response_builder import Choice, ResponseBuilder
from accelerate_awq.serving.protocols.responses_request import ResponsesRequest
from accelerate_awq.serving.request import ChatRequest, Json

_ECHOED = {"instructions", "metadata", "temperature", "top_p", "max_output_tokens", "reasoning", "text"}
_CALL_FIELDS = {"function_call": "arguments", "custom_tool_call": "input"}


class ResponsesBuilder(ResponseBuilder):
    id_prefix = "resp_"
    trailer = ""

    def __init__(
        self, detokenizer: Detokenizer, chat: ChatRequest, engine_request: EngineRequest, original: ResponsesRequest
    ) -> None:
        super().__init__(detokenizer, chat, engine_request)
        (self._choice,) = self.choices.values()
        self._numbers = count()
        self._names = original.namespaced_names()
        self._settings = dict.fromkeys(_ECHOED) | {"tools": [], "tool_choice": "auto"}
        self._settings |= original.model_dump(include={*self._settings}, by_alias=True, exclude_none=True)
        self._settings["parallel_tool_calls"] = chat.parallel_tool_calls is not False
        self._items: list[Json] = []  # that are done
        self._open: Json | None = None  # the item that is being written
        self._texts: list[str] = []  # of that

    def first_events(self) -> list[Json]:
        response = self._response("in_progress")
        return [self._event(kind, response=response) for kind in ("created", "in_progress")]

    def keep_alive_events(self) -> list[Json]:
        """An event, as a client may time those and not the bytes."""
        return [self._event("in_progress", response=self._response("in_progress") | {"output": []})]

    def last_events(self) -> list[Json]:
        return [self._event(self._status, response=self._response(self._status))]

    def error_event(self, error: APIError) -> Json:
        reason = {"code": "server_error" if error.status >= 500 else "invalid_prompt", "message": str(error)}
        return self._event("failed", response=self._response("failed") | {"error": reason})

    def whole(self) -> Json:
        for part in self._choice.parts:
            self._place(part)
        self._close(self._status)
        return self._response(self._status)

    @property
    def _status(self) -> str:
        return "incomplete" if self._choice.finish == "length" else "completed"

    def _events(self, choice: Choice) -> list[Json]:
        events = [event for part in choice.parts for event in self._place(part)]
        return events + self._close(self._status) if choice.finish else events

    def _place(self, part: Part) -> list[Json]:
        if isinstance(part, Text):
            return self._place_text(part)
        if isinstance(part, Call):
            return self._close("completed") + self._open_call(part)
        assert self._open is not None
        if isinstance(part, Arguments):
            self._texts.append(part.text)
            return [self._call_event(self._open, "delta", delta=part.text)]
        return self._close_call(self._open, part)

    def _place_text(self, part: Text) -> list[Json]:
        kind = "reasoning" if part.is_reasoning else "message"
        events = []
        if self._open is None or self._open["type"] != kind:
            events = self._close("completed")
            self._open = _item("rs", kind, summary=[]) if part.is_reasoning else _item("msg", kind, role="assistant")
            events.append(self._item_event("added", self._open | {"content": []}))
            events.append(self._part_event(self._open, "content_part.added", part=_content(kind, "")))
        self._texts.append(part.text)
        return [*events, self._text_event(self._open, "delta", delta=part.text)]

    def _open_call(self, call: Call) -> list[Json]:
        prefix, kind = ("ctc", "custom_tool_call") if call.is_custom else ("fc", "function_call")
        self._open = _item(prefix, kind, call_id=call.id, name=call.name) | self._names.get(call.name, {})
        self._open[_CALL_FIELDS[kind]] = ""
        return [self._item_event("added", self._open)]

    def _close_call(self, item: Json, end: CallEnd) -> list[Json]:
        """One that broke off ends empty, so that no client acts on a part of it."""
        text = {_CALL_FIELDS[item["type"]]: "".join(self._texts)}
        self._open = None
        self._texts = []
        if not end.is_complete:
            return [self._done(item | {"status": "incomplete"})]
        return [
            self._call_event(item, "done", name=item["name"], **text),
            self._done(item | text | {"status": "completed"}),
        ]

    def _call_event(self, item: Json, stage: str, **fields: object) -> Json:
        kind = f"{item['type']}_{_CALL_FIELDS[item['type']]}.{stage}"
        return self._event(kind, item_id=item["id"], output_index=len(self._items), **fields)

    def _close(self, status: str) -> list[Json]:
        if (item := self._open) is None:
            return []
        content = _content(item["type"], "".join(self._texts))
        self._open, self._texts = None, []
        return [
            self._text_event(item, "done", text=content["text"]),
            self._part_event(item, "content_part.done", part=content),
            self._done(item | {"content": [content], "status": status}),
        ]

    def _done(self, item: Json) -> Json:
        event = self._item_event("done", item)
        self._items.append(item)
        return event

    def _text_event(self, item: Json, stage: str, **fields: object) -> Json:
        if item["type"] == "reasoning":
            return self._part_event(item, f"reasoning_text.{stage}", **fields)
        return self._part_event(item, f"output_text.{stage}", **fields, logprobs=[])

    def _part_event(self, item: Json, kind: str, **fields: object) -> Json:
        return self._event(kind, item_id=item["id"], output_index=len(self._items), content_index=0, **fields)

    def _item_event(self, stage: str, item: Json) -> Json:
        return self._event(f"output_item.{stage}", output_index=len(self._items), item=item)

    def _event(self, kind: str, **fields: object) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}

    def _response(self, status: str) -> Json:
        read, written = self.num_prompt_tokens, self.num_new_tokens
        usage = {
            "input_tokens": read,
            "input_tokens_details": {"cached_tokens": self.num_cached_tokens, "cache_write_tokens": 0},
            "output_tokens": written,
            "output_tokens_details": {"reasoning_tokens": self._choice.num_reasoning_tokens},
            "total_tokens": read + written,
        }
        head = {"id": self.id, "object": "response", "created_at": self.created, "model": self.model, "store": False}
        return (head | self._settings) | {
            "status": status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
            "output": list(self._items),
            "usage": None if status == "in_progress" else usage,
        }


def _item(prefix: str, kind: str, **fields: object) -> Json:
    return {"id": f"{prefix}_{uuid.uuid4().hex}", "type": kind, "status": "in_progress", **fields}


def _content(kind: str, text: str) -> Json:
    if kind == "reasoning":
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": []}
