"""Anthropic's messages, as a translation to and from the internal chat."""

import json

import pytest
from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent

from accelerate_awq.serving.errors import APIError
from accelerate_awq.serving.protocols.messages_request import MessagesRequest
from accelerate_awq.serving.protocols.responses_request import ResponsesRequest
from support.schemas import TOOLS, WEATHER, strictly
from support.scripts import HELLO, HERMES, HERMES_NOW, NOW, PARIS, model_of

FIELDS = {"kind": MessagesRequest, "messages": HELLO, "max_tokens": 200}
WITH_TOOLS = FIELDS | {"tools": [{"name": "weather", "input_schema": WEATHER}, {"name": "now", "input_schema": {}}]}


def test_blocks_are_the_same_whole_and_streamed():
    model, script = model_of("Hermes"), f"<think>Hm.</think>So:{HERMES}{HERMES_NOW}"
    whole = strictly(Message, model.play(script, **WITH_TOOLS))
    thinking, text, *calls = whole.content
    assert (thinking.thinking, text.text, [(call.name, call.input) for call in calls]) == ("Hm.", "So:", [PARIS, NOW])
    assert (whole.stop_reason, whole.usage.output_tokens_details.thinking_tokens) == ("tool_use", 4)
    events = [strictly(RawMessageStreamEvent, event) for event in model.play(script, stream=True, **WITH_TOOLS)]
    stages = [(event.type, getattr(event, "index", None)) for event in events]
    blocks = [(f"content_block_{stage}", index) for index in range(4) for stage in ("start", "delta", "stop")]
    expected = [("message_start", None), *blocks, ("message_delta", None), ("message_stop", None)]
    assert list(dict.fromkeys(stages)) == expected
    pieces = [event.delta.partial_json for event, stage in zip(events, stages, strict=True) if stage == blocks[7]]
    assert (json.loads("".join(pieces)), len(pieces) > 5) == (PARIS[1], True)
    assert strictly(ErrorResponse, model.admit(**FIELDS).error_event(APIError(500, "No"))).error.type == "api_error"


def test_stop_reasons():
    def stop(script, reason, **fields):
        found = model_of("Hermes").play(script, reason, **FIELDS | fields)
        return found["stop_reason"], found["stop_sequence"]

    assert stop("xy", "stop") == ("end_turn", None)
    assert stop("xyz", "stop", stop_sequences=["q", "y"]) == ("stop_sequence", "y")
    assert stop("xy", "length", max_tokens=2) == ("max_tokens", None)
    assert stop("xy", "length", max_tokens=10**6) == ("model_context_window_exceeded", None)
    broken = model_of("Hermes").play(HERMES + HERMES.replace("2}", "2 3}"), stream=True, **WITH_TOOLS)
    assert broken[-2]["delta"]["stop_reason"] == "end_turn"


def test_a_history_gives_the_prompt_that_the_same_chat_gives():
    use = {"type": "tool_use", "id": "a", "name": "weather", "input": PARIS[1]}
    result = {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "text", "text": "Rain"}]}
    turns = [{"role": "assistant", "content": [{"type": "redacted_thinking", "data": "?"}, use]}]
    turns.append({"role": "user", "content": [result, {"type": "text", "text": "And?"}]})
    call = {"id": "a", "function": {"name": "weather", "arguments": json.dumps(PARIS[1])}}
    chat = [{"role": "system", "content": "Be brief."}, *HELLO, {"role": "assistant", "tool_calls": [call]}]
    chat += [{"role": "tool", "tool_call_id": "a", "content": "Rain"}, {"role": "user", "content": "And?"}]
    tool = {"name": "weather", "description": "A city's forecast", "input_schema": WEATHER}
    fields = FIELDS | {"messages": HELLO + turns, "tools": [tool], "system": "x-anthropic-billing-header: 1\nBe brief."}
    assert model_of("Hermes").prompt(**fields) == model_of("Hermes").prompt(messages=chat, tools=TOOLS[:1])


def test_a_last_message_of_the_assistant_is_continued_and_choices_and_formats_constrain():
    model = model_of("Hermes")
    assert model.prompt(**FIELDS | {"messages": [*HELLO, {"role": "assistant", "content": "A"}]}).endswith(
        "assistant\nA"
    )
    scripts = (HERMES, HERMES + "\n" + HERMES, '{"city": "a", "days": 1}')
    for fields, expected in (
        (WITH_TOOLS | {"tool_choice": {"type": "any"}}, [True, True, False]),
        (WITH_TOOLS | {"tool_choice": {"type": "any", "disable_parallel_tool_use": True}}, [True, False, False]),
        (WITH_TOOLS | {"tool_choice": {"type": "tool", "name": "now"}}, [False, False, False]),
        (FIELDS | {"output_config": {"format": {"type": "json_schema", "schema": WEATHER}}}, [False, False, True]),
    ):
        assert [model.allows(script, **fields) for script in scripts] == expected


def test_an_image_is_refused_alike_in_every_protocol():
    block = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA=="}}
    part = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AA=="}}
    chat = MessagesRequest(max_tokens=1, messages=[{"role": "user", "content": [block]}]).as_chat()
    assert chat.messages[0].content[0].model_dump(exclude_defaults=True) == part
    for fields in (
        FIELDS | {"messages": [{"role": "user", "content": [block]}]},
        {"messages": [{"role": "user", "content": [part]}]},
        {"kind": ResponsesRequest, "input": [{"role": "user", "content": [{"type": "input_image", "image_url": ""}]}]},
    ):
        with pytest.raises(APIError, match="cannot read images"):
            model_of("Hermes").admit(**fields)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "tools.0.type"),
        ({"mcp_servers": [{"type": "url"}]}, "does not support mcp_servers"),
        ({"context_management": {"edits": [{"type": "compact_20260112"}]}}, "does not support context_management"),
        ({"messages": [{"role": "user", "content": [{"type": "document"}]}]}, "parts of type 'document'"),
        ({"temperature": 3}, "temperature"),
        ({"tool_choice": {"type": "tool"}}, "name"),
    ],
)
def test_what_is_not_built_is_refused(fields, message):
    with pytest.raises(APIError, match=message):
        model_of("Hermes").admit(**FIELDS | fields)
