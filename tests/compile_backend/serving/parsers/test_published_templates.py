"""Published chat templates write reasoning and calls, which the parser must read and the grammar must allow.

They are those of the `trl` package, and any in the folder that `EXTRA_CHAT_TEMPLATES` names.
"""

import json
import os
import random
import re
from itertools import product
from pathlib import Path

import pytest

from accelerate_awq.serving.errors import APIError
from support.schemas import record
from support.scripts import HELLO, Model
from support.templates import TRL, published_tokenizer

FOLDERS = [TRL, *map(Path, filter(None, [os.environ.get("EXTRA_CHAT_TEMPLATES")]))]
TEMPLATES = [path for folder in FOLDERS for path in sorted(folder.glob("*.jinja")) if "tool_call" in path.read_text()]
# These put a string between quotes as it is, so that nobody can tell where one with a quote or a backslash ends.
UNESCAPED = ("lfm2_2_5", "lfm2_2_5_v2", "lfm2_2_5_vl_v2")

REASONING = "Let me see."
THINKING = {"enable_thinking": True, "thinking": True}
PLAIN = ["Paris", "", "2", "None", "true", " a b ", "é 猫", "<b>x</b> & y", "a, b=(c)]", "[1]"]
ESCAPED = ['{"a": 1}', 'it\'s "so"', "\none\n\ttwo\n", "C:\\new\\d", "\x01"]
KEYS = ["city", "Accept-Language", "rye bread", "n", "n2", "Zone", "items"]
DEFINITIONS = {"count": {"type": "integer"}, "word": {"type": "string"}}
END_OF_TURN = re.compile(
    r"(<\|(im_end|eot_id|eot|call|observation|end_of_msg|end_of_text|content_model_end_sampling)\|>|<\|tool_response>"
    r"|<turn\|>|</assistant>|<seed:eos>|\[e~\[|<SPECIAL_12>|<｜end▁of▁sentence｜>)\s*$"
)
PROMPTED_REASONING = re.compile(r"(\s*(</?think>|<\|channel>thought|<channel\|>))*\s*$")


def generated(luck, texts, depth=0):
    """A schema and a value that fits it."""
    text = luck.choice(texts)
    options = [
        ({"type": "string"}, text),
        ({"$ref": "#/$defs/word"}, text),
        ({"$ref": "#/$defs/count"}, 12345678901234567891),
        ({"allOf": [{"type": "number"}, {"maximum": 0}]}, -2.5),
        ({"enum": [1, 2, "three"]}, luck.choice([2, "three"])),
        ({"type": "boolean"}, luck.random() < 0.5),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, luck.choice([None, "Nothing"])),
        ({}, {"a": [1, False]}),
    ]
    if depth < 2 and luck.random() < 0.3:
        schema, value = generated(luck, texts, depth + 1)
        return luck.choice([({"type": "array", "items": schema}, [value, value]), members(luck, texts, 2, depth + 1)])
    return luck.choice(options)


def members(luck, texts, count, depth=0):
    fields = {key: generated(luck, texts, depth) for key in luck.sample(KEYS, count)}
    return record(**{key: schema for key, (schema, _) in fields.items()}), {k: v for k, (_, v) in fields.items()}


def written(tokenizer, tools, calls):
    """(what the template writes after its prompt, the calls in that), from the first form of message that it takes."""

    def render(messages, **options):
        return tokenizer.apply_chat_template(messages, tools=tools, tokenize=False, **THINKING, **options)

    for count, content, dump in product((2, 1), ("", None), (dict, lambda x: json.dumps(x, ensure_ascii=False))):
        functions = [{"name": name, "arguments": dump(arguments)} for name, arguments in calls[:count]]
        message = {"role": "assistant", "content": content, "reasoning_content": REASONING, "thinking": REASONING}
        message["tool_calls"] = [{"id": "a1b2c3d4e", "type": "function", "function": each} for each in functions]
        try:
            prompt, whole = render(HELLO, add_generation_prompt=True), render([*HELLO, message])
        except Exception:
            continue
        shared = prompt if whole.startswith(prompt) else PROMPTED_REASONING.sub("", prompt)
        text = END_OF_TURN.sub("", whole[len(shared) :])
        if shared != prompt and prompt.rstrip().endswith("<think>"):  # the history leaves out what the prompt opens
            text = text.lstrip().removeprefix("<think>")
            text = text if "</think>" in text else f"{REASONING}</think>{text}"
        if whole.startswith(shared) and all(name in text for name, _ in calls[:count]):
            return text, calls[:count]
    return None


@pytest.mark.parametrize("path", TEMPLATES, ids=lambda path: path.stem)
def test_what_a_template_writes_is_read_back_and_allowed(path):
    luck = random.Random(path.stem)
    schema, arguments = members(luck, PLAIN if path.stem in UNESCAPED else PLAIN + ESCAPED * 2, 5)
    functions = [{"name": "look_up", "parameters": schema | {"$defs": DEFINITIONS}}]
    functions.append({"name": "look_up-2", "parameters": record()})
    tools = [{"type": "function", "function": function | {"description": "?"}} for function in functions]
    tokenizer = published_tokenizer(path)
    found = written(tokenizer, tools, [("look_up", arguments), ("look_up-2", {})])
    model = Model(tokenizer)
    if found is None:
        with pytest.raises(APIError, match="no known format"):
            model.admit(tools=tools)
        pytest.skip("transformers renders no call with it, and the server refuses tools")
    text, calls = found
    fields = {"tools": tools, "chat_template_kwargs": THINKING}
    builder = model.admit(**fields)
    assert "look_up-2" in tokenizer.decode(builder.prompts[0].token_ids.tolist())
    expected = (REASONING if REASONING in text else "", "", calls)
    assert model.read(text, builder) == expected, text
    builder = model.admit(tool_choice="required", **fields)
    assert model.allows(text, builder.prompts[0].request.grammar), text
    assert model.read(text, builder) == expected, text
