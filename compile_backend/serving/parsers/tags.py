"""Arguments that stand between tags, where only a schema tells the string "2" from the number."""

import json

from accelerate_awq.serving.parsers.formats import CallFormat, Tags
from accelerate_awq.serving.parsers.markup import Markup
from accelerate_awq.serving.parsers.scanner import Malformed, Pattern, Reader, Scanner, Write
from accelerate_awq.serving.parsers.schemas import type_of
from accelerate_awq.serving.parsers.tools import Signature
from accelerate_awq.serving.parsers.values import PYTHON_WORDS, ValueReader, to_json
from accelerate_awq.serving.request import Json

_LONGEST_WORD = 64  # a longer text is a string, if it may be one and does not begin with a bracket
_BRACKETS = {"{": "object", "[": "array"}
_LINE_BREAK = Pattern("\n")


class TagReader:
    """Reads one call's arguments and its tail."""

    def __init__(
        self, scanner: Scanner, markup: Markup, calls: CallFormat, signature: Signature, write: Write, repairs: bool
    ) -> None:
        """Without `repairs` the model is held to a grammar, so that a value ends at its end tag and nowhere else."""
        assert isinstance(calls.arguments, Tags)
        self._scanner = scanner
        self._markup = markup
        self._calls = calls
        self._tags = calls.arguments
        self._signature = signature
        self._write = write
        self._repairs = repairs
        self._values = ValueReader(scanner, markup, calls.syntax, write)
        self._keys: set[str] = set()

    def arguments(self) -> Reader[str]:
        """Gives the end of their JSON, which is not written yet."""
        pattern = self._markup.pattern
        while tag := (yield from self._scanner.match(pattern(self._tags.start))):
            key = tag.groups["key"]
            if key in self._keys:
                raise Malformed
            self._write(f"{', ' if self._keys else '{'}{to_json(key)}: ")
            self._keys.add(key)
            yield from self._value(self._branches(key, tag.groups.get("type")))
        tails = [pattern(self._calls.tail)]
        if self._calls.closing:
            tails.append(pattern("", self._calls.closing))
        yield from self._scanner.expect(*tails)
        return "}" if self._keys else "{}"

    def _branches(self, key: str, type_word: str | None) -> list[Json]:
        branches = self._signature.branches(key)
        if type_word is None:
            return branches
        if type_word != self._tags.type_words["string"]:
            return []
        return [branch for branch in branches if branch["type"] == "string"]

    def _value(self, branches: list[Json]) -> Reader[None]:
        kinds = {branch["type"] for branch in branches}
        if "string" not in kinds:
            yield from self._values.value()
            yield from self._scanner.match(self._markup.pattern("\n" + self._tags.end))
            return
        if self._tags.padding:
            yield from self._scanner.match(_LINE_BREAK)
        end = self._tags.end
        wrapper = self._tags.wrapper
        if wrapper and (yield from self._scanner.match(self._markup.pattern(wrapper[0]))):
            end = wrapper[1] + end
            kinds = {"string"}
        if kinds == {"string"}:
            self._write('"')
            yield from self._text(end, self._values.write_characters)
            self._write('"')
        else:
            yield from self._string_or_other(branches, kinds)

    def _string_or_other(self, branches: list[Json], kinds: set[str]) -> Reader[None]:
        """The text is held for as long as it could be something other than a string."""
        held: list[str] = []
        length = 0
        is_string = False

        def write(text: str) -> None:
            nonlocal length, is_string
            if not is_string:
                held.append(text)
                length += len(text)
                if length <= _LONGEST_WORD or _BRACKETS.get(held[0][0]) in kinds:
                    return
                is_string = True
                self._write('"')
                text = "".join(held)
            self._values.write_characters(text)

        yield from self._text(self._tags.end, write)
        self._write('"' if is_string else self._cast(self._markup.spelled("".join(held)), branches, kinds))

    def _cast(self, text: str, branches: list[Json], kinds: set[str]) -> str:
        as_string = to_json(text)
        is_listed = any(text in branch.get("enum", ()) for branch in branches)
        if is_listed or text != text.strip() or (text in PYTHON_WORDS and not self._calls.syntax.has_python_words):
            return as_string
        try:
            as_value = self._values.whole(text)
        except Malformed:
            return as_string
        kind = type_of(json.loads(as_value))
        is_allowed = kind in kinds or (kind == "integer" and "number" in kinds)
        return as_value if is_allowed and kind != "string" else as_string

    def _text(self, end: str, write: Write) -> Reader[None]:
        """Read a text and its `end` tag.

        That tag ends it if more of the call follows, and is part of the text in the middle of a line. Where it is
        missing, a declared argument or the call's end takes its place, unless other end tags leave that in doubt.
        """
        pattern = self._markup.pattern
        calls = self._calls
        padded_end = ("$PADDING" if self._tags.padding else "") + end
        if not self._repairs:
            ends = [pattern(padded_end)]
            if (yield from self._scanner.read_until(ends, write)).pattern not in ends:
                raise Malformed
            return
        closed = pattern(padded_end, *filter(None, (self._tags.start, calls.tail, calls.closing)))
        stray = pattern(end, "$BREAK")
        next_argument = pattern("$PADDING", self._tags.start.lstrip())
        call_end = pattern("$PADDING", *_call_ends(calls))
        other_ends = [pattern(markup) for markup in (end, "</", calls.closing.lstrip()) if markup]
        is_in_doubt = False
        while True:
            found = yield from self._scanner.read_until([closed, stray, next_argument, call_end, *other_ends], write)
            if found.pattern is closed:
                return
            if found.pattern not in other_ends:
                break
            write(found.text)
            is_in_doubt = True
        is_declared = found.pattern is next_argument and self._signature.declares(found.groups["key"])
        if is_in_doubt or not (is_declared or found.pattern is call_end):
            raise Malformed


def _call_ends(calls: CallFormat) -> list[str]:
    """What can only be the end of a call."""
    whole = calls.tail + calls.closing
    ends = [f"{whole}\n$END"]
    if calls.opening:
        ends.append(f"{whole}\n{calls.opening}")
    if calls.tail:
        ends.append(f"{calls.tail}\n$END")
    if calls.separator is not None:
        ends.append(calls.tail + calls.separator + calls.heads[0])
    return [end.lstrip() for end in ends]
