"""What of a conversation reaches the template."""

import pytest

from accelerate_awq.serving.errors import APIError
from support.markup import FAMILIES, byte_tokenizer
from support.schemas import TOOLS
from support.scripts import (
    HELLO,
    Model,
    model_of,
    published,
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


def turn(role, content, **fields):
    return {"role": role, "content": content} | fields


def call(number):
    return {"id": f"call_{number}", "function": {"name": "weather", "arguments": f'{{"city": "City{number}"}}'}}


@pytest.mark.parametrize(
    "name", ["qwen3_5_think", "qwen3_vl", "gptoss", "mistral_nemo", "llama3_1", "deepseekv3_v5", "gemma4_v10"]
)
def test_no_message_is_dropped(name):
    messages = [turn("system", "Alpha"), turn("developer", "Beta"), turn("user", "Gamma"), turn("developer", "Delta")]
    messages.append(turn("assistant", "So:", reasoning="Hm.", tool_calls=[call(1), call(2)]))
    messages += [turn("tool", f"Result{number}", tool_call_id=f"call_{number}") for number in (1, 2)]
    text = published(name).prompt(messages=messages, tools=TOOLS[:1])
    words = ("Alpha", "Beta", "Gamma", "Delta", "City1", "City2", "Result1", "Result2", "forecast")
    assert [word for word in words if word not in text] == []


def test_system_messages_are_merged_only_where_the_template_needs_it():
    messages = [turn("system", "Alpha"), turn("developer", "Beta"), *HELLO]
    assert "system\nAlpha\n\nBeta<|im_end|>" in published("qwen3_5_think").prompt(messages=messages)
    assert "Alpha<|im_end|>\n<|im_start|>system\nBeta" in model_of("Hermes").prompt(messages=messages)


def test_a_message_that_no_arrangement_shows_is_refused():
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = "{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}"
    with pytest.raises(APIError, match="would leave out a message of the role assistant"):
        Model(tokenizer).admit(messages=[*HELLO, turn("assistant", "Yes"), *HELLO])


def test_a_call_that_a_stream_left_unfinished_can_be_sent_back():
    def prompt(arguments):
        sent = {"id": "a", "function": {"name": "weather", "arguments": arguments}}
        return model_of("Hermes").prompt(messages=[*HELLO, turn("assistant", None, tool_calls=[sent])])

    assert '{"unfinished_arguments": "{\\"city\\": \\"Par"}' in prompt('{"city": "Par')
    with pytest.raises(APIError, match="not a JSON object"):
        prompt("[1]")


@pytest.mark.parametrize(
    ("name", "effort", "expected"),
    [
        ("gptoss", "low", "Reasoning: low"),
        ("qwen3_8", "high", "effort is set to xhigh"),
        ("qwen3_8", "none", "<think>\n\n</think>"),
        ("mistral_medium_3_5", "low", '"reasoning_effort": "high"'),
    ],
)
def test_an_effort_reaches_the_template_as_the_nearest_that_it_knows(name, effort, expected):
    assert expected in published(name).prompt(reasoning_effort=effort)
