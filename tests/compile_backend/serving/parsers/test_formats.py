"""Each family's reasoning and tool calls, well formed or not."""

import pytest

from accelerate_awq.serving.errors import APIError
from support.markup import byte_tokenizer, chat_template
from support.schemas import TOOLS
from support.scripts import (
    GEMMA,
    HERMES,
    HERMES_NOW,
    LLAMA,
    MISTRAL,
    NOW,
    PARIS,
    XML,
    XML_PAIR,
    Model,
    model_of,
)


@pytest.mark.parametrize(
    ("family", "script", "thought", "content", "calls"),
    [
        ("Hermes", f"<think>\nHm.\n</think>\n\nSo:\n\n{HERMES}{HERMES_NOW}", "Hm.", "So:", [PARIS, NOW]),
        ("Hermes", "<think>\n\n</think>\n\nA <think> tag. \n", "", "A <think> tag. \n", []),
        ("Hermes", "Try <tool_call>\n{oops}\n</tool_call> or", "", "Try <tool_call>\n{oops}\n</tool_call> or", []),
        ("Hermes", '<tool_call>{"name": 1, "arguments": 2}', "", '<tool_call>{"name": 1, "arguments": 2}', []),
        ("Hermes in plain text", f"<think>Hm.</think>{HERMES}{HERMES_NOW}", "Hm.", "", [PARIS, NOW]),
        ("Qwen XML", XML, "", "", [PARIS, NOW]),
        ("Qwen XML", XML_PAIR, "", "", [("weather-map", {"a": ["x", 1]})]),
        ("Gemma 4", f"<|channel>thought\nHm.\n<channel|>{GEMMA}", "Hm.", "", [PARIS, NOW]),
        ("Mistral", f"[THINK]Hm.[/THINK]So:{MISTRAL}", "Hm.", "So:", [PARIS, NOW]),
        ("Mistral list", '[TOOL_CALLS] [{"name": "now", "arguments": {}, "id": "a1b2c3d4e"}]', "", "", [NOW]),
        ("Llama 3", LLAMA, "", "", [PARIS]),
        ("Llama 3", f"<|python_tag|>{LLAMA}", "", "", [PARIS]),
        ("Llama 3", '{"name": "Bob", "parameters": {}}', "", '{"name": "Bob", "parameters": {}}', []),
        ("Llama 3", f"As in {LLAMA}", "", f"As in {LLAMA}", []),
    ],
)
def test_what_a_model_writes_is_told_apart(family, script, thought, content, calls):
    assert model_of(family).served.prompts.output_format.name == family.removesuffix(" in plain text")
    assert model_of(family).chat(script, tools=TOOLS) == (thought, content, calls, "tool_calls" if calls else "stop")


def test_a_call_that_is_cut_short_unwanted_or_only_spelled_is_text():
    model = model_of("Hermes")
    assert model.chat(HERMES[:40], "length", tools=TOOLS) == ("", HERMES[:40], [], "length")
    assert model.chat(HERMES, tools=TOOLS, tool_choice="none") == ("", HERMES, [], "stop")
    assert model.chat(HERMES + HERMES_NOW, tools=TOOLS, parallel_tool_calls=False)[2:] == ([PARIS], "tool_calls")
    before, after = HERMES.split("Paris")
    ids = [*model.ids(before + "</tool"), *model.ids("_call>" + after)]
    assert model.chat(ids, tools=TOOLS)[2] == [("weather", {"city": "</tool_call>", "days": 2})]


def test_a_thought_that_the_prompt_opens_or_closes():
    model, (opened, closed) = model_of("Hermes"), ({"chat_template_kwargs": {"think": on}} for on in (True, False))
    assert model.chat("Hm.\n</think>\n\nYes", **opened)[:2] == ("Hm.", "Yes")
    assert model.chat("Hm, so", "length", **opened) == ("Hm, so", "", [], "length")
    assert model.chat("Yes", **closed)[:2] == ("", "Yes")
    wanted = {"response_format": {"type": "json_object"}}
    scripts = ("{}", "<think>a</think>\n\n{}", "a</think>{}", "[]")
    assert [model.allows(script, **wanted) for script in scripts] == [True, True, False, False]
    assert [model.allows(script, **wanted, **opened) for script in scripts] == [False, False, True, False]
    assert [model.allows(script, **wanted, **closed) for script in scripts] == [True, False, False, False]
    assert model_of("Hermes in plain text").allows("<think>a{</think>\n\n{}", **wanted)


def test_a_tokenizer_s_own_response_template_is_used():
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["<|call|>"], special_tokens=True)
    tokenizer.chat_template = chat_template("<|call|>{{ m.tool_calls[0].function | tojson }}")
    fields = {"thinking": {"open": "<think>", "close": "</think>"}, "content": {}}
    fields["tool_calls"] = {"open": "<|call|>", "content": "json", "transform": {"function": "{content}"}}
    tokenizer.response_template = {"start_anchor": "<|im_start|>assistant\n", "fields": fields}
    model, script = Model(tokenizer), '<think>Hm.</think>So<|call|>{"name": "now", "arguments": {}}'
    assert model.chat(script, tools=TOOLS) == ("Hm.", "So", [NOW], "tool_calls")
    assert model.chat("So<|call|>{oops", tools=TOOLS) == ("", "So<|call|>{oops", [], "stop")
    with pytest.raises(APIError, match="can be read, but not held to a schema"):
        model.admit(tools=TOOLS, tool_choice="required")
