"""The parser for a model that writes none of our formats, but whose tokenizer describes its answers."""

import json
from typing import Any

from transformers.utils.chat_parsing import ResponseParser

from accelerate_awq.serving.parsers.output_format import OutputFormat
from accelerate_awq.serving.parsers.output_parser import Parser
from accelerate_awq.serving.parsers.parts import CallWriter, Part, Text
from accelerate_awq.serving.parsers.tools import ToolUse
from accelerate_awq.serving.request import Json

_REASONING_FIELDS = ("reasoning_content", "thinking")
_UNREADABLE = (ValueError, KeyError, TypeError, RecursionError)


class ResponseTemplateParser(Parser):
    """transformers gives a call only when it is whole. From one that cannot be read onwards, all is content."""

    def __init__(self, output_format: OutputFormat, tools: ToolUse, prompt: str) -> None:
        super().__init__()
        offered: list[Any] = tools.offered
        self.markers = output_format.response_template_tokens
        self._tools = tools
        self._parser = ResponseParser(output_format.response_template or {}, prefix=prompt, tools=offered)
        self._skips_space = False
        self._unsent: list[str] = []
        self._has_failed = False
        self._parts(self._parser.initial_events)

    def feed(self, text: str, is_last: bool) -> list[Part]:
        self._unsent.append(text)
        parts: list[Part] = []
        if not self._has_failed:
            try:
                parts = self._parts(self._parser.feed(text) + (self._parser.finalize()[1] if is_last else []))
            except _UNREADABLE:
                self._has_failed = True
        if self._has_failed:
            parts = super().feed("".join(self._unsent), is_last)
        if parts:
            self._unsent.clear()
        return parts

    def _parts(self, events: list[Json]) -> list[Part]:
        parts: list[Part] = []
        for event in events:
            kind = event["type"]
            name = event["field"]
            if kind == "region_chunk" and name in ("content", *_REASONING_FIELDS):
                text = event["text"].lstrip() if self._skips_space else event["text"]
                if text:
                    parts.append(Text(text, name != "content"))
                    self._skips_space = False
            elif name in _REASONING_FIELDS:
                self.in_reasoning = kind == "region_open"
                self._skips_space = True
            elif (kind, name) == ("region_close", "tool_calls"):
                self._add_calls(parts, event["value"] if isinstance(event["value"], list) else [event["value"]])
                self._skips_space = True
        return parts

    def _add_calls(self, parts: list[Part], calls: list[Json]) -> None:
        if not calls:
            raise ValueError("no call")
        for call in calls:
            function = call.get("function", call)
            if not isinstance(function["name"], str) or not isinstance(function["arguments"], dict):
                raise ValueError("no call")
            writer = CallWriter(parts, self._tools)
            writer.name = function["name"]
            writer.finish(json.dumps(function["arguments"], ensure_ascii=False, allow_nan=False))
