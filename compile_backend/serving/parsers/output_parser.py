"""An answer's text as it comes, told apart into thought, content and tool calls."""

import json
import uuid
from typing import Any, NamedTuple

from transformers.utils.chat_parsing import ResponseParser

from accelerate_awq.serving.parsers.formats import NO_ANCHOR, CallFormat, Calls
from accelerate_awq.serving.parsers.output_format import MARK, OutputFormat
from accelerate_awq.serving.parsers.tools import ToolUse
from accelerate_awq.serving.request import Json

_REASONING_FIELDS = ("reasoning_content", "thinking")
_UNREADABLE = (ValueError, KeyError, TypeError, RecursionError)


class Text(NamedTuple):
    text: str
    is_reasoning: bool = False


class Call(NamedTuple):
    id: str
    name: str
    arguments: str


class Parser:
    """For plain text. Its subclasses find more in it."""

    def __init__(self) -> None:
        self.markers: dict[int, str] = {}  # the tokens that must reach it, and as what
        self.in_reasoning = False

    def feed(self, text: str, is_last: bool) -> list[Text | Call]:
        return [Text(text)] if text else []


class _EventParser(Parser):
    def __init__(self, parser: ResponseParser) -> None:
        super().__init__()
        self._parser, self._strips = parser, False
        self._parts(parser.initial_events)

    def feed(self, text: str, is_last: bool) -> list[Text | Call]:
        return self._parts(self._parser.feed(text) + (self._parser.finalize()[1] if is_last else []))

    def _parts(self, events: list[Json]) -> list[Text | Call]:
        parts: list[Text | Call] = []
        for event in events:
            kind, name = event["type"], event["field"]
            if kind == "region_chunk" and name in ("content", *_REASONING_FIELDS):
                text = event["text"].replace(MARK, "")
                if text := text.lstrip() if self._strips else text:
                    parts.append(Text(text, name != "content"))
                    self._strips = False
            elif name in _REASONING_FIELDS:
                self.in_reasoning, self._strips = kind == "region_open", True
            elif (kind, name) == ("region_close", "tool_calls"):
                parts += self._calls(event["value"])
                self._strips = isinstance(parts[-1], Call)
        return parts

    def _calls(self, value: Any) -> list[Text | Call]:
        raise NotImplementedError


class FormatParser(_EventParser):
    """For one of our formats. What only looks like a call, or is cut short, comes back as content."""

    def __init__(self, output_format: OutputFormat, tools: ToolUse, reasoning_state: str) -> None:
        fields: Json = {"content": {}}
        if output_format.reasoning and reasoning_state != "closed":
            opening, closing = map(output_format.pattern, output_format.reasoning)
            opening = r"\A\0" if reasoning_state == "open" else rf"\A\s{{0,8}}{opening}"
            fields["reasoning_content"] = {"open_pattern": opening, "close_pattern": rf"\n{{0,2}}{closing}"}
        self._format, self._tools = output_format.calls if tools.allowed else None, tools
        if (calls := self._format) is not None:
            opening = output_format.pattern(calls.opening)
            opening = rf"\s{{0,8}}{opening}" + (r"|\A\s{0,8}\{" if calls.is_bare else "")
            fields["tool_calls"] = {"open_pattern": f"(?P<opening>{opening})", "transform": ["{opening}", "{content}"]}
            fields["tool_calls"] |= {"content_args": {"strip": False}}
            if calls.closing:
                fields["tool_calls"]["close_pattern"] = f"(?<={output_format.pattern(calls.closing)})"
        super().__init__(ResponseParser(NO_ANCHOR | {"fields": fields}, prefix=""))
        self.markers = {token_id: MARK + text for text, token_id in output_format.token_ids.items()}
        if reasoning_state == "open":
            self.feed("\0", is_last=False)

    def _calls(self, value: list[str]) -> list[Text | Call]:
        text = "".join(value).replace(MARK, "")
        try:
            return _checked(self._read(text, self._format) if self._format else [])
        except _UNREADABLE:
            return [Text(text)]

    def _read(self, text: str, calls: CallFormat) -> Calls:
        found = calls.read(text.strip().removeprefix(calls.opening).removesuffix(calls.closing), self._tools.offered)
        names = [tool["function"]["name"] for tool in self._tools.offered]
        return [] if calls.is_bare and not all(name in names for name, _ in found) else found


class OwnParser(_EventParser):
    """For a tokenizer's `response_template`. From a call that cannot be read onwards, all is content."""

    def __init__(self, output_format: OutputFormat, tools: ToolUse, prompt: str) -> None:
        offered: list[Any] = tools.offered
        super().__init__(ResponseParser(output_format.own or {}, prefix=prompt, tools=offered))
        self.markers, self._unsent, self._has_failed = output_format.own_markers, "", False

    def feed(self, text: str, is_last: bool) -> list[Text | Call]:
        self._unsent += text
        try:
            parts = None if self._has_failed else super().feed(text, is_last)
        except _UNREADABLE:
            parts, self._has_failed = None, True
        if parts is None:
            parts = Parser.feed(self, self._unsent, is_last)
        self._unsent = "" if parts else self._unsent
        return parts

    def _calls(self, value: Json | list[Json]) -> list[Text | Call]:
        functions = (call.get("function", call) for call in (value if isinstance(value, list) else [value]))
        return _checked([(function["name"], function["arguments"]) for function in functions])


def _checked(calls: Calls) -> list[Text | Call]:
    if not calls or not all(isinstance(name, str) and isinstance(arguments, dict) for name, arguments in calls):
        raise ValueError("no call")
    return [
        Call(f"call_{uuid.uuid4().hex[:24]}", name, json.dumps(arguments, ensure_ascii=False, allow_nan=False))
        for name, arguments in calls
    ]
