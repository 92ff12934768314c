"""OpenAI's protocols, and the fields that vLLM adds to them."""

import json

import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent

from accelerate_awq.serving.errors import APIError
from accelerate_awq.serving.protocols.responses_request import ResponsesRequest
from support.schemas import TOOLS, strictly
from support.scripts import (
    GEMMA,
    HELLO,
    HERMES,
    HERMES_NOW,
    NOW,
    PARIS,
    XML,
    model_of,
)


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


@pytest.mark.parametrize(("family", "script"), [("Hermes", HERMES), ("Qwen XML", XML), ("Gemma 4", GEMMA)])
def test_arguments_stream_as_they_are_written(family, script):
    chunks = model_of(family).play(script.replace("Paris", "x" * 50), tools=TOOLS, stream=True)
    calls = [call for chunk in chunks for call in chunk["choices"][0]["delta"].get("tool_calls", ())]
    assert [call["function"]["arguments"] for call in calls].count("x") >= 49  # the first may come with its quote


def test_stop_strings_apply_to_content_and_reasoning_is_counted():
    model, script = model_of("Hermes"), "<think>\nx\ny\n</think>\n\nYes\nNo"
    assert model.chat(script, stop="\n") == ("x\ny", "Yes", [], "stop")
    assert model.chat("So:" + HERMES, stop=["Paris", ":!"], tools=TOOLS) == ("", "So:", [PARIS], "tool_calls")
    assert model.chat(script, stop="", include_reasoning=False)[:2] == ("", "Yes\nNo")
    assert model.play(script)["usage"]["completion_tokens_details"] == {"reasoning_tokens": 6}
    options = {"include_usage": True, "continuous_usage_stats": True}
    chunks = model.play("xy", stream=True, stream_options=options)
    assert [chunk["usage"]["completion_tokens"] for chunk in chunks] == [1, 2, 3, 3]


PATCH = '*** Begin\n+print("é\\\\n")\n'
CUSTOM_CALLS = {
    "Hermes": f'<tool_call>\n{{"name": "patch", "arguments": {json.dumps({"input": PATCH})}}}\n</tool_call>',
    "Qwen XML": f"<tool_call>\n<function=patch>\n<parameter=input>\n{PATCH}\n</parameter>\n</function>\n</tool_call>",
}


@pytest.mark.parametrize("family", CUSTOM_CALLS)
def test_a_custom_tool_takes_plain_text(family):
    model, script = model_of(family), CUSTOM_CALLS[family]
    tools = [{"type": "custom", "custom": {"name": "patch"}}]
    (choice,) = strictly(ChatCompletion, sent := model.play(script, tools=tools)).choices
    (call,) = choice.message.tool_calls
    assert (call.custom.name, call.custom.input, choice.finish_reason) == ("patch", PATCH, "tool_calls")
    deltas = [strictly(ChatCompletionChunk, x).choices[0].delta for x in model.play(script, tools=tools, stream=True)]
    assert "".join(each.custom["input"] for delta in deltas for each in delta.tool_calls or ()) == PATCH
    assert "*** Begin" in model.prompt(messages=[*HELLO, sent["choices"][0]["message"]], tools=tools)

    grammar = {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"}
    fields = {
        "kind": ResponsesRequest,
        "input": "Hi",
        "tools": [{"type": "custom", "name": "patch", "format": grammar}],
    }
    events = [strictly(ResponseStreamEvent, event) for event in model.play(script, stream=True, **fields)]
    assert "".join(event.delta for event in events if event.type == "response.custom_tool_call_input.delta") == PATCH
    (item,) = events[-1].response.output
    result = {"type": "custom_tool_call_output", "call_id": item.call_id, "output": "Done"}
    text = model.prompt(**fields | {"input": [*HELLO, item.to_dict(), result]})
    assert (item.input, "start: /.+/" in text, "*** Begin" in text, "tool\nDone" in text) == (PATCH, True, True, True)

    cut = strictly(ResponseStreamEvent, model.play(script.partition("print")[0], "length", stream=True, **fields)[-1])
    assert (cut.response.output[0].input, cut.response.output[0].status) == ("", "incomplete")
    other = script.replace("input", "text")
    assert model.play(other, tools=tools)["choices"][0]["message"] == {"role": "assistant", "content": other}


def test_a_custom_tool_s_regex_and_allowed_tools_are_enforced():
    model, script = model_of("Hermes"), '<tool_call>{"name": "pick", "arguments": {"input": "%s"}}</tool_call>'
    digits = {"type": "grammar", "grammar": {"syntax": "regex", "definition": "[0-9]+"}}
    tools = [{"type": "custom", "custom": {"name": "pick", "format": digits}}]
    assert [model.allows(script % text, tools=tools) for text in ("12", "1a")] == [True, False]
    for mode, expected in (("auto", [True, True, False]), ("required", [False, True, False])):
        choice = {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": TOOLS[:1]}}
        scripts = ("Hi", HERMES, '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>')
        assert [model.allows(text, tools=TOOLS, tool_choice=choice) for text in scripts] == expected


def test_responses_keep_a_namespace_and_echo_their_settings():
    model = model_of("Hermes")
    tools = [{"type": "namespace", "name": "clock", "description": "?", "tools": [{"type": "function", "name": "now"}]}]
    echoed = {"instructions": "Be brief.", "metadata": {"a": "b"}, "text": {"verbosity": "medium"}, "tools": tools}
    fields = {"kind": ResponsesRequest, "input": "Hi", "client_metadata": {"a": "b"}, "max_tool_calls": 1} | echoed
    sent = model.play(HERMES_NOW.replace("now", "clock.now"), **fields)
    (call,) = strictly(Response, sent).output
    assert (call.namespace, call.name, {name: sent[name] for name in echoed}) == ("clock", "now", echoed)
    assert model.prompt(**fields | {"input": [*HELLO, *sent["output"]]}).count('"name": "clock.now"') == 2


def test_vllm_s_fields():
    model = model_of("Hermes")
    eos = model.tokenizer.eos_token_id
    request = model.admit(min_tokens=3, stop_token_ids=[7]).prompts[0].request
    assert request.stop.eos_token_ids >= {7, eos}
    assert set(request.sampling.biases) == {(end, float("-inf"), 3) for end in request.stop.eos_token_ids}
    assert model.admit(stop_token_ids=[7], ignore_eos=True).prompts[0].request.stop.eos_token_ids == {7}
    assert model.chat("x.y.z", min_tokens=2, stop=".")[1] == "x.y"

    begun = [*HELLO, {"role": "assistant", "content": "<|im_end|> So "}]
    ids = model.admit(messages=begun, continue_final_message=True).prompts[0].token_ids.tolist()
    assert (model.tokenizer.decode(ids).endswith("assistant\n<|im_end|> So "), ids.count(eos)) == (True, 1)

    neutral = {"min_tokens": 0, "stop_token_ids": [], "priority": 0, "add_special_tokens": False, "request_id": "a"}
    neutral |= {"include_stop_str_in_output": False, "verbosity": "medium"}
    assert model.chat("Yes", **neutral) == ("", "Yes", [], "stop")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"priority": 1}, "does not support priority"),
        ({"include_stop_str_in_output": True}, "does not support include_stop"),
        ({"min_tokens": 9, "max_tokens": 8}, "min_tokens is over the 8"),
        ({"min_tokens": 1, "response_format": {"type": "json_object"}}, "Leave out min_tokens"),
        ({"stop_token_ids": [400]}, "ids under 400"),
        ({"continue_final_message": True}, "Only a last message of the assistant"),
        ({"structured_outputs": {"regex": "a", "choice": ["a"]}}, "give one of"),
        ({"structured_outputs": {"regex": "a"}, "response_format": {"type": "json_object"}}, "Give either"),
        ({"structured_outputs": {"json_object": True, "whitespace_pattern": " *"}}, "whitespace_pattern"),
        ({"kind": ResponsesRequest, "input": "Hi", "tools": [{"type": "web_search"}]}, "tools.0: .*'web_search'"),
    ],
)
def test_what_would_change_an_answer_and_is_not_built_is_refused(fields, message):
    with pytest.raises(APIError, match=message):
        model_of("Hermes").admit(**fields)
