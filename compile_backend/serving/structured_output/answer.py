"""The grammar of a whole answer: reasoning, and then structured content, tool calls or free text."""

import json
from dataclasses import replace

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from accelerate_awq.serving.parsers.formats import JSON, CallFormat, Envelope, Layout, Members, Tags
from accelerate_awq.serving.parsers.output_format import OutputFormat, Start
from accelerate_awq.serving.parsers.schemas import SchemaError
from accelerate_awq.serving.parsers.tools import ToolUse
from accelerate_awq.serving.request import Json, StructuredOutputs
from accelerate_awq.serving.structured_output.arguments import arguments_rule
from accelerate_awq.serving.structured_output.lark import SPACE, Lark, either, quoted

_PROSE = r"/\s*[^\s{](?s:.*)/"


def answer_grammar(
    output_format: OutputFormat, structure: StructuredOutputs | None, tools: ToolUse, start: Start | None
) -> str:
    """Without a `start`, the answer is a raw completion, with no markup around it."""
    lark = Lark(output_format.markup)
    content = None if structure is None or tools.is_required else _content(lark, structure)
    if start is None:
        source = lark.source(content or "")
    else:
        source = lark.source(
            _AnswerRules(lark, output_format.layout, start).answer(content, output_format.calls, tools)
        )
    if structure is None or structure.grammar is None:
        return source
    try:
        own = any_to_lark(structure.grammar)
    except Exception as error:  # it has no narrower type
        raise SchemaError(f"it is neither Lark nor GBNF ({str(error)[:200]})") from error
    return json.dumps({"grammars": [{"lark_grammar": source}, {"name": "content", "lark_grammar": own}]})


def _content(lark: Lark, structure: StructuredOutputs) -> str:
    if structure.json_schema is not None:
        return lark.json(structure.json_schema)
    if structure.choice is not None:
        return lark.terminal(either([quoted(text) for text in structure.choice]))
    if structure.regex is not None:
        return lark.terminal(f"/{regex_to_lark(structure.regex, 'd')}/")
    return "@content"


class _AnswerRules:
    def __init__(self, lark: Lark, layout: Layout, start: Start) -> None:
        self._lark = lark
        self._layout = layout
        self._start = start
        self._next_message = lark.literal(layout.message_start)
        self._space = "" if layout.content_starts else SPACE

    def answer(self, content: str | None, calls: CallFormat | None, tools: ToolUse) -> str:
        options = [] if content is None else [self._around(content)]
        if calls is not None and tools.allowed:
            options += self._with_calls(calls, tools, has_text=content is None and not tools.is_required)
        end = f"({self._lark.literal(self._layout.answer_end)})?" if self._layout.answer_end else ""
        return f"{self._reasoning()} {either(options)} {end}"

    def _reasoning(self) -> str:
        rest = f"{self._lark.until(self._layout.reasoning_end)} {self._next_message} {self._space}"
        if self._start is Start.BEFORE_REASONING:
            return f"({self._space} {self._lark.literal(self._layout.reasoning_start)} {rest})?"
        return rest if self._start is Start.IN_REASONING else ""

    def _content_start(self) -> str:
        if self._start is Start.IN_CONTENT or not self._layout.content_starts:
            return ""
        return either([self._lark.literal(markup) for markup in self._layout.content_starts if "$ANY" not in markup])

    def _around(self, content: str) -> str:
        end = self._lark.literal(self._layout.content_end)
        return f"{self._content_start()} {content} {f'({end})?' if end else ''}"

    def _with_calls(self, calls: CallFormat, tools: ToolUse, has_text: bool) -> list[str]:
        lark = self._lark
        opening = lark.literal(calls.opening)
        rest = self._after_opening(calls, tools)
        if self._layout.content_starts:
            end = self._layout.content_end
            before = (
                f"{self._content_start()} {lark.until(end) if has_text else lark.literal(end)} {self._next_message}"
            )
            options = [f"({before}){'' if self._start is Start.IN_CONTENT else '?'} {opening} {rest}"]
            return [*options, self._around(lark.terminal(lark.without(end)))] if has_text else options
        if calls.is_opening_optional and isinstance(calls.arguments, Envelope):
            if has_text:
                return [f"({opening})? {rest}", lark.terminal(_PROSE)]
            if tools.is_required:  # otherwise a bare call would begin as structured content does
                return [f"({opening})? {rest}"]
        if has_text:
            return [lark.terminal(lark.without(calls.opening)), f"{lark.until(calls.opening)} {rest}"]
        return [f"{SPACE} {opening} {rest}"]

    def _after_opening(self, calls: CallFormat, tools: ToolUse) -> str:
        lark = self._lark
        call = lark.rule(either([self._call(calls, tool["function"]) for tool in tools.allowed]))
        closing = lark.literal(calls.closing)
        more = ""
        if calls.is_parallel and tools.is_parallel:
            if calls.separator is None:
                more = f"({closing} {self._next_message} {self._space} {lark.literal(calls.opening)} {call})*"
            else:
                more = f"({lark.literal(calls.separator)} {call})*"
        if self._layout.message_start:  # the last message may end with the turn
            closing = f"({closing})?"
        return f"{call} {more} {closing} {self._space}"

    def _call(self, calls: CallFormat, function: Json) -> str:
        if calls.falls_back_on_json:
            with self._lark.attempt():
                return self._call_in(calls, function)
            if isinstance(calls.arguments, Tags):
                calls = replace(calls, heads=("\n",), arguments=Envelope(), tail="")
            else:
                calls = replace(calls, arguments=Members())
            calls = replace(calls, syntax=JSON)
        return self._call_in(calls, function)

    def _call_in(self, calls: CallFormat, function: Json) -> str:
        lark = self._lark
        name = quoted(function["name"])
        heads = [lark.literal(head, NAME=name) for head in calls.heads if head and "$ANY" not in head]
        arguments = arguments_rule(lark, calls, function["parameters"])
        if isinstance(calls.arguments, Envelope):
            ends = either([lark.literal(end) for end in calls.arguments.ends])
            arguments = f"{lark.literal(calls.arguments.start, NAME=name)} {arguments} {ends}"
        return f"{either(heads) if heads else ''} {arguments} {lark.literal(calls.tail)}"
