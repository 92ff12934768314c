"""The grammar of an answer, in llguidance's Lark: a thought, then JSON, tool calls or text."""

import json

from accelerate_awq.serving.errors import APIError
from accelerate_awq.serving.parsers.formats import CallFormat
from accelerate_awq.serving.parsers.output_format import OutputFormat
from accelerate_awq.serving.parsers.tools import ToolUse
from accelerate_awq.serving.request import Json

MAX_SCHEMA_BYTES = 128 << 10  # of a request's schemas together
MAX_SCHEMA_DEPTH = 64
MAX_PATTERN_CHARACTERS = 1024  # a mask for a far longer one can take minutes

# With free white space a model can fill its answer with it. This also leaves more tokens forced.
_LAYOUT = {"x-guidance": {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}}


def answer_grammar(output_format: OutputFormat, schema: Json | None, tools: ToolUse, reasoning_state: str) -> str:
    schemas = [tool["function"]["parameters"] for tool in tools.allowed]
    _check_size([schema or {}, *schemas], "tools" if schema is None else "response_format")
    writer, options = _Writer(output_format), []
    if schema is not None and not tools.is_required:
        options.append(writer.json(schema))
    if tools.allowed:
        if output_format.calls is None:
            problem = "This model's tool calls can be read, but not held to a schema."
            raise APIError(400, f"{problem} Use tool_choice auto, without strict or response_format.", "tools")
        options += writer.calls(output_format.calls, tools, has_json=bool(options))
    reasoning = ""
    if output_format.reasoning and reasoning_state != "closed":
        rest = f"{writer.text_until(output_format.reasoning[1])} SPACE?"
        reasoning = (
            f"{rest} " if reasoning_state == "open" else f"({writer.literal(output_format.reasoning[0])} {rest})? "
        )
    terminals = ["TEXT: /(?s:.*)/", r"PROSE: /\s*[^\s{](?s:.*)/", r"SPACE: /[ \n]{1,2}/"]
    return "\n".join([f"start: {reasoning}({' | '.join(options)})", *writer.rules, *terminals])


class _Writer:
    def __init__(self, output_format: OutputFormat) -> None:
        self._output_format, self.rules = output_format, list[str]()

    def literal(self, text: str) -> str:
        ids = self._output_format.token_ids
        return " ".join(
            f"<[{ids[part]}]>" if part in ids else json.dumps(part) for part in self._output_format.split(text)
        )

    def json(self, schema: Json) -> str:
        return self._rule(f"%json {json.dumps(schema | _LAYOUT)}")

    def text_until(self, marker: str) -> str:
        text = f"TEXT {self.literal(marker)}"
        return text if marker in self._output_format.token_ids else self._rule(text, "[lazy]")

    def calls(self, calls: CallFormat, tools: ToolUse, has_json: bool) -> list[str]:
        call = self._rule(" | ".join(self._call(calls, tool["function"]) for tool in tools.allowed))
        more = f"({self.literal(calls.between)} {call})*" if calls.between and tools.is_parallel else ""
        rest, opening = f"{self.literal(calls.start)} {call} {more} {self.literal(calls.end)}", calls.opening
        if has_json:  # a bare call would begin as the JSON does
            return [f"{self.literal(opening)} {rest}"]
        if calls.is_bare:
            return [f"{self.literal(opening)}? {rest}", *["PROSE"] * (not tools.is_required)]
        return (
            [f"{self.literal(opening)} {rest}"] if tools.is_required else ["TEXT", f"{self.text_until(opening)} {rest}"]
        )

    def _call(self, calls: CallFormat, function: Json) -> str:
        schema = function["parameters"] | {"type": "object"}
        if schema == {"type": "object", "properties": {}}:
            schema["additionalProperties"] = False
        head = calls.head.replace("NAME", function["name"])
        return f"{self.literal(head)} {self.json(schema)} {self.literal(calls.tail)}"

    def _rule(self, body: str, options: str = "") -> str:
        self.rules.append(f"{(name := f'rule_{len(self.rules)}')}{options}: {body}")
        return name


def _check_size(schemas: list[Json], param: str) -> None:
    if sum(len(json.dumps(schema)) for schema in schemas) > MAX_SCHEMA_BYTES:
        raise APIError(400, f"A request's schemas may have {MAX_SCHEMA_BYTES >> 10} KB. Send smaller ones.", param)
    level: list[object] = list(schemas)
    for _ in range(MAX_SCHEMA_DEPTH):
        if any(len(pattern) > MAX_PATTERN_CHARACTERS for each in level for pattern in _patterns(each)):
            raise APIError(400, f"A pattern may have {MAX_PATTERN_CHARACTERS} characters. Shorten it.", param)
        inner = (each.values() if isinstance(each, dict) else each for each in level if isinstance(each, dict | list))
        level = [item for items in inner for item in items if isinstance(item, dict | list)]
    if level:
        raise APIError(400, f"A schema may be nested {MAX_SCHEMA_DEPTH} levels deep. Flatten it with $ref.", param)


def _patterns(schema: object) -> list[str]:
    if not isinstance(schema, dict):
        return []
    keyed = schema.get("patternProperties")
    return [
        text for text in (schema.get("pattern"), *(keyed if isinstance(keyed, dict) else ())) if isinstance(text, str)
    ]
