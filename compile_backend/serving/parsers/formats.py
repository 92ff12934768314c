"""How each family of models writes its thoughts and its tool calls."""

import json
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from transformers.utils.chat_parsing import parse_response

from accelerate_awq.serving.request import Json

Calls = list[tuple[str, Json]]  # names and arguments

NO_ANCHOR = {"start_anchor": "\0"}  # a response template must have one, but is given no prompt here
REASONING_MARKERS = (("<think>", "</think>"), ("<|channel>thought\n", "<channel|>"), ("[THINK]", "[/THINK]"))

_NAME = r"(?P<name>[\w.:/-]+)"
_GEMMA_QUOTE = '<|"|>'


def _finite(number: str) -> float:
    return max(min(float(number), sys.float_info.max), -sys.float_info.max)


_DECODER = json.JSONDecoder(parse_float=_finite, strict=False)


@dataclass(frozen=True)
class CallFormat:
    """A grammar writes `opening start head ARGUMENTS tail`, then `between head ARGUMENTS tail` and so on, then `end`.

    The arguments are JSON there, also where the model has a dialect of its own, so that any schema can be enforced.
    """

    sample: str  # what its chat template makes of f(key="value"), but for white space
    read: Callable[[str, list[Json]], Calls]  # from what follows `opening`, and the tools. Raises ValueError
    opening: str
    closing: str = ""  # without one, calls run to the end of the answer
    start: str = ""
    head: str = '{"name": "NAME", "arguments": '
    tail: str = "}"
    between: str = ""  # without one, an answer has a single call
    end: str = ""
    inner_tokens: tuple[str, ...] = ()
    end_tokens: tuple[str, ...] = ()  # with which the model waits for the results
    is_bare: bool = False  # whether `opening` may be left out
    has_short_ids: bool = False


def _read_json(text: str, _: list[Json]) -> Calls:
    found, calls = _DECODER.decode(text), []
    for call in found if isinstance(found, list) else [found]:
        arguments = call.get("arguments", call.get("parameters")) if isinstance(call, dict) else None
        if arguments is None:
            raise ValueError("no call")
        calls.append((call.get("name"), _DECODER.decode(arguments) if isinstance(arguments, str) else arguments))
    return calls


def _read_mistral(text: str, _: list[Json]) -> Calls:
    head = re.compile(rf"\s*(?:\[TOOL_CALLS\])?{_NAME}(?:\[CALL_ID\]\w*)?\[ARGS\]\s*")
    calls, position, text = [], 0, text.rstrip()
    while position < len(text):
        if (match := head.match(text, position)) is None:
            raise ValueError("no call")
        arguments, position = _DECODER.raw_decode(text, match.end())
        calls.append((match["name"], arguments))
    return calls


def _read_gemma(text: str, tools: list[Json]) -> Calls:
    if (match := re.fullmatch(rf"call:{_NAME}(?P<arguments>\{{.*)", text, re.DOTALL)) is None:
        raise ValueError("no call")
    try:
        return [(match["name"], _DECODER.decode(match["arguments"]))]
    except ValueError:
        dialect = {"unquoted_keys": True, "string_delims": [[_GEMMA_QUOTE, _GEMMA_QUOTE]]}
        return _read_dialect(match, "json", dialect, [])


def _read_xml(text: str, tools: list[Json]) -> Calls:
    if (match := re.fullmatch(rf"\s*<function={_NAME}>(?P<arguments>.*)</function>\s*", text, re.DOTALL)) is None:
        return _read_json(text, tools)
    pattern = r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>"
    return _read_dialect(match, "xml-inline", {"tag_pattern": pattern}, list(map(_for_casting, tools)))


def _read_dialect(match: re.Match[str], content: str, options: Json, tools: list[Any]) -> Calls:
    transform = {"function": {"name": match["name"], "arguments": "{content}"}}
    template = NO_ANCHOR | {"fields": {"call": {"content": content, "content_args": options, "transform": transform}}}
    found = parse_response(match["arguments"], template, prefix="", tools=tools)
    return [(match["name"], found["call"]["function"]["arguments"] if found else {})]


def _for_casting(tool: Json) -> Json:
    """transformers casts an argument's text by the type in its schema, but follows no `$ref`."""
    properties = tool["function"]["parameters"].get("properties")
    kinds = {
        name: {"type": ["object", "array", "null"]} if '"$ref"' in json.dumps(schema) else schema
        for name, schema in (properties.items() if isinstance(properties, dict) else ())
    }
    return {"name": tool["function"]["name"], "parameters": {"properties": kinds}}


_HERMES = CallFormat(
    '<tool_call>{"name":"f","arguments":{"key":"value"}}</tool_call>',
    _read_json,
    "<tool_call>",
    "</tool_call>",
    start="\n",
    between="\n</tool_call>\n<tool_call>\n",
    end="\n</tool_call>",
)
CALL_FORMATS = {
    "Hermes": _HERMES,
    "Qwen XML": replace(_HERMES, sample="<tool_call><function=f><parameter=key>value</parameter>", read=_read_xml),
    "Gemma 4": CallFormat(
        '<|tool_call>call:f{key:<|"|>value<|"|>}<tool_call|>',
        _read_gemma,
        "<|tool_call>",
        "<tool_call|>",
        head="call:NAME",
        tail="",
        between="<tool_call|><|tool_call>",
        end="<tool_call|>",
        inner_tokens=(_GEMMA_QUOTE,),
        end_tokens=("<|tool_response>",),
    ),
    "Mistral": CallFormat(
        '[ARGS]{"key":"value"}',
        _read_mistral,
        "[TOOL_CALLS]",
        head="NAME[ARGS]",
        tail="",
        between="[TOOL_CALLS]",
        inner_tokens=("[CALL_ID]", "[ARGS]"),
        has_short_ids=True,
    ),
    "Mistral list": CallFormat(
        '[TOOL_CALLS][{"name":"f","arguments":{"key":"value"}',
        _read_json,
        "[TOOL_CALLS]",
        start="[",
        between=", ",
        end="]",
        has_short_ids=True,
    ),
    "Llama 3": CallFormat(
        '<|end_header_id|>{"name":"f","parameters":{"key":"value"}}',
        _read_json,
        "<|python_tag|>",
        head='{"name": "NAME", "parameters": ',
        end_tokens=("<|eom_id|>",),
        is_bare=True,
    ),
}
