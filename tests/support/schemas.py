"""JSON schemas of many kinds, whose instances are short, and checks of what the server sends."""

import json
from functools import cache

import pytest

jsonschema = pytest.importorskip("jsonschema")
pydantic = pytest.importorskip("pydantic")

WORD, DIGIT = {"type": "string", "maxLength": 12}, {"type": "integer", "minimum": 0, "maximum": 9}


def record(**fields):
    return {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}


SCHEMAS = {
    "flat": record(name=WORD, age={"type": "integer", "minimum": 0, "maximum": 120}, alive={"type": "boolean"}),
    "enum": record(mood={"enum": ["glad", "sad", "très fâché", "怒", None, 3]}),
    "nested": record(place=record(city=WORD, point=record(x=DIGIT, y=DIGIT))),
    "array": {"type": "array", "items": record(item=WORD, count=DIGIT), "minItems": 1, "maxItems": 2},
    "optional": record(title=WORD, year=DIGIT, note={"type": ["string", "null"], "maxLength": 5})
    | {"required": ["year"]},
    "pattern": record(code={"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"}, kind={"const": 'a "b"'}),
    "formats": record(day={"type": "string", "format": "date"}, address={"type": "string", "format": "ipv4"}),
    "union": {"oneOf": [record(kind={"const": "cat"}, lives=DIGIT), record(kind={"const": "dog"}, name=WORD)]},
    "references": record(a={"$ref": "#/$defs/pair"}, b={"anyOf": [{"$ref": "#/$defs/pair"}, {"type": "null"}]})
    | {"$defs": {"pair": {"type": "array", "prefixItems": [WORD, DIGIT], "items": False, "minItems": 2}}},
    "numbers": record(step={"type": "integer", "minimum": -50, "exclusiveMaximum": 50, "multipleOf": 5}),
}
WEATHER = record(city=WORD, days=DIGIT)
TOOLS = [
    {"type": "function", "function": {"name": "weather", "description": "A city's forecast", "parameters": WEATHER}},
    {"type": "function", "function": {"name": "weather-map", "parameters": SCHEMAS["references"]}},
    {"type": "function", "function": {"name": "now"}},
]


def response_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


def validate(text, schema):
    jsonschema.validate(json.loads(text), schema)


def validate_call(name, arguments):
    (function,) = (tool["function"] for tool in TOOLS if tool["function"]["name"] == name)
    validate(arguments, function.get("parameters", {"const": {}}))


_adapter = cache(pydantic.TypeAdapter)


def strictly(kind, body):
    """As one of the openai client's types, which the client itself builds without checking."""
    return _adapter(kind).validate_json(body if isinstance(body, str) else json.dumps(body), strict=True)
