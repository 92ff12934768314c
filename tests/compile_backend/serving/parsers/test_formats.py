"""Each family's reasoning and tool calls, well formed or not."""

import json
import sys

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
    published,
)
from support.templates import TRL, published_tokenizer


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


def xml(body):
    return f"<tool_call>\n<function=weather>\n{body}\n</function>\n</tool_call>"


def tool_with(**properties):
    parameters = {"properties": properties, "$defs": {"count": {"type": "number"}, "word": {"type": "string"}}}
    return [{"type": "function", "function": {"name": "weather", "parameters": parameters}}]


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"$ref": "#/$defs/count"}, "2", 2),
        ({"enum": [1, 2]}, "2", 2),
        ({"enum": [1, "2"]}, "2", "2"),
        ({"allOf": [{"minimum": 1}, {"type": "integer"}, {"minimum": 2}]}, "2", 2),
        ({"$ref": "#/$defs/word"}, "None", "None"),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": ["string", "null"]}, "2", "2"),
        ({"type": ["string", "null"]}, "None " * 20, "None " * 20),
        ({}, '{"a": 1}', {"a": 1}),
        ({}, '{"a": 1', '{"a": 1'),
        ({"type": "number"}, "12345678901234567891", 12345678901234567891),
        ({"type": "number"}, "-1e999", -sys.float_info.max),
        ({"type": "array"}, "['\\x01', True, \"\\ud83d\\ude42\",]", ["\x01", True, "🙂"]),
        ({"type": "string"}, "a </parameter> b", "a </parameter> b"),
        ({"type": "string"}, "\n<think></tool_call>\n", "\n<think></tool_call>\n"),
        ({"$ref": "#/properties/city"}, "2", 2),
        ({"type": 5}, "a", "a"),
    ],
)
def test_an_argument_in_tags_has_its_schema_s_type(schema, text, value):
    script = xml(f"<parameter=city>\n{text}\n</parameter>")
    assert model_of("Qwen XML").chat(script, tools=tool_with(city=schema))[1:3] == ("", [("weather", {"city": value})])


CITY, DAYS = "<parameter=city>\nParis\n</parameter>", "<parameter=days>\n2\n</parameter>"


@pytest.mark.parametrize(
    ("family", "script"),
    [
        ("Qwen XML", xml(f"<parameter=city>\nParis\n{DAYS}")),
        ("Qwen XML", xml(f"{DAYS}\n<parameter=city>\nParis")),
        ("Qwen XML", xml(f"<parameter=days>\n2\n{CITY}")),
        ("Qwen XML", f"<function=weather>\n{CITY}\n{DAYS}\n</function>"),
        ("Qwen XML", f"<tool_call>\n<function=weather>{CITY}{DAYS}</tool_call>"),
        ("Qwen XML", HERMES),
        ("Hermes", HERMES.removesuffix("</tool_call>")),
        ("Hermes", f"<tool_call>{json.dumps({'name': 'weather', 'arguments': json.dumps(PARIS[1])})}</tool_call>"),
        ("Gemma 4", '<|tool_call>call:weather{"city": "Paris", days: 2}<tool_call|>'),
    ],
)
def test_a_call_with_a_slip_is_read_rightly(family, script):
    assert model_of(family).chat(script, tools=TOOLS) == ("", "", [PARIS], "tool_calls")


@pytest.mark.parametrize(
    ("family", "script"),
    [
        ("Qwen XML", xml(f"<parameter=city>\nParis\n</paramter>\n{DAYS}")),
        ("Qwen XML", xml(f"{CITY}\n<paramter=days>\n2\n</parameter>")),
        ("Qwen XML", xml(f"{CITY} and\n{DAYS}")),
        ("Qwen XML", xml("<parameter=city>\nParis\n<parameter=other>\n2\n</parameter>")),
        ("Qwen XML", xml(f"{CITY}\n{CITY}")),
        ("Qwen XML", xml("<parameter=days>\n2 or 3\n</parameter>")),
        ("Qwen XML", f"<tool_call>\n<function=weather>\n{CITY}\n"),
        ("Qwen XML", "Write <function=other> there."),
        ("Hermes", '<tool_call>{"name": "weather", "arguments": {"city": "Paris"}, "days": 2}}</tool_call>'),
        ("Hermes", '<tool_call>{"name": "weather", "arguments": {"city": "C:\\dir"}}</tool_call>'),
        ("Hermes", '<tool_call>{"name": "weather", "arguments": {"city": ' + "[" * 1100),
        ("Mistral", '[TOOL_CALLS]weather[ARGS]{"city": "Paris"}, "days": 2}'),
        ("Gemma 4", '<|tool_call>call:weather{city:<|"|>Paris,days:2}<tool_call|>'),
    ],
    ids=range(13),
)
def test_a_call_that_is_in_doubt_comes_back_as_content(family, script):
    assert model_of(family).chat(script, tools=TOOLS) == ("", script, [], "stop")


@pytest.mark.parametrize(
    ("family", "script"), [("Hermes", HERMES), ("Qwen XML", xml(f"{CITY}\n{DAYS}")), ("Gemma 4", GEMMA)]
)
def test_a_call_that_is_cut_anywhere_is_whole_or_content(family, script):
    model = model_of(family)
    ids = model.ids(script)
    for length in range(1, len(ids)):
        _, content, calls = model.read(ids[:length], model.admit(tools=TOOLS))
        assert calls in ([], [PARIS], [PARIS, NOW])
        assert calls or content == model.tokenizer.decode(ids[:length])


def test_gemma_s_keys_words_and_second_thought():
    model = model_of("Gemma 4")
    script = '<|tool_call>call:weather{Accept-Language:None,rye bread:{a b:[<|"|>\x01\\n<|"|>]}}<tool_call|>'
    assert model.chat(script, tools=TOOLS)[2] == [
        ("weather", {"Accept-Language": None, "rye bread": {"a b": ["\x01\\n"]}})
    ]
    closed = published("gemma4_v10")
    assert closed.prompt().endswith("<channel|>")
    assert closed.chat("<|channel>thought\nHm.<channel|>Yes")[:2] == ("Hm.", "Yes")


def test_a_call_ends_open_reasoning_and_a_mention_does_not():
    model = model_of("Hermes")
    assert model.chat(f"<think>Hm.\n{HERMES}", tools=TOOLS) == ("Hm.", "", [PARIS], "tool_calls")
    assert model.chat("<think>Use <tool_call> now.</think>No", tools=TOOLS)[:3] == ("Use <tool_call> now.", "No", [])
    assert model_of("Llama 3").chat(f"{LLAMA}; {LLAMA}", tools=TOOLS)[1:3] == ("", [PARIS, PARIS])


@pytest.mark.parametrize(
    ("template", "script"),
    [
        ("olmo3_think", "Hm.</think>Yes"),
        ("phi4_mini_reasoning", "<think>Hm.</think>Yes"),
        ("gptoss", "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Yes"),
        ("muse_glimmer", " to=self<|message|>Hm.<|eom|><|start|>assistant to=user<|message|>Yes"),
        ("inkling", "<|content_thinking|>Hm.<|end_message|><|message_model|><|content_text|>Yes<|end_message|>"),
    ],
)
def test_reasoning_before_an_answer(template, script):
    model = published(template)
    assert model.chat(script) == ("Hm.", "Yes", [], "stop")
    if template != "phi4_mini_reasoning":  # of which nothing shows that it reasons
        choices = ({"structured_outputs": {"choice": [word]}} for word in ("Yes", "No"))
        assert [model.allows(script, **choice) for choice in choices] == [True, False]


def test_gpt_oss_s_other_headers_and_its_preamble():
    tokenizer = published_tokenizer(TRL / "gptoss.jinja")
    tokenizer.add_tokens(["<|constrain|>"], special_tokens=True)
    model, preamble = Model(tokenizer), "<|channel|>commentary<|message|>So:<|end|><|start|>assistant"
    headers = ("commentary to=functions.weather <|constrain|>json", "analysis to=functions.weather code")
    scripts = [f"{preamble}<|channel|>{header}<|message|>{json.dumps(PARIS[1])}" for header in headers]
    assert [model.chat(script, tools=TOOLS) for script in scripts] == [("", "So:", [PARIS], "tool_calls")] * 2
    strict = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}]
    scripts = (scripts[0], scripts[0].replace("2", "22"), "<|channel|>final<|message|>Yes")
    assert [model.allows(script, tools=strict) for script in scripts] == [True, False, True]
