"""What of a conversation reaches the template."""

import pytest

from support.markup import FAMILIES
from support.schemas import TOOLS
from support.scripts import (
    HELLO,
    model_of,
)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_history_reaches_the_template(family):
    call = {"id": "call_1", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Paris"}'}}
    turns = [{"role": "assistant", "content": None, "tool_calls": [call]}]
    turns += [{"role": "tool", "tool_call_id": "call_1", "content": [{"type": "text", "text": "Rain"}]}]
    text = model_of(family).prompt(messages=HELLO + turns, tools=TOOLS)
    assert "A city's forecast" in text
    assert "Paris" in text.partition("assistant")[2].partition("tool\nRain")[0]
    assert '\\"city' not in text
