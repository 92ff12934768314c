"""Reading text that arrives in pieces. A reader is a generator, which yields when it needs more of it."""

import re
from collections.abc import Callable, Generator, Sequence
from functools import cache
from typing import NamedTuple, TypeVar

import regex

Result = TypeVar("Result")
Reader = Generator[None, None, Result]
Write = Callable[[str], object]

END = "\udfff"  # follows the last piece. No decoded text has a surrogate

_VISIBLE = re.compile(r"[^ \t\r\n]")


class Malformed(ValueError):
    """The text is not what its reader expects."""


class Pattern:
    """A regular expression of bounded length. A group `ahead` must be there too, but is left to be read."""

    def __init__(self, source: str, starts: str = "") -> None:
        self.match = regex.compile(source, regex.DOTALL).match
        self.starts = starts  # the characters with which it can begin, if it is searched for


class Match(NamedTuple):
    pattern: Pattern
    text: str
    groups: dict[str, str]


AT_END = Pattern(f"(?P<ahead>{END})", END)


class Scanner:
    """It keeps only the text that is not read yet, so that a piece costs the same however many came before."""

    def __init__(self) -> None:
        self._text = ""
        self._position = 0
        self.recorded: list[str] | None = None  # a list here gets all that is read

    def feed(self, text: str) -> None:
        self._text = self._text[self._position :] + text
        self._position = 0

    def match(self, *patterns: Pattern) -> Reader[Match | None]:
        """Read the first of `patterns` that stands here."""
        for pattern in patterns:
            found = pattern.match(self._text, self._position, partial=True)
            while found is not None and found.partial:
                yield
                found = pattern.match(self._text, self._position, partial=True)
            if found is not None:
                groups = found.groupdict()
                end = found.start("ahead") if "ahead" in groups else found.end()
                return Match(pattern, self._take(end), groups)
        return None

    def expect(self, *patterns: Pattern) -> Reader[Match]:
        found = yield from self.match(*patterns)
        if found is None:
            raise Malformed
        return found

    def read_until(self, patterns: Sequence[Pattern], write: Write) -> Reader[Match]:
        """Pass text on to `write` up to one of `patterns`, or to `AT_END`, and read that."""
        search = _any_of("".join(pattern.starts for pattern in patterns) + END).search
        while True:
            candidate = search(self._text, self._position)
            text = self._take(len(self._text) if candidate is None else candidate.start())
            if text:
                write(text)
            if candidate is None:
                yield
                continue
            found = yield from self.match(*patterns, AT_END)
            if found is not None:
                return found
            write(self._take(self._position + 1))

    def peek(self, write_space: Write = len) -> Reader[str]:
        """Read white space, and give the character after it."""
        while True:
            visible = _VISIBLE.search(self._text, self._position)
            write_space(self._take(len(self._text) if visible is None else visible.start()))
            if visible is not None:
                return visible[0]
            yield

    def accept(self, character: str) -> Reader[bool]:
        """Read white space, and `character` if that comes next."""
        is_next = (yield from self.peek()) == character
        if is_next:
            self._take(self._position + 1)
        return is_next

    def require(self, character: str) -> Reader[None]:
        if not (yield from self.accept(character)):
            raise Malformed

    def _take(self, end: int) -> str:
        text = self._text[self._position : end]
        self._position = end
        if self.recorded is not None:
            self.recorded.append(text)
        return text


@cache
def _any_of(characters: str) -> re.Pattern[str]:
    return re.compile(f"[{re.escape(characters)}]")
