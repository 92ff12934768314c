"""Reading a section of tool calls, in any of the formats."""

from accelerate_awq.serving.parsers.formats import CallFormat, Envelope, Members, Tags
from accelerate_awq.serving.parsers.markup import Markup
from accelerate_awq.serving.parsers.parts import CallWriter, Part
from accelerate_awq.serving.parsers.scanner import Malformed, Reader, Scanner
from accelerate_awq.serving.parsers.tags import TagReader
from accelerate_awq.serving.parsers.tools import Signature, ToolUse
from accelerate_awq.serving.parsers.values import ValueReader

_ARGUMENT_KEYS = ("arguments", "parameters", "args")
_IGNORED_KEYS = ("id", "type")


class CallReader:
    """A call is complete only once proper markup follows it, so that a misplaced bracket gives no other arguments."""

    def __init__(
        self, scanner: Scanner, markup: Markup, calls: CallFormat, tools: ToolUse, parts: list[Part], repairs: bool
    ) -> None:
        self._scanner = scanner
        self._markup = markup
        self._calls = calls
        self._tools = tools
        self._parts = parts
        self._repairs = repairs
        self.writer = CallWriter(parts, tools)  # of the latest call

    def call(self, is_bare: bool) -> Reader[bool]:
        """Read one call, and tell whether another follows in its section. A bare one must name an offered tool."""
        self.writer = CallWriter(self._parts, self._tools)
        try:
            end = yield from self._name_and_arguments(is_bare)
            has_more = yield from self._has_more()
            self.writer.finish(end)
        except Malformed:
            self.writer.abandon()
            raise
        return has_more

    def _name_and_arguments(self, is_bare: bool) -> Reader[str]:
        """Gives the end of the arguments' JSON, which is not written yet."""
        calls = self._calls
        values = ValueReader(self._scanner, self._markup, calls.syntax, self.writer.write)
        head = yield from self._scanner.match(*(self._markup.pattern(head) for head in calls.heads))
        if head is None or isinstance(calls.arguments, Envelope):  # models of other formats write one at times
            return (yield from self._envelope(values, is_bare))
        name = head.groups["name"]
        self._name(name, is_bare)
        if isinstance(calls.arguments, Tags):
            signature = self._tools.signatures.get(name) or Signature({})
            tags = TagReader(self._scanner, self._markup, calls, signature, self.writer.write, self._repairs)
            return (yield from tags.arguments())
        end = yield from values.members(calls.arguments)
        yield from self._scanner.expect(self._markup.pattern("\n" + calls.tail))
        return end

    def _envelope(self, values: ValueReader, is_bare: bool) -> Reader[str]:
        yield from self._scanner.require("{")
        end = None
        while True:
            key = yield from values.key(Members())
            text = yield from values.string()
            if key == "name" and text is not None and self.writer.name is None:
                self._name(text, is_bare)
            elif key in _ARGUMENT_KEYS and end is None:
                end = (yield from values.members(Members())) if text is None else values.whole(text)
                if not end.endswith("}"):
                    raise Malformed
            elif key not in _IGNORED_KEYS or text is None:
                raise Malformed
            if not (yield from self._scanner.accept(",")):
                break
        yield from self._scanner.require("}")
        if end is None or self.writer.name is None:
            raise Malformed
        return end

    def _name(self, name: str, is_bare: bool) -> None:
        if is_bare and name not in self._tools.signatures:
            raise Malformed
        self.writer.name = name

    def _has_more(self) -> Reader[bool]:
        calls = self._calls
        pattern = self._markup.pattern
        ends = [pattern("\n", "$END")]
        if calls.closing:
            ends.append(pattern("\n" + calls.closing))
        if calls.opening:
            ends.append(pattern("\n", calls.opening))
        if (yield from self._scanner.match(*ends)):
            return False
        if calls.separator is None and not calls.is_opening_optional:
            raise Malformed
        heads = ["{"] if isinstance(calls.arguments, Envelope) else calls.heads
        yield from self._scanner.expect(pattern("\n" + (calls.separator or ""), *heads))
        return True
