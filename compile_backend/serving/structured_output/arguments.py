"""The arguments that a tool's schema allows, in the dialect that the model writes."""

import re
from collections.abc import Callable
from typing import Any

from accelerate_awq.serving.parsers.formats import CallFormat, Envelope, Members, Tags
from accelerate_awq.serving.parsers.markup import KEY
from accelerate_awq.serving.parsers.schemas import SchemaError
from accelerate_awq.serving.request import Json
from accelerate_awq.serving.structured_output.lark import TEXT, DialectError, Lark, either, quoted
from accelerate_awq.serving.structured_output.strings import texts_of
from accelerate_awq.serving.structured_output.values import ValueRules, is_understood

_PLAIN_NUMBERS = {
    "integer": "/-?(0|[1-9][0-9]{0,23})/",
    "number": r"/-?(0|[1-9][0-9]{0,23})(\.[0-9]{1,23})?([eE][+-]?[0-9]{1,2})?/",
}
_FIRST_CHARACTERS = {"integer": "/[0-9-]/", "number": "/[0-9-]/", "array": '"["', "object": '"{"'}


def arguments_rule(lark: Lark, calls: CallFormat, parameters: Json) -> str:
    schema = parameters | {"type": "object"}
    if schema == {"type": "object", "properties": {}}:
        schema["additionalProperties"] = False
    form = calls.arguments
    if isinstance(form, Envelope) or form == Members():
        order = calls.syntax.key_order
        return lark.json(_sorted(schema, order) if order else schema, calls.syntax)
    try:
        return _in_dialect(lark, calls, form, schema)
    except SchemaError:
        raise
    except (AttributeError, OverflowError, TypeError, ValueError) as error:
        raise SchemaError("a keyword has a value of the wrong kind") from error


def _in_dialect(lark: Lark, calls: CallFormat, form: Members | Tags, schema: Json) -> str:
    values = ValueRules(lark, calls.syntax, schema)
    options = []
    for branch in values.schemas.branches(schema):
        if not is_understood(branch):
            unknown = min(branch.keys() - {"type", "properties", "required", "additionalProperties"})
            raise DialectError(f"this model does not write its arguments as JSON, so they cannot be held to {unknown}")
        if isinstance(form, Tags):
            options.append(values.members(branch, _TagRules(lark, values, form).member, comma="") or '""')
        else:
            options.append(values.object(branch, form))
    if not options:
        raise SchemaError("no arguments fit it")
    values.finish()
    return lark.rule(either(options))


class _TagRules:
    def __init__(self, lark: Lark, values: ValueRules, tags: Tags) -> None:
        self._lark = lark
        self._values = values
        self._tags = tags
        self._padding = "$PADDING" if tags.padding else ""
        self._end = self._padding + tags.end

    def member(self, key: str | None, terminal: str, schema: object) -> str | None:
        if key is not None and not re.fullmatch(KEY, key):
            raise DialectError(f"this model's tags cannot hold the property name {key[:100]!r}")
        branches = self._values.schemas.branches(schema)
        # Where no word tells the type, a string must not look like a value of another that is allowed.
        rivals = [] if self._tags.type_words else [branch for branch in branches if branch["type"] != "string"]
        lookalikes = [self._lookalike(branch) for branch in rivals]
        options = []
        for branch in branches:
            type_word = quoted(self._tags.type_words.get(branch["type"], ""))
            start = self._lark.literal(self._tags.start + self._padding, KEY=terminal, TYPE=type_word)
            value = self._string(branch, lookalikes) if branch["type"] == "string" else self._other(branch)
            options.append(f"{start} {value}")
        return self._lark.rule(either(options)) if options else None

    def _string(self, branch: Json, lookalikes: list[str]) -> str:
        texts = texts_of(branch)
        options = []
        if self._tags.wrapper:
            start, end = self._tags.wrapper
            options.append(f"{self._lark.literal(start)} {self._lark.until(end + self._end, texts)}")
            texts += f" & ~({quoted(start[0])} {TEXT})"
        if lookalikes and "enum" not in branch:
            texts += f" & ~{either(lookalikes)}"
        return either([*options, self._lark.until(self._end, texts)])

    def _other(self, branch: Json) -> str:
        """A word is one terminal with its end tag, or the lexer would go on to take it for the start of a string."""
        word = self._word(branch)
        if word is None:
            return f"{self._values.branch(branch)} {self._lark.literal(self._end)}"
        return self._lark.literal(self._end, after=word)

    def _word(self, branch: Json) -> str | None:
        if branch["type"] in ("boolean", "null") and is_understood(branch):
            return either([quoted(word) for word in self._values.words(branch)])
        return _PLAIN_NUMBERS.get(branch["type"]) if len(branch) == 1 else None

    def _lookalike(self, branch: Json) -> str:
        if branch["type"] in ("boolean", "null"):
            return either([quoted(word) for word in self._values.words({"type": branch["type"]})])
        return self._word(branch) or f"{_FIRST_CHARACTERS[branch['type']]} {TEXT}"


def _sorted(item: Any, order: Callable[[str], str]) -> Any:
    """llguidance writes properties in their schema's order."""
    if isinstance(item, dict):
        return {key: _sorted(item[key], order) for key in sorted(item, key=order)}
    return [_sorted(each, order) for each in item] if isinstance(item, list) else item
