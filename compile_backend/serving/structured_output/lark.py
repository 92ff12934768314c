"""Writing a grammar in llguidance's Lark.

Its lexer is greedy and never goes back. So a free text and the characters that end it are one terminal.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager

from accelerate_awq.serving.parsers.formats import JSON, Syntax
from accelerate_awq.serving.parsers.markup import Markup
from accelerate_awq.serving.parsers.schemas import SchemaError
from accelerate_awq.serving.request import Json

TEXT = "/(?s:.*)/"
SPACE = r"/[ \n]{1,4}/?"

_MAX_CHARACTERS = 2 << 20  # a definition that many arguments refer to is written for each
_ID = "/[a-zA-Z0-9]{1,9}/"


class DialectError(SchemaError):
    """Only JSON could be held to the schema."""


class Lark:
    def __init__(self, markup: Markup) -> None:
        self._markup = markup
        self._lines: list[str] = []
        self._names: dict[tuple[str, str], str] = {}
        self._num_names = 0
        self._size = 0

    def source(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def new_name(self, kind: str = "rule") -> str:
        self._num_names += 1
        return f"{kind}_{self._num_names}"

    def define(self, name: str, body: str) -> None:
        self._spend(body)
        self._lines.append(f"{name}: {body}")

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """A `DialectError` ends it, and takes back what it has defined."""
        num_lines = len(self._lines)
        num_names = len(self._names)
        try:
            yield
        except DialectError:
            del self._lines[num_lines:]
            while len(self._names) > num_names:
                self._names.popitem()

    def rule(self, body: str) -> str:
        return self._named("rule", body)

    def terminal(self, body: str) -> str:
        return self._named("TERMINAL", body)

    def json(self, schema: Json, syntax: Syntax = JSON) -> str:
        """With free white space a model can fill its answer with it. Without, more tokens are forced too."""
        layout = {"whitespace_flexible": False, "item_separator": syntax.comma, "key_separator": syntax.members.assign}
        return self.rule(f"%json {json.dumps(schema | {'x-guidance': layout})}")

    def literal(self, markup: str, after: str = "", **placeholders: str) -> str:
        """`markup`, `after` a text. That and what stands for each placeholder are expressions for terminals."""
        meanings = {f"${name}": meaning for name, meaning in placeholders.items()} | {"$ID": _ID, "$PADDING": r'"\n"'}
        items = []
        run = [f"({after})"] if after else []
        for word in self._markup.split(markup):
            token_id = self._markup.token_ids.get(word)
            if token_id is None and word != "\n":
                run.append(meanings.get(word) or quoted(word))
                continue
            if run:
                items.append(self.terminal(" ".join(run)))
            items.append(SPACE if token_id is None else f"<[{token_id}]>")
            run = []
        if run:
            items.append(self.terminal(" ".join(run)))
        return " ".join(items)

    def without(self, markup: str, text: str = TEXT) -> str:
        """The texts among `text` that do not have `markup` in them. None has a token."""
        words = self._markup.split(markup.partition("\n")[0])
        if not words or any(word in self._markup.token_ids for word in words):
            return text
        return f"({text}) & ~({TEXT} {quoted(''.join(words))} {TEXT})"

    def until(self, markup: str, text: str = TEXT) -> str:
        """One of `text`, and then `markup`."""
        return self.literal(markup, after=self.without(markup.removeprefix("$PADDING"), text))

    def _named(self, kind: str, body: str) -> str:
        if (kind, body) in self._names:
            self._spend(body)
        else:
            self._names[kind, body] = self.new_name(kind)
            self.define(self._names[kind, body], body)
        return self._names[kind, body]

    def _spend(self, body: str) -> None:
        self._size += len(body)
        if self._size > _MAX_CHARACTERS:
            raise SchemaError("its grammar is too large")


def quoted(text: str) -> str:
    return json.dumps(text)


def either(options: list[str]) -> str:
    return f"({' | '.join(options)})"


def repeated(item: str, least: int, most: int | None) -> str:
    return "" if most == 0 else f"({item}){{{least},{'' if most is None else most}}}"
