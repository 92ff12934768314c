"""What grammars allow: schemas, and calls in each dialect."""

import json

import numpy as np
import pytest

from accelerate_awq.serving.commands import Commands
from accelerate_awq.serving.errors import APIError
from accelerate_awq.serving.request import ChatRequest
from accelerate_awq.serving.structured_output.grammar import GrammarError
from support.markup import FAMILIES
from support.models import number_tokenizer
from support.schemas import SCHEMAS, TOOLS, WEATHER, response_format, validate, validate_call
from support.scripts import (
    HERMES,
    LLAMA,
    Model,
    allowed,
    fallback_model,
    model_of,
)


@pytest.mark.parametrize("family", FAMILIES)
def test_required_and_named_calls_fit_their_schemas(family):
    model, counts = model_of(family), set()
    named = [{"tool_choice": tool} for tool in TOOLS]
    single = {"tool_choice": "required", "parallel_tool_calls": False}
    for seed, choice in enumerate([*named, single, *[{"tool_choice": "required"}] * 8]):
        fields = {"tools": TOOLS, "chat_template_kwargs": {"think": False} if "plain" in family else {}} | choice
        _, content, calls, finish = model.chat(model.wander(seed, **fields), **fields)
        assert (content, finish) == ("", "tool_calls")
        assert seed > 3 or len(calls) == 1
        assert seed > 2 or calls[0][0] == TOOLS[seed]["function"]["name"]
        for name, arguments in calls:
            validate_call(name, json.dumps(arguments))
        counts.add(len(calls) > 1)
    assert counts == {False, family != "Llama 3"}


@pytest.mark.parametrize(
    ("family", "call"), [("Hermes", HERMES), ("Hermes in plain text", HERMES), ("Llama 3", f"<|python_tag|>{LLAMA}")]
)
def test_auto_holds_strict_tools_to_their_schemas_and_leaves_text_or_json_open(family, call):
    model, strict = model_of(family), [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}]
    scripts = ("Hi", call, call.replace("2", "22"), '{"city": "a", "days": 1}')
    assert model.grammar(tools=TOOLS) is None
    assert [model.allows(script, tools=strict) for script in scripts[:3]] == [True, True, False]
    both = {"tools": TOOLS, "response_format": response_format(WEATHER)}
    assert [model.allows(script, **both) for script in scripts] == [False, True, False, True]
    assert model.chat(scripts[3], **both) == ("", scripts[3], [], "stop")


@pytest.mark.parametrize("name", SCHEMAS)
def test_any_walk_through_a_schema_s_grammar_fits_it(name):
    for model in (model_of("Llama 3"), fallback_model()):
        fields = {"response_format": response_format(SCHEMAS[name])}
        for seed in range(3):
            validate(model.chat(model.wander(seed, **fields), **fields)[1], SCHEMAS[name])


def test_masks_for_a_draft_are_those_of_its_steps_and_change_nothing():
    model, fields = model_of("Llama 3"), {"response_format": response_format(WEATHER)}
    ids, grammar = model.ids('{"city": "a", "days": 1}'), model.grammar(**fields)
    assert model.tokenizer.decode(grammar.forced()).startswith('{"cit')
    masks = grammar.bitmask([*ids, model.tokenizer.eos_token_id, 5])
    assert (masks.shape, masks.dtype) == ((len(ids) + 1, 13), np.int32)
    assert np.array_equal(grammar.bitmask([*ids[:3], *model.ids("{{")]), masks[:4])
    sent = Commands(
        [model.served.process_chat(ChatRequest(messages=[{"role": "user", "content": "Hi"}], **fields))]
    ).as_data()
    (received,) = Commands.of(json.loads(json.dumps(sent)), model.served).additions  # as another rank has it
    grammar = received.seqs[0].request.grammar
    for token, mask in zip(ids, masks, strict=False):
        assert np.array_equal(grammar.bitmask([])[0], mask)
        grammar.accept(token)
    assert set(allowed(masks[-1])) == model.served.grammars.end_ids
    with pytest.raises(GrammarError):
        grammar.accept(5)


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else {"type": "null"}


CHAIN = {f"d{n}": {"items": {"$ref": f"#/$defs/d{n + 1}"}} for n in range(2500)} | {"d2500": {}}


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"type": "array", "uniqueItems": True}, "Unimplemented keys.*uniqueItems"),
        ({"type": "string", "minLength": 5, "maxLength": 2}, "Unsatisfiable"),
        ({"type": "text"}, "Invalid type"),
        ({"$ref": "#"}, "no text satisfies it"),
        ({"$ref": "#/$defs/d0", "$defs": CHAIN}, "references go too deep"),
        ({"pattern": "a?" * 600}, "may have 1024 characters"),
        ({"type": "string", "pattern": "^a{100000}$"}, "dictates over 8 KB"),
        ({"description": "a" * 140_000}, "may have 128 KB"),
        (nested(64), "nested 64 levels"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_schema_that_cannot_be_compiled_is_refused_with_the_reason(schema, message):
    with pytest.raises(APIError, match=message) as refusal:
        model_of("Llama 3").admit(response_format=response_format(schema))
    assert (refusal.value.status, refusal.value.error["param"]) == (400, "response_format")


def test_the_deepest_schema_compiles_and_a_tokenizer_without_bytes_is_refused():
    assert model_of("Llama 3").allows("[[]]", response_format=response_format(nested(63)))
    with pytest.raises(APIError, match="tokenizer allows no grammar"):
        Model(number_tokenizer()).admit(response_format={"type": "json_object"})
