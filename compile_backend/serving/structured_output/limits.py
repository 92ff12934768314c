"""How large the schemas, patterns and grammars of one request may be."""

import json

from accelerate_awq.serving.errors import APIError
from accelerate_awq.serving.parsers.tools import ToolUse
from accelerate_awq.serving.request import Json, StructuredOutputs

MAX_SCHEMA_BYTES = 128 << 10  # of a request's schemas together
MAX_SCHEMA_DEPTH = 64
MAX_PATTERN_CHARACTERS = 1024  # a mask for a far longer one can take minutes
MAX_GRAMMAR_CHARACTERS = 32 << 10
MAX_GRAMMAR_LINES = 1024


def check_limits(structure: StructuredOutputs | None, tools: ToolUse, param: str) -> None:
    schemas: list[Json] = [tool["function"]["parameters"] for tool in tools.allowed]
    if structure is not None:
        schemas.append(structure.json_schema or {"enum": structure.choice, "pattern": structure.regex})
        _check_grammar(structure.grammar or "", param)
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


def _check_grammar(grammar: str, param: str) -> None:
    """A line bounds the patterns in it."""
    is_small = len(grammar) <= MAX_GRAMMAR_CHARACTERS and grammar.count("\n") <= MAX_GRAMMAR_LINES
    if not is_small or max(map(len, grammar.split("\n"))) > MAX_PATTERN_CHARACTERS:
        lines = f"{MAX_GRAMMAR_LINES} lines of {MAX_PATTERN_CHARACTERS} characters"
        raise APIError(400, f"A grammar may have {MAX_GRAMMAR_CHARACTERS >> 10} KB, in {lines}. Shorten it.", param)


def _patterns(schema: object) -> list[str]:
    if not isinstance(schema, dict):
        return []
    keyed = schema.get("patternProperties")
    return [
        text for text in (schema.get("pattern"), *(keyed if isinstance(keyed, dict) else ())) if isinstance(text, str)
    ]
