"""Arranging messages so that a chat template shows all of them. Many take a single system message, or none."""

import re
from collections.abc import Callable
from itertools import groupby, takewhile

from accelerate_awq.generation.chat_template import TemplateRefusal
from accelerate_awq.serving.errors import APIError
from accelerate_awq.serving.parsers.probe import Conventions
from accelerate_awq.serving.request import Json

Render = Callable[[list[Json]], list[str]]

_MARK = re.compile(r"Zebra\d+x\d*z")


def arranged(messages: list[Json], render: Render, conventions: Conventions) -> list[Json]:
    """The arrangement that is nearest to `messages`, among those of which the template leaves nothing out."""
    if [message["role"] for message in messages] == ["user"]:
        return messages
    merged = _leading_system_merged(messages)
    candidates = (messages, merged, _system_as_user(merged, start=1), _system_as_user(merged, start=0))
    dropped = None
    for index, candidate in enumerate(candidates):
        if candidate in candidates[:index]:
            continue
        try:
            dropped = _first_dropped(candidate, render, conventions)
        except TemplateRefusal:
            continue
        if dropped is None:
            return candidate
    if dropped is None:
        return merged  # the template will say what it refuses
    problem = f"The model's chat template would leave out a message of the role {dropped['role']}."
    raise APIError(400, f"{problem} Change the order of the messages, or give a --chat-template.", "messages")


def _first_dropped(messages: list[Json], render: Render, conventions: Conventions) -> Json | None:
    """Found in a rendering with marks for texts. Of a message with calls, only those have to show."""
    outline = []
    expected = []
    for index, message in enumerate(messages):
        marks = [f"Zebra{index}xz"] if message["content"] else []
        entry = message | {"content": marks[0]} if marks else dict(message)
        for name in ("reasoning_content", "thinking"):
            entry.pop(name, None)
        if "tool_calls" in message:
            marks = [f"Zebra{index}x{number}z" for number in range(len(message["tool_calls"]))]
            entry["tool_calls"] = [
                call | {"function": call["function"] | {"arguments": conventions.arguments({"key": mark})}}
                for call, mark in zip(message["tool_calls"], marks, strict=True)
            ]
        outline.append(entry)
        expected.append(marks)
    shown = set(_MARK.findall("".join(render(outline))))
    return next((each for each, marks in zip(messages, expected, strict=True) if not shown.issuperset(marks)), None)


def _leading_system_merged(messages: list[Json]) -> list[Json]:
    leading = list(takewhile(lambda message: message["role"] == "system", messages))
    return [_joined("system", leading), *messages[len(leading) :]] if leading else messages


def _system_as_user(messages: list[Json], start: int) -> list[Json]:
    """From `start` on. Each is joined with the user's messages beside it, as roles may have to alternate."""
    found = messages[:start] if messages[0]["role"] == "system" else []
    for is_input, group in groupby(messages[len(found) :], lambda message: message["role"] in ("system", "user")):
        run = list(group)
        has_system = is_input and any(message["role"] == "system" for message in run)
        found += [_joined("user", run)] if has_system else run
    return found


def _joined(role: str, messages: list[Json]) -> Json:
    return {"role": role, "content": "\n\n".join(message["content"] for message in messages if message["content"])}
