"""The parts into which a parser divides an answer. A call is `Call`, then `Arguments` as they come, then `CallEnd`."""

import json
import re
import uuid
from typing import NamedTuple

from accelerate_awq.serving.parsers.scanner import Malformed
from accelerate_awq.serving.parsers.tools import ToolUse
from accelerate_awq.serving.request import CUSTOM_INPUT

_INPUT_START = f'{{"{CUSTOM_INPUT}": "'
_CHARACTERS = re.compile(r'(?:[^"\\]|\\.)*')


class Text(NamedTuple):
    text: str
    is_reasoning: bool = False


class Call(NamedTuple):
    id: str
    name: str
    is_custom: bool


class Arguments(NamedTuple):
    text: str  # a piece of their JSON, or of a custom tool's input


class CallEnd(NamedTuple):
    is_complete: bool  # otherwise the JSON is left unfinished, and the call's text follows as content


Part = Text | Call | Arguments | CallEnd


class CallWriter:
    """Adds one call to `parts`. It begins once it has a name and a first argument, so prose is seldom taken for one."""

    def __init__(self, parts: list[Part], tools: ToolUse) -> None:
        self._parts = parts
        self._tools = tools
        self._held: list[str] = []
        self._around_input = ""  # the JSON of a custom call, without the characters of its input
        self.name: str | None = None
        self.has_begun = False

    def write(self, text: str) -> None:
        """Add to the JSON of the arguments. No escape is split."""
        self._held.append(text)
        if self.name is None:
            return
        text = "".join(self._held)
        self._held.clear()
        is_custom = self.name in self._tools.custom_names
        if is_custom:
            text = self._input_in(text)
        if not self.has_begun:
            self._parts.append(Call(f"call_{uuid.uuid4().hex[:24]}", self.name, is_custom))
            self.has_begun = True
        if text:
            self._parts.append(Arguments(text))

    def finish(self, text: str) -> None:
        """`text` completes the JSON."""
        self.write(text)
        self._parts.append(CallEnd(is_complete=True))

    def abandon(self) -> None:
        if self.has_begun:
            self._parts.append(CallEnd(is_complete=False))

    def _input_in(self, text: str) -> str:
        missing = max(len(_INPUT_START) - len(self._around_input), 0)
        self._around_input += text[:missing]
        text = text[missing:]
        found = _CHARACTERS.match(text) if self._around_input == _INPUT_START else None
        characters = "" if found is None else found[0]
        self._around_input += text[len(characters) :]
        if not f'{_INPUT_START}"}}'.startswith(self._around_input):
            raise Malformed
        return json.loads(f'"{characters}"')
