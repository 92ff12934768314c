"""An answer's text as it comes, told apart into reasoning, content and tool calls."""

from collections.abc import Callable, Mapping

from accelerate_awq.serving.parsers.calls import CallReader
from accelerate_awq.serving.parsers.formats import Envelope
from accelerate_awq.serving.parsers.output_format import OutputFormat, Start
from accelerate_awq.serving.parsers.parts import Arguments, Call, CallEnd, Part, Text
from accelerate_awq.serving.parsers.scanner import AT_END, END, Malformed, Pattern, Reader, Scanner
from accelerate_awq.serving.parsers.tools import ToolUse


class Parser:
    """For plain text. Its subclasses find more in it."""

    def __init__(self) -> None:
        self.markers: Mapping[int, str] = {}  # the tokens that must reach it, and as what
        self.in_reasoning = False

    def feed(self, text: str, is_last: bool) -> list[Part]:
        return [Text(text)] if text else []


class WholeCalls(Parser):
    """Holds each call of another parser back until it is complete. Of one that breaks off, only the text comes."""

    def __init__(self, make_parser: Callable[[], Parser]) -> None:
        super().__init__()
        self._parser = make_parser()
        self.markers = self._parser.markers
        self._call: list[Part] = []
        self._arguments: list[str] = []

    def feed(self, text: str, is_last: bool) -> list[Part]:
        parts: list[Part] = []
        for part in self._parser.feed(text, is_last):
            if isinstance(part, Call):
                self._call = [part]
                self._arguments = []
            elif isinstance(part, Arguments):
                self._arguments.append(part.text)
            elif not isinstance(part, CallEnd):
                parts.append(part)
            elif part.is_complete:
                parts += [*self._call, Arguments("".join(self._arguments)), part]
        self.in_reasoning = self._parser.in_reasoning
        return parts


class FormatParser(Parser):
    """For one of our formats. What only looks like a call, or is cut short, comes back as text."""

    def __init__(self, output_format: OutputFormat, tools: ToolUse, start: Start, is_constrained: bool) -> None:
        """If the answer `is_constrained`, calls are looked for only where the grammar holds them to their schemas."""
        super().__init__()
        self.markers = output_format.markup.stand_ins
        self.in_reasoning = start is Start.IN_REASONING
        self._format = output_format
        self._calls = output_format.calls if tools.allowed else None
        self._tools = tools
        self._is_constrained = is_constrained
        self._parts: list[Part] = []
        self._space: list[str] = []  # held back, as it belongs to the markup if any follows
        self._skips_space = self.in_reasoning
        self._scanner = Scanner()
        if start is not Start.IN_CONTENT and not self.in_reasoning:
            self._scanner.feed(output_format.markup.as_read(output_format.layout.message_start))
        self._reader = self._answer(start)

    def feed(self, text: str, is_last: bool) -> list[Part]:
        self._scanner.feed(text + END if is_last else text)
        next(self._reader, None)
        parts = self._parts.copy()
        self._parts.clear()
        return parts

    def _answer(self, start: Start) -> Reader[None]:
        layout = self._format.layout
        pattern = self._format.markup.pattern
        reasoning_start = pattern(layout.message_start + layout.reasoning_start)
        reasoning_end = pattern(layout.reasoning_end)
        around_content = [layout.message_start + markup for markup in layout.content_starts]
        around_content += filter(None, (layout.content_end, layout.answer_end))
        openings = self._openings()

        in_any_text = [reasoning_start] if layout.reasoning_start in self._format.special_markup else []
        in_any_text += map(pattern, around_content)
        unknown_message = [pattern(layout.message_start)] if layout.message_start else []
        in_content = [*in_any_text, *openings, *unknown_message]
        in_reasoning = [reasoning_end, *in_any_text] if self._is_constrained else [reasoning_end, *in_content]

        is_at_start = start is not Start.IN_CONTENT
        while True:
            if is_at_start and not self.in_reasoning:
                is_at_start = yield from self._start(reasoning_start)
            found = yield from self._scanner.read_until(in_reasoning if self.in_reasoning else in_content, self._write)
            if found.pattern is AT_END:
                break
            if found.pattern in openings:
                yield from self._section(found.text, is_bare=openings[found.pattern])
            elif found.pattern is reasoning_start or self.in_reasoning:
                self._switch(to_reasoning=found.pattern is reasoning_start)
        if not self.in_reasoning:
            self._add("")

    def _openings(self) -> dict[Pattern, bool]:
        """What opens a section of calls, and whether that is a call without the format's opening."""
        calls = self._calls
        if calls is None:
            return {}
        pattern = self._format.markup.pattern
        openings = {pattern(self._format.layout.message_start + calls.opening): False}
        if calls.is_opening_optional and not isinstance(calls.arguments, Envelope) and not self._is_constrained:
            openings[pattern("", calls.heads[0].lstrip())] = True
        return openings

    def _start(self, reasoning_start: Pattern) -> Reader[bool]:
        """Read what counts only before any content. Tells whether that may still come."""
        first = yield from self._scanner.peek(self._hold)
        if (yield from self._scanner.match(reasoning_start)):
            self._switch(to_reasoning=True)
            return True
        calls = self._calls
        if first == "{" and calls and calls.is_opening_optional and isinstance(calls.arguments, Envelope):
            yield from self._section("", is_bare=True)
        return False

    def _section(self, opening: str, is_bare: bool) -> Reader[None]:
        assert self._calls is not None
        markup = self._format.markup
        reader = CallReader(self._scanner, markup, self._calls, self._tools, self._parts, not self._is_constrained)
        was_reasoning = self.in_reasoning
        self.in_reasoning = False
        recorded = [opening.removeprefix(markup.as_read(self._format.layout.message_start))]
        self._scanner.recorded = recorded
        try:
            has_more = True
            while has_more:
                has_more = yield from reader.call(is_bare)
                self._switch(to_reasoning=False)
                was_reasoning = False
                recorded.clear()
        except Malformed:
            self._scanner.recorded = None
            self.in_reasoning = was_reasoning and not reader.writer.has_begun
            self._write(markup.spelled("".join(recorded)))
            if reader.writer.has_begun and self._calls.closing:  # its arguments may quote another call
                closing = [markup.pattern(self._calls.closing.lstrip())]
                self._write((yield from self._scanner.read_until(closing, self._write)).text)
        self._scanner.recorded = None

    def _switch(self, to_reasoning: bool) -> None:
        self.in_reasoning = to_reasoning
        self._space.clear()
        self._skips_space = True

    def _write(self, text: str) -> None:
        if not text.isascii():
            text = text.translate(self._format.visible_spellings)
        if self._skips_space:
            text = text.lstrip()
        visible = text.rstrip() if self.in_reasoning or self._calls else text
        if visible:
            self._skips_space = False
            self._add(visible)
        self._hold(text[len(visible) :])

    def _hold(self, space: str) -> None:
        if space and not self._skips_space:
            self._space.append(space)

    def _add(self, text: str) -> None:
        if self._space:
            text = "".join(self._space) + text
            self._space.clear()
        if text:
            self._parts.append(Text(text, self.in_reasoning))
