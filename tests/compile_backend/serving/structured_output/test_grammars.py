"""What grammars allow: schemas, and calls in each dialect."""

import json

import numpy as np
import pytest

from accelerate_awq.serving.commands import Commands
from accelerate_awq.serving.errors import APIError
from accelerate_awq.serving.request import ChatRequest, CompletionRequest
from accelerate_awq.serving.structured_output.grammar import GrammarError
from support.markup import FAMILIES
from support.models import number_tokenizer
from support.schemas import DIGIT, SCHEMAS, TOOLS, WEATHER, WORD, record, response_format, validate, validate_call
from support.scripts import (
    GEMMA,
    HERMES,
    LLAMA,
    XML,
    Model,
    allowed,
    fallback_model,
    model_of,
    published,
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


def tool_with(schema):
    """With `schema` as its one argument."""
    parameters = record(value=schema) | {"$defs": schema.get("$defs", {})}
    return [{"type": "function", "function": {"name": "f", "parameters": parameters}}]


DIALECT_SCHEMAS = [
    *SCHEMAS.values(),
    *SCHEMAS["formats"]["properties"].values(),
    *SCHEMAS["pattern"]["properties"].values(),
    SCHEMAS["enum"]["properties"]["mood"],
    {"anyOf": [{"type": "string", "pattern": "^(1|22|true|None|a)$"}, DIGIT, {"const": False}]},
    {"allOf": [record(a=DIGIT), {"properties": {"a": {"minimum": 5}}}]},
    {"type": "object", "patternProperties": {"^a$": DIGIT}, "additionalProperties": False},
    record(**dict.fromkeys(map("k{}".format, range(300)), DIGIT)) | {"required": []},
    record(**{"a:b": WORD, "it's": {"type": "boolean"}}),
]


@pytest.mark.parametrize("template", ["qwen3_coder", "gemma4_v10", "lfm2_v2", "minicpm5", "deepseekv4_1_flash"])
def test_any_walk_through_a_dialect_s_grammar_fits_the_schema(template):
    model = published(template)
    for seed, schema in enumerate(DIALECT_SCHEMAS):
        (tool,) = tools = tool_with(schema)
        fields = {"tools": tools, "tool_choice": tool, "reasoning_effort": "none"}
        ids = model.wander(seed, **fields)
        _, content, calls = model.read(ids, model.admit(**fields))
        assert (content, len(calls)) == ("", 1)
        validate(json.dumps(calls[0][1]), tool["function"]["parameters"])
    tool["function"]["strict"] = True
    scripts = (model.ids("So <b>"), model.ids("So <b>") + ids, model.ids("So <b>") + ids[: len(ids) // 2])
    assert [model.allows(script, **fields | {"tool_choice": "auto"}) for script in scripts] == [True, True, False]


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "string"}, "a\n<b>", "a</parameter>"),
        ({"type": "string", "pattern": "b+"}, "abc", "ac"),
        ({"type": "string", "format": "date-time"}, "2024-02-29T10:00:00Z", "2023-02-29T10:00:00Z"),
        ({"type": "string", "format": "uri"}, "https://a.example/b?c=d#e", "a b"),
        ({"type": "string", "format": "ipv6"}, "::1", "1::2::3"),
        ({"type": "string", "format": "duration"}, "P1DT2H", "P"),
        ({"type": "string", "format": "email"}, "a.b@c.example", "a@"),
        ({"type": ["string", "integer"], "maxLength": 1}, "123", "abc"),
        ({"type": "array", "items": DIGIT, "maxItems": 2}, "[1, 2]", "[1, 2, 3]"),
        ({"type": "object", "additionalProperties": DIGIT}, "{'a b': 1}", "{'a': 'b'}"),
    ],
)
def test_xml_is_held_to_its_schema_as_xml(schema, good, bad):
    model, fields = model_of("Qwen XML"), {"tools": tool_with(schema), "tool_choice": "required"}
    script = "<tool_call>\n<function=f>\n<parameter=value>\n%s\n</parameter>\n</function>\n</tool_call>"
    as_json = f"<tool_call>\n{json.dumps({'name': 'f', 'arguments': {'value': good}})}\n</tool_call>"
    assert [model.allows(text, **fields) for text in (script % good, script % bad, as_json)] == [True, False, False]


DOUBLING = {f"d{n}": {"anyOf": [{"$ref": f"#/$defs/d{n + 1}"}] * 4} for n in range(14)} | {"d14": {}}


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"type": "array", "uniqueItems": True}, "Unimplemented keys.*uniqueItems"),
        ({"type": "string", "not": {"const": "a"}}, "cannot be held to not"),
        ({"type": "string", "format": "colour"}, "'colour' is not known"),
        ({"type": "string", "maxLength": "a"}, "wrong kind"),
        ({"$ref": "#/nowhere"}, "leads nowhere"),
        ({"$ref": "#/$defs/d0", "$defs": DOUBLING}, "too many alternatives"),
        ({"enum": []}, "no value fits"),
    ],
    ids=range(7),
)
def test_a_tool_that_a_dialect_cannot_hold_is_refused_with_the_reason(schema, message):
    with pytest.raises(APIError, match=message):
        published("minicpm5").admit(tools=tool_with(schema), tool_choice="required")


@pytest.mark.parametrize("family", ["Qwen XML", "Gemma 4"])
def test_json_is_the_last_resort_of_two_dialects(family):
    parameters = record(a=record(b=DIGIT)) | {"minProperties": 1}
    tools = [TOOLS[0], {"type": "function", "function": {"name": "f", "parameters": parameters}}]
    model, fields = model_of(family), {"tools": tools, "tool_choice": tools[1]}
    ((_, arguments),) = model.chat(model.wander(0, **fields), **fields)[2]
    validate(json.dumps(arguments), parameters)
    assert model.allows((XML if family == "Qwen XML" else GEMMA), tools=[*tools, TOOLS[2]], tool_choice="required")


def test_a_deep_schema_is_tried_apart_also_behind_control_tokens():
    with pytest.raises(APIError, match="references go too deep"):
        model_of("Hermes").admit(response_format=response_format({"$ref": "#/$defs/d0", "$defs": CHAIN}))


@pytest.mark.parametrize(
    ("structure", "good", "bad"),
    [
        ({"choice": ["yes", 'a "no"']}, 'a "no"', "no"),
        ({"regex": r"\d+/\d"}, "12/3", "12/"),
        ({"json": json.dumps(WEATHER)}, '{"city": "a", "days": 1}', "{}"),
        ({"json_object": True}, "{}", "[]"),
        ({"grammar": 'start: "(" start? ")"'}, "(())", "(()"),
        ({"grammar": 'root ::= "a" [0-9]+'}, "a12", "a"),
    ],
)
def test_structured_outputs(structure, good, bad):
    model = model_of("Hermes")
    scripts = (good, f"<think>Hm.</think>\n\n{good}", bad)
    assert [model.allows(script, structured_outputs=structure) for script in scripts] == [True, True, False]
    raw = {"kind": CompletionRequest, "prompt": "a", "structured_outputs": structure}
    assert [model.allows(script, **raw) for script in scripts] == [True, False, False]


@pytest.mark.parametrize(
    ("structure", "message"),
    [
        ({"regex": "("}, "cannot be compiled"),
        ({"regex": "a" * 1025}, "1024 characters"),
        ({"grammar": "root := a"}, "neither Lark nor GBNF"),
        ({"grammar": "start: missing"}, "missing"),
        ({"grammar": f"start: /{'a' * 1024}/"}, "A grammar may have"),
    ],
    ids=range(5),
)
def test_structured_outputs_that_are_refused(structure, message):
    with pytest.raises(APIError, match=message) as refusal:
        model_of("Hermes").admit(structured_outputs=structure)
    assert refusal.value.error["param"] == "structured_outputs"
