"""Each family's thoughts and tool calls, from the request to the answer, with a script in the model's place."""

import json
import random
from functools import cache

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import ByT5Tokenizer

from accelerate_awq.engine import Output, Token
from accelerate_awq.generation.config import ConfigReader
from support.markup import FAMILIES, byte_tokenizer, chat_template, fallback_tokenizer
from support.models import number_tokenizer, tiny
from support.schemas import SCHEMAS, TOOLS, WEATHER, response_format, strictly, validate, validate_call

pytest.importorskip("llguidance")
pytest.importorskip("openai")

from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent

from accelerate_awq.serving.commands import Commands
from accelerate_awq.serving.errors import APIError
from accelerate_awq.serving.processing.detokenizer import Detokenizer, TextStream
from accelerate_awq.serving.processing.request_processor import RequestProcessor
from accelerate_awq.serving.protocols.completions import ChatBuilder, CompletionBuilder
from accelerate_awq.serving.protocols.responses import ResponsesBuilder
from accelerate_awq.serving.protocols.responses_request import ResponsesRequest
from accelerate_awq.serving.request import ChatRequest, CompletionRequest, parse
from accelerate_awq.serving.structured_output.grammar import GrammarError

HELLO = [{"role": "user", "content": "Hi"}]
PARIS = ("weather", {"city": "Paris", "days": 2})
NOW = ("now", {})
HERMES = '<tool_call>\n{"name": "weather", "arguments": {"city": "Paris", "days": 2}}\n</tool_call>'
HERMES_NOW = '\n<tool_call>\n{"arguments": {}, "name": "now"}\n</tool_call>'
XML = "<tool_call>\n<function=weather>\n<parameter=city>\nParis\n</parameter>\n<parameter=days>\n2\n</parameter>\n"
XML += "</function>\n</tool_call>\n<tool_call>\n<function=now>\n</function>\n</tool_call>"
XML_PAIR = '<tool_call>\n<function=weather-map>\n<parameter=a>\n["x", 1]\n</parameter>\n</function>\n</tool_call>'
GEMMA = '<|tool_call>call:weather{city:<|"|>Paris<|"|>,days:2}<tool_call|><|tool_call>call:now{}<tool_call|>'
MISTRAL = '[TOOL_CALLS]weather[ARGS]{"city": "Paris", "days": 2}[TOOL_CALLS]now[CALL_ID]a1b2c3d4e[ARGS]{}'
LLAMA = '{"name": "weather", "parameters": {"city": "Paris", "days": 2}}'


class Model:
    def __init__(self, tokenizer):
        self.tokenizer = tokenizer
        self.served = RequestProcessor(["tiny"], tokenizer, ConfigReader(tiny("llama", vocab_size=400)), 400, 4096)

    def admit(self, kind=ChatRequest, **fields):
        served, fields = self.served, {"messages": HELLO} | fields if kind is ChatRequest else fields
        asking = parse(kind, json.dumps(fields).encode())
        if kind is CompletionRequest:
            return CompletionBuilder(served.detokenizer, asking, served.admit_completion(asking))
        shape, chat = (ChatBuilder, asking) if kind is ChatRequest else (ResponsesBuilder, asking.as_chat())
        return shape(served.detokenizer, chat, served.process_chat(chat))

    def prompt(self, **fields):
        return self.tokenizer.decode(next(iter(self.admit(**fields).choices)).token_ids.tolist())

    def ids(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def play(self, script, reason="stop", **fields):
        """The whole answer, or the events, if the model writes `script`."""
        (seq,) = (answer := self.admit(**fields)).choices
        ids = self.ids(script) if isinstance(script, str) else list(script)
        ids += [self.tokenizer.eos_token_id] * (reason == "stop")
        events = answer.first_events()
        for number, token in enumerate(ids, 1):
            events += answer.take(Output(seq, Token(token), reason if number == len(ids) else None))
        found = events + answer.last_events() if answer.streams else answer.whole()
        return json.loads(json.dumps(found, default=list))

    def chat(self, script, reason="stop", **fields):
        """(thought, content, calls, finish reason), which must be the same when streamed."""
        (choice,) = strictly(ChatCompletion, self.play(script, reason, **fields)).choices
        chunks = [strictly(ChatCompletionChunk, x).choices[0] for x in self.play(script, reason, stream=True, **fields)]
        found = []
        for messages, finish in (([choice.message], choice), ([chunk.delta for chunk in chunks], chunks[-1])):
            texts = ["".join(getattr(m, name, "") or "" for m in messages) for name in ("reasoning_content", "content")]
            calls = [call for message in messages for call in message.tool_calls or ()]
            functions = [(call.function.name, json.loads(call.function.arguments)) for call in calls]
            found.append((*texts, functions, finish.finish_reason))
        assert found[0] == found[1]
        assert [call.index for call in calls] == list(range(len({call.id for call in calls})))
        return found[0]

    def grammar(self, **fields):
        return next(iter(self.admit(**fields).choices)).request.grammar

    def allows(self, text, **fields):
        ids = [*self.ids(text), self.tokenizer.eos_token_id]
        masks = self.grammar(**fields).bitmask(ids[:-1])
        return len(masks) == len(ids) and ids[-1] in allowed(masks[-1])

    def wander(self, seed, **fields):
        """Random tokens that the grammar allows, with a taste for markers, until it ends."""
        grammar, luck, ids = self.grammar(**fields), random.Random(seed), []
        added = self.tokenizer.added_tokens_decoder
        while True:
            options = allowed(grammar.bitmask([])[0])
            markers = [token for token in options if token in added]
            token = luck.choice(markers if markers and luck.random() < 0.3 else options)
            if token in grammar._end_ids:
                return ids
            grammar.accept(token)
            ids.append(token)


@cache
def model_of(family):
    return Model(byte_tokenizer(family))


def allowed(mask):
    return np.unpackbits(mask.view(np.uint8), bitorder="little").nonzero()[0].tolist()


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


@pytest.mark.parametrize("family", FAMILIES)
def test_the_history_reaches_the_template(family):
    call = {"id": "call_1", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Paris"}'}}
    turns = [{"role": "assistant", "content": None, "tool_calls": [call]}]
    turns += [{"role": "tool", "tool_call_id": "call_1", "content": [{"type": "text", "text": "Rain"}]}]
    text = model_of(family).prompt(messages=HELLO + turns, tools=TOOLS)
    assert "A city's forecast" in text
    assert "Paris" in text.partition("assistant")[2].partition("tool\nRain")[0]
    assert '\\"city' not in text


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


@pytest.mark.parametrize("name", SCHEMAS)
def test_any_walk_through_a_schema_s_grammar_fits_it(name):
    for model in (model_of("Llama 3"), fallback_model()):
        fields = {"response_format": response_format(SCHEMAS[name])}
        for seed in range(3):
            validate(model.chat(model.wander(seed, **fields), **fields)[1], SCHEMAS[name])


@cache
def fallback_model():
    return Model(fallback_tokenizer())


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
    grammar = (
        Commands.of(json.loads(json.dumps(sent)), model.served).additions[0].seqs[0].request.grammar
    )  # as another rank has it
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


def test_responses_whole_streamed_and_sent_back():
    model, script = model_of("Hermes"), f"<think>Hm.</think>So:{HERMES}{HERMES_NOW}"
    fields = {"kind": ResponsesRequest, "input": "Hi", "instructions": "Be brief."}
    fields["tools"] = [{"type": "function"} | tool["function"] for tool in TOOLS]
    whole = strictly(Response, sent := model.play(script, **fields))
    events = [strictly(ResponseStreamEvent, event) for event in model.play(script, stream=True, **fields)]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert "".join(event.delta for event in events if event.type == "response.output_text.delta") == "So:"
    assert [event.item for event in events if event.type == "response.output_item.done"] == events[-1].response.output
    for response in (whole, events[-1].response):
        thought, _, *calls = response.output
        assert (response.status, thought.content[0].text, response.output_text) == ("completed", "Hm.", "So:")
        assert [(call.name, json.loads(call.arguments)) for call in calls] == [PARIS, NOW]
        assert response.usage.output_tokens_details.reasoning_tokens > 0
    result = {"type": "function_call_output", "call_id": whole.output[2].call_id, "output": "Rain"}
    text = model.prompt(**fields | {"input": [*HELLO, *sent["output"], result]})
    assert "Be brief.<|im_end|>\n<|im_start|>user\nHi" in text
    assert (text.count("<|im_start|>assistant"), f"So:{HERMES}<tool_call>" in text, "tool\nRain" in text) == (2, 1, 1)
    cut = strictly(Response, model.play("So", "length", **fields))
    assert (cut.status, cut.incomplete_details.reason, cut.output_text) == ("incomplete", "max_output_tokens", "So")
    strictly(ResponseStreamEvent, model.admit(**fields).error_event(APIError(500, "No")))


def test_characters_that_span_tokens_come_whole():
    detokenizer = Detokenizer(tokenizer := byte_tokenizer())
    ids, stream = tokenizer.encode("é猫!"), TextStream(detokenizer)
    assert [stream.add(token, is_last=False) for token in ids] == ["", "é", "", "", "猫", "!"]
    assert b"".join(detokenizer.spelling(token)[1] for token in ids).decode() == "é猫!"


@pytest.mark.parametrize("prompt", ["say 日本語", "🙂", "ok"])
@pytest.mark.parametrize("answer", ["\nok", " ok", "語 ok"])
def test_byte_fallback_continues_a_prompt_that_ends_in_bytes(prompt, answer):
    model = fallback_model()
    ids = model.ids(prompt + answer)[len(model.ids(prompt)) :]
    assert model.play(ids, kind=CompletionRequest, prompt=prompt)["choices"][0]["text"] == answer
    assert model.play(ids, kind=CompletionRequest, prompt=prompt, echo=True)["choices"][0]["text"] == prompt + answer


@given(st.lists(st.sampled_from([b"\xff", b"\xe6", b"\xe6\x97", "日".encode(), b"\n", b"\x80" * 40])))
def test_bytes_that_are_no_text_spoil_only_their_own_run(runs):
    model = fallback_model()
    ids = [*model.ids("日"), *b"".join(runs), *model.ids("a ok 語")[1:]]
    text = model.play(ids, kind=CompletionRequest, prompt="ok")["choices"][0]["text"]
    assert (text[:2], text[-6:]) == (" 日", "a ok 語")


def test_a_tokenizer_that_is_written_in_python():
    model = Model(ByT5Tokenizer(extra_ids=0, chat_template=chat_template()))
    assert model.chat("é 猫<pad>!") == ("", "é 猫!", [], "stop")
