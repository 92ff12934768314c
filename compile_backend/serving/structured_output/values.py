"""The values that a schema allows, in a syntax that need not be JSON's.

A schema with keywords that only llguidance knows is left to that. It is then written as JSON, which every parser reads.
"""

import json
from collections import deque
from collections.abc import Callable
from typing import Any

from accelerate_awq.serving.parsers.formats import Members, Syntax
from accelerate_awq.serving.parsers.schemas import SchemaError, Schemas
from accelerate_awq.serving.parsers.values import PYTHON_WORDS, bare_key, to_json
from accelerate_awq.serving.request import Json
from accelerate_awq.serving.structured_output import strings
from accelerate_awq.serving.structured_output.lark import Lark, either, quoted, repeated

_STEPS_PER_CHARACTER = 8
_SPARE_STEPS = 2000
_KEYWORDS = {
    "string": strings.KEYWORDS,
    "boolean": {"type", "enum"},
    "null": {"type", "enum"},
    "array": {"type", "items", "prefixItems", "minItems", "maxItems"},
    "object": {"type", "properties", "required", "additionalProperties"},
}
_KEY_CHARACTER = r"""[^\x00-\x20"'\\:=,<>{}\[\]()]"""
_OTHER_KEY = f"/{_KEY_CHARACTER}(( |{_KEY_CHARACTER}){{0,62}}{_KEY_CHARACTER})?/"
_PYTHON_CHARACTER = r"""/[^'\\]|\\['"\\nrt]|\\x[0-9a-f]{2}|\\u[0-9a-c][0-9a-f]{3}/"""

Member = Callable[[str | None, str, object], str | None]  # from a key if it is declared, its terminal and its schema


class ValueRules:
    """Rules for the schemas within `root`."""

    def __init__(self, lark: Lark, syntax: Syntax, root: Json) -> None:
        self._lark = lark
        self._syntax = syntax
        self.schemas = Schemas(root, _SPARE_STEPS + _STEPS_PER_CHARACTER * len(json.dumps(root)))
        self._names: dict[str, str | None] = {}
        self._undefined: deque[tuple[str, list[Json]]] = deque()

    def value(self, schema: object) -> str | None:
        """A rule that `finish` will define, or None if no value fits."""
        key = json.dumps(schema)
        if key not in self._names:
            branches = self.schemas.branches(schema)
            name = self._lark.new_name()
            self._names[key] = name if branches else None
            if branches:
                self._undefined.append((name, branches))
        return self._names[key]

    def finish(self) -> None:
        while self._undefined:
            name, branches = self._undefined.popleft()
            self._lark.define(name, either([self.branch(branch) for branch in branches]))

    def branch(self, branch: Json) -> str:
        kind = branch["type"]
        if self._syntax.is_json or not is_understood(branch):
            return self._json(branch)
        if kind == "string":
            return self._string(branch)
        if kind == "array":
            return self._array(branch)
        if kind == "object":
            return self.object(branch, self._syntax.members)
        return either([quoted(word) for word in self.words(branch)])

    def words(self, branch: Json) -> list[str]:
        """For a boolean or null."""
        words = [
            json.dumps(value) for value in branch.get("enum", [None] if branch["type"] == "null" else [True, False])
        ]
        if self._syntax.has_python_words:
            words += [python for python, word in PYTHON_WORDS.items() if word in words]
        return words

    def object(self, branch: Json, form: Members) -> str:
        def member(key: str | None, terminal: str, schema: object) -> str | None:
            value = self.value(schema)
            return value and f"{self._key(key, terminal, form)} {quoted(form.assign)} {value}"

        return f"{quoted(form.start)} {self.members(branch, member, quoted(self._syntax.comma))} {quoted(form.end)}"

    def members(self, branch: Json, member: Member, comma: str) -> str:
        """Its properties in order, and then any others if it declares none or asks for them."""
        required = dict.fromkeys(branch.get("required", ()))
        others = branch.get("additionalProperties", "properties" not in branch)
        properties = dict(branch.get("properties", {}))
        for key in required:
            properties.setdefault(key, branch.get("additionalProperties", True))
        order = self._syntax.key_order

        items = []  # each with whether it is required
        for key in sorted(properties, key=order) if order else properties:
            item = member(key, quoted(key), properties[key])
            if item is not None:
                items.append((item, key in required))
            elif key in required:
                raise SchemaError(f"no value fits its required property {key[:100]!r}")
        declared = either([quoted(key) for key in properties])
        item = member(None, f"({_OTHER_KEY} & ~{declared})" if properties else _OTHER_KEY, others)
        if item is not None:
            items.append((f"{item} ({comma} {item})*", False))
        return self._joined(items, comma)

    def _joined(self, items: list[tuple[str, bool]], comma: str) -> str:
        """Without a chain of rules, which llguidance would follow by recursion."""
        first = next((index for index, (_, is_required) in enumerate(items) if is_required), None)
        if first is None:
            return f"({self._some([item for item, _ in items], comma)})?" if items else ""
        before = [f"({item} {comma})?" for item, _ in items[:first]]
        after = [f"({comma} {item}){'' if is_required else '?'}" for item, is_required in items[first + 1 :]]
        return " ".join([*before, items[first][0], *after])

    def _some(self, items: list[str], comma: str) -> str:
        """One or more of them, in order."""
        if len(items) == 1:
            return items[0]
        left = self._some(items[: len(items) // 2], comma)
        right = self._some(items[len(items) // 2 :], comma)
        return self._lark.rule(f"{left} ({comma} {right})? | {right}")

    def _key(self, key: str | None, terminal: str, form: Members) -> str:
        if form.has_bare_keys and (key is None or _can_be_bare(key, form)):
            return self._lark.terminal(terminal)
        if key is None:
            spellings = [f"{quoted(quote)} {terminal} {quoted(quote)}" for quote in self._syntax.quotes]
        else:
            spellings = [quoted(to_json(key))]
            if "'" in self._syntax.quotes:
                spellings.append(quoted(repr(key)))
        return self._lark.terminal(either(spellings))

    def _string(self, branch: Json) -> str:
        raw_quote = self._syntax.raw_quote
        if raw_quote:
            return f"{self._lark.literal(raw_quote)} {self._lark.until(raw_quote, strings.texts_of(branch))}"
        if branch.keys() <= {"type", "minLength", "maxLength"}:
            characters = strings.with_length(branch, _PYTHON_CHARACTER)
        else:
            characters = rf"{strings.texts_of(branch)} & /[^'\\]*/"
        quote = quoted("'")
        return either([self._json(branch), self._lark.terminal(f"{quote} ({characters}) {quote}")])

    def _array(self, branch: Json) -> str:
        least, most = strings.bounds(branch, "minItems", "maxItems")
        further = self.value(branch.get("items", True))
        firsts = [self.value(schema) for schema in branch.get("prefixItems", ())[:most]] or [further][:most]
        if None in firsts or (further is None and least > len(firsts)):
            return self._json(branch)
        comma = quoted(self._syntax.comma)
        rest = ""
        if further is not None:
            rest = repeated(f"{comma} {further}", max(least - len(firsts), 0), most and most - len(firsts))
        for index in reversed(range(len(firsts))):
            rest = self._lark.rule(f"{comma if index else ''} {firsts[index]} {rest}") + ("" if index < least else "?")
        return f'"[" {rest} "]"'

    def _json(self, branch: Json) -> str:
        """With what it refers to, under new names."""
        numbers: dict[str, int] = {}
        references: list[str] = []

        def relinked(item: Any) -> Any:
            if isinstance(item, list):
                return [relinked(each) for each in item]
            if not isinstance(item, dict):
                return item
            copy = {key: relinked(each) for key, each in item.items()}
            reference = item.get("$ref")
            if isinstance(reference, str):
                if reference not in numbers:
                    numbers[reference] = len(references)
                    references.append(reference)
                copy["$ref"] = f"#/$defs/{numbers[reference]}"
            return copy

        schema = relinked(branch)
        definitions: Json = {}
        for number, reference in enumerate(references):  # which grows meanwhile
            definitions[str(number)] = relinked(self.schemas.resolve(reference))
        return self._lark.json(schema | {"$defs": definitions} if definitions else schema, self._syntax)


def is_understood(branch: Json) -> bool:
    return branch.keys() <= _KEYWORDS.get(branch["type"], set()) and not isinstance(branch.get("items"), list)


def _can_be_bare(key: str, form: Members) -> bool:
    found = bare_key(form).match(key + form.assign)
    return found is not None and found.start("ahead") == len(key) and key == key.strip(" \t\r\"'")
