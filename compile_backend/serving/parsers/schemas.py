"""A JSON schema as a list of branches: schemas of one type each, without `$ref`, `anyOf` or `const`."""

import json
from collections import defaultdict
from collections.abc import Iterable
from typing import Any
from urllib.parse import unquote

from accelerate_awq.serving.request import Json

_MAX_DEPTH = 32
_NUMERIC = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_KEYWORDS = {  # that constrain a value of each type
    "string": ("minLength", "maxLength", "pattern", "format"),
    "number": _NUMERIC,
    "integer": _NUMERIC,
    "boolean": (),
    "null": (),
    "array": ("items", "prefixItems", "minItems", "maxItems", "additionalItems", "uniqueItems", "contains"),
    "object": (
        *("properties", "required", "additionalProperties", "patternProperties", "propertyNames"),
        *("minProperties", "maxProperties", "dependencies", "dependentRequired", "dependentSchemas"),
    ),
}
_OF_ANY_TYPE = ("not", "if", "then", "else", "unevaluatedItems", "unevaluatedProperties", "$dynamicRef")
_TYPES = {str: "string", float: "number", int: "integer", bool: "boolean", list: "array", dict: "object"}
# The meaning of the first of each pair depends on the second, in the same schema.
_DEPENDENT = (("additionalProperties", "properties"), ("items", "prefixItems"))


class SchemaError(ValueError):
    pass


class Schemas:
    """The schemas within `root`. All work on them shares `max_steps`, as references can multiply it without end."""

    def __init__(self, root: Json, max_steps: int) -> None:
        self.root = root
        self._steps_left = max_steps

    def branches(self, schema: object) -> list[Json]:
        """A branch keeps `allOf` or `oneOf` where merging alone would change the meaning."""
        try:
            return self._branches(schema, 0)
        except (AttributeError, LookupError, TypeError) as error:
            raise SchemaError("a keyword has a value of the wrong kind") from error

    def resolve(self, reference: str) -> object:
        first, *steps = reference.split("/")
        found: Any = self.root if first in ("#", f"{self.root.get('$id')}#") else None
        try:
            for step in steps:
                name = unquote(step).replace("~1", "/").replace("~0", "~")
                found = found[int(name) if isinstance(found, list) else name]
        except (LookupError, TypeError, ValueError):
            found = None
        if found is None:
            raise SchemaError(f"the reference {reference[:100]!r} leads nowhere")
        return found

    def _branches(self, schema: Any, depth: int) -> list[Json]:
        if depth > _MAX_DEPTH:
            raise SchemaError("its references go too deep")
        if isinstance(schema, bool):
            return _by_type({}) if schema else []
        found = _by_type(schema)
        self._spend(len(found))
        if "enum" in schema:
            found = self._both(found, _by_value(schema["enum"]))
        if "const" in schema:
            found = self._both(found, _by_value([schema["const"]]))
        if "$ref" in schema:
            found = self._both(found, self._branches(self.resolve(schema["$ref"]), depth + 1))
        for part in schema.get("allOf", ()):
            found = self._both(found, self._branches(part, depth + 1))
        for keyword in ("anyOf", "oneOf"):
            if keyword in schema:
                options = [branch for part in schema[keyword] for branch in self._branches(part, depth + 1)]
                if keyword == "oneOf" and not self._are_disjoint(options, depth):
                    options = [option | {"oneOf": schema["oneOf"]} for option in options]
                found = self._both(found, options)
        return found

    def _both(self, firsts: list[Json], seconds: list[Json]) -> list[Json]:
        self._spend(len(firsts) * len(seconds))
        self._spend(sum(len(each.get(key, ())) for each in firsts + seconds for key in ("enum", "properties")))
        merged = (_merged(first, second) for first in firsts for second in seconds)
        return [branch for branch in merged if branch is not None]

    def _are_disjoint(self, branches: list[Json], depth: int) -> bool:
        """Whether their types, their values or those of a required property tell them apart."""
        groups = defaultdict(list)
        for branch in branches:
            groups[branch["type"].replace("integer", "number")].append(branch)
        return all(len(group) == 1 or _differ(group) or self._have_tag(group, depth) for group in groups.values())

    def _have_tag(self, objects: list[Json], depth: int) -> bool:
        for key in set.intersection(*(set(each.get("required", ())) for each in objects)):
            tags = [each.get("properties", {}).get(key, True) for each in objects]
            if _differ([branch for tag in tags for branch in self._branches(tag, depth + 1)]):
                return True
        return False

    def _spend(self, steps: int) -> None:
        self._steps_left -= steps + 1
        if self._steps_left < 0:
            raise SchemaError("it has too many alternatives")


def type_of(value: object) -> str:
    return _TYPES.get(type(value), "null")


def _by_type(schema: Json) -> list[Json]:
    kinds = schema.get("type", [kind for kind in _KEYWORDS if kind != "integer"])
    return [
        {"type": kind} | {key: schema[key] for key in (*_KEYWORDS[kind], *_OF_ANY_TYPE) if key in schema}
        for kind in ([kinds] if isinstance(kinds, str) else dict.fromkeys(kinds))
    ]


def _by_value(values: Iterable[object]) -> list[Json]:
    groups = defaultdict(list)
    for value in values:
        groups[type_of(value)].append(value)
    return [{"type": kind, "enum": group} for kind, group in groups.items()]


def _differ(branches: list[Json]) -> bool:
    values = [json.dumps(value) for branch in branches for value in branch.get("enum", ())]
    return all("enum" in branch for branch in branches) and len(set(values)) == len(values)


def _merged(first: Json, second: Json) -> Json | None:
    """The branch for values that fit both, if there can be any."""
    kinds = {first["type"], second["type"]}
    if len(kinds) > 1 and kinds != {"integer", "number"}:
        return None
    merged = first | second | {"type": min(kinds)}
    is_exact = not any(
        dependent in one and key in other and one.get(key) != other[key]
        for dependent, key in _DEPENDENT
        for one, other in ((first, second), (second, first))
    )
    for key in (first.keys() & second.keys()) - {"type"}:
        one = first[key]
        other = second[key]
        if key == "enum":
            allowed = set(map(json.dumps, other))
            merged[key] = [value for value in one if json.dumps(value) in allowed]
        elif key == "required":
            merged[key] = list(dict.fromkeys(one + other))
        elif key == "properties":
            merged[key] = one | other | {name: {"allOf": [one[name], other[name]]} for name in one if name in other}
        elif one != other:
            is_exact = False
    if not is_exact:
        merged["allOf"] = [first, second]
    return None if merged.get("enum") == [] else merged
