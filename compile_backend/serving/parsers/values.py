"""Values in JSON, in Python's notation or in a family's own, written out as JSON while they are read."""

import json
import math
import re
import sys
from functools import cache

from accelerate_awq.serving.parsers.formats import Members, Syntax
from accelerate_awq.serving.parsers.markup import Markup
from accelerate_awq.serving.parsers.scanner import AT_END, END, Malformed, Pattern, Reader, Scanner, Write

PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}

_MAX_DEPTH = 128
_WORD = Pattern(r"[\w.+-]{1,1000}(?P<ahead>[^\w.+-])")
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(?P<fraction>(\.[0-9]+)?([eE][+-]?[0-9]+)?)")
_QUOTES = tuple(Pattern(quote, quote[0]) for quote in ('"""', "'''", '"', "'"))
_BACKSLASH = Pattern(r"\\", "\\")
_SHORT_ESCAPES = dict(zip("\"'\\/bfnrt", "\"'\\/\b\f\n\r\t", strict=True))
_SHORT_ESCAPE = Pattern(f"[{re.escape(''.join(_SHORT_ESCAPES))}]")
_SURROGATE_PAIR = Pattern(r"u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}")
_CODE_POINT = Pattern(r"x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U000[0-9a-fA-F]{5}")

to_json = json.JSONEncoder(ensure_ascii=False).encode


class ValueReader:
    """Whatever the syntax, it takes both JSON's and Python's strings and words, as they cannot be mistaken."""

    def __init__(self, scanner: Scanner, markup: Markup, syntax: Syntax, write: Write) -> None:
        self._scanner = scanner
        self._markup = markup
        self._syntax = syntax
        self._write = write
        self._raw_quotes = (markup.pattern(syntax.raw_quote),) if syntax.raw_quote else ()

    def value(self, depth: int = 0) -> Reader[None]:
        if depth > _MAX_DEPTH:
            raise Malformed
        first = yield from self._scanner.peek()
        if first == "{":
            self._write((yield from self.members(self._syntax.members, depth)))
        elif first == "[":
            yield from self._array(depth)
        elif quote := (yield from self._quote()):
            self._write('"')
            yield from self._string(quote, self.write_characters)
            self._write('"')
        else:
            word = yield from self._scanner.expect(_WORD)
            self._write(_json_word(word.text))

    def members(self, form: Members, depth: int = 0) -> Reader[str]:
        """Gives the end of the object's JSON, which is not written yet."""
        yield from self._scanner.require(form.start)
        is_empty = True
        while not (yield from self._scanner.accept(form.end)):
            key = yield from self.key(form)
            self._write(f"{'{' if is_empty else ', '}{to_json(key)}: ")
            is_empty = False
            yield from self.value(depth + 1)
            yield from self._comma_unless(form.end)
        return "{}" if is_empty else "}"

    def key(self, form: Members) -> Reader[str]:
        """Reads what assigns its value too."""
        key = yield from self.string()
        if key is None:
            if not form.has_bare_keys:
                raise Malformed
            key = (yield from self._scanner.expect(bare_key(form))).text.rstrip(" ")
        yield from self._scanner.require(form.assign[0])
        return key

    def string(self) -> Reader[str | None]:
        """A whole one, if one begins here. It is not written."""
        yield from self._scanner.peek()
        quote = yield from self._quote()
        if quote is None:
            return None
        pieces: list[str] = []
        yield from self._string(quote, pieces.append)
        return self._markup.spelled("".join(pieces))

    def write_characters(self, text: str) -> None:
        """Write a part of a string."""
        self._write(to_json(self._markup.spelled(text))[1:-1])

    def whole(self, text: str) -> str:
        """The JSON for `text`, which is one value and nothing else."""
        scanner = Scanner()
        scanner.feed(text + END)
        pieces: list[str] = []
        list(ValueReader(scanner, self._markup, self._syntax, pieces.append).value())
        list(scanner.require(END))
        return "".join(pieces)

    def _array(self, depth: int) -> Reader[None]:
        yield from self._scanner.require("[")
        self._write("[")
        comma = ""
        while not (yield from self._scanner.accept("]")):
            self._write(comma)
            comma = ", "
            yield from self.value(depth + 1)
            yield from self._comma_unless("]")
        self._write("]")

    def _comma_unless(self, end: str) -> Reader[None]:
        if (yield from self._scanner.peek()) != end:
            yield from self._scanner.require(",")

    def _quote(self) -> Reader[Pattern | None]:
        found = yield from self._scanner.match(*self._raw_quotes, *_QUOTES)
        return None if found is None else found.pattern

    def _string(self, quote: Pattern, write: Write) -> Reader[None]:
        ends = (quote,) if quote in self._raw_quotes else (quote, _BACKSLASH)
        while True:
            found = yield from self._scanner.read_until(ends, write)
            if found.pattern is AT_END:
                raise Malformed
            if found.pattern is quote:
                return
            write((yield from self._escaped()))

    def _escaped(self) -> Reader[str]:
        """The character for what follows a backslash."""
        found = yield from self._scanner.expect(_SHORT_ESCAPE, _SURROGATE_PAIR, _CODE_POINT)
        if found.pattern is _SHORT_ESCAPE:
            return _SHORT_ESCAPES[found.text]
        if found.pattern is _SURROGATE_PAIR:
            return json.loads(f'"\\{found.text}"')
        code = int(found.text[1:], 16)
        if 0xD800 <= code <= 0xDFFF:
            raise Malformed
        return chr(code)


@cache
def bare_key(form: Members) -> Pattern:
    ends = re.escape(form.assign[0] + form.end)
    return Pattern(rf"[^{ends},{{\[\n\ud800-\udfff]{{1,256}}(?P<ahead>{re.escape(form.assign[0])})")


def _json_word(word: str) -> str:
    """A number keeps its digits, unless it would be read as infinity."""
    word = PYTHON_WORDS.get(word, word)
    if word in PYTHON_WORDS.values():
        return word
    number = _NUMBER.fullmatch(word)
    if number is None:
        raise Malformed
    if number["fraction"] and math.isinf(float(word)):
        return repr(math.copysign(sys.float_info.max, float(word)))
    return word
