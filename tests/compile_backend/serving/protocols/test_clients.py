"""OpenAI's and Anthropic's own clients in a loop with a tool, against the real server with a scripted model."""

import json

import anthropic
import openai
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState

from accelerate_awq import quantize
from support.markup import byte_tokenizer
from support.models import tiny
from support.schemas import TOOLS, WEATHER, strictly
from support.scripts import HELLO, PARIS, XML
from support.servers import CHAT, COMPLETE, KEY, ask, send, serving, wait_for

MESSAGES = "/v1/messages"
CALL = "<think>Hm.</think>" + XML.partition("\n<tool_call>")[0]
ANTHROPIC = {"model": "tiny", "max_tokens": 100_000, "tools": [{"name": "weather", "input_schema": WEATHER}]}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("scripted"), byte_tokenizer("Qwen XML")
    model = tiny("llama", vocab_size=len(tokenizer), max_position_embeddings=4096, eos_token_id=tokenizer.eos_token_id)
    quantize(model, method="rtn").save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SCRIPT_AFTER_USER", CALL)
        patch.setenv("SCRIPT_AFTER_TOOL", "It rains.")
        patch.setenv("KEEP_ALIVE_SECONDS", "0.01")
        with serving(folder, "--mode", "eager", "--max-batch", 1, program=("-m", "support.scripted_server")) as found:
            yield found
            assert "Traceback" not in found.log()


@pytest.fixture(scope="module")
def claude(server):
    with anthropic.Anthropic(
        base_url=server.url.removesuffix("/v1"), api_key=KEY, max_retries=0, timeout=120
    ) as client:
        yield client


@pytest.mark.parametrize("stream", [False, True])
def test_a_loop_with_chat_completions(server, stream):
    def turn():
        options = {"model": "tiny", "messages": messages, "tools": TOOLS[:1], "reasoning_effort": "low"}
        if not stream:
            body = server.client.chat.completions.with_raw_response.create(**options).text
            return strictly(openai.types.chat.ChatCompletion, body).choices[0]
        state = ChatCompletionStreamState()
        for chunk in server.client.chat.completions.create(stream=True, **options):
            state.handle_chunk(strictly(openai.types.chat.ChatCompletionChunk, chunk.to_dict()))
        return state.current_completion_snapshot.choices[0]

    messages = list(HELLO)
    first = turn()
    (call,) = first.message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == PARIS
    assert (first.message.reasoning, first.finish_reason) == ("Hm.", "tool_calls")
    messages += [first.message.to_dict(), {"role": "tool", "tool_call_id": call.id, "content": "Rain"}]
    second = turn()
    assert (second.message.content, second.finish_reason) == ("It rains.", "stop")


@pytest.mark.parametrize("stream", [False, True])
def test_a_loop_with_responses(server, stream):
    def turn():
        options = {"model": "tiny", "input": items, "tools": [{"type": "function"} | TOOLS[0]["function"]]}
        options |= {"reasoning": {"effort": "high", "summary": "auto"}, "store": False}
        if not stream:
            body = server.client.responses.with_raw_response.create(**options).text
            return strictly(openai.types.responses.Response, body)
        with server.client.responses.stream(**options) as events:
            sent = [event.to_dict(warnings=False) for event in events]  # of the client's own subclasses
            numbers = [strictly(openai.types.responses.ResponseStreamEvent, event).sequence_number for event in sent]
            assert numbers == list(range(len(numbers)))
            return events.get_final_response()

    items = list(HELLO)
    reasoning, call = turn().output
    assert (reasoning.content[0].text, (call.name, json.loads(call.arguments))) == ("Hm.", PARIS)
    items += [reasoning.to_dict(), call.to_dict()]
    items.append({"type": "function_call_output", "call_id": call.call_id, "output": "Rain"})
    assert turn().output_text == "It rains."


@pytest.mark.parametrize("stream", [False, True])
def test_a_loop_with_messages_reuses_its_prefix_past_a_billing_header(claude, stream):
    def turn():
        billing = {"type": "text", "text": f"x-anthropic-billing-header: cch={len(messages)};"}
        system = [billing, {"type": "text", "text": f"Be brief, {stream}.", "cache_control": {"type": "ephemeral"}}]
        options = ANTHROPIC | {"messages": messages, "system": system, "thinking": {"type": "adaptive"}}
        options["metadata"] = {"user_id": str(stream)}
        if not stream:
            return strictly(anthropic.types.Message, claude.messages.with_raw_response.create(**options).text())
        with claude.messages.stream(**options) as events:
            return strictly(anthropic.types.Message, events.get_final_message().to_dict())

    messages = list(HELLO)
    first = turn()
    thinking, call = first.content
    assert (thinking.thinking, (call.name, call.input), first.stop_reason) == ("Hm.", PARIS, "tool_use")
    messages.append({"role": "assistant", "content": first.content})
    messages.append({"role": "user", "content": [{"type": "tool_result", "tool_use_id": call.id, "content": "Rain"}]})
    second = turn()
    assert ([block.text for block in second.content], second.stop_reason) == (["It rains."], "end_turn")
    assert first.usage.cache_read_input_tokens == 0
    assert second.usage.cache_read_input_tokens > first.usage.input_tokens / 2


def test_count_tokens_counts_the_prompt_of_a_message(claude):
    options = {"model": "tiny", "messages": HELLO, "system": "Be kind.", "tools": ANTHROPIC["tools"]}
    usage = claude.messages.create(max_tokens=1, **options).usage
    assert claude.messages.count_tokens(**options).input_tokens == usage.input_tokens + usage.cache_read_input_tokens


def test_errors_have_anthropic_s_shape_and_its_key_has_its_own_prefixes(server, claude):
    for kind, client, changes in (
        (anthropic.AuthenticationError, claude.with_options(api_key="wrong"), {}),
        (anthropic.NotFoundError, claude, {"model": "other"}),
        (anthropic.BadRequestError, claude, {"max_tokens": 0}),
        (anthropic.APIStatusError, claude, {"system": "a" * (5 << 20)}),
    ):
        with pytest.raises(kind) as error:
            client.messages.create(**ANTHROPIC | {"messages": HELLO} | changes)
        assert strictly(anthropic.types.ErrorResponse, error.value.body).error.message

    body = {"messages": HELLO, "system": "Be calm. " * 40, "max_tokens": 1}
    usages = [ask(server, MESSAGES, body, **{"x-api-key": key})[1]["usage"] for key in "aba"]
    assert [usage["cache_read_input_tokens"] > 0 for usage in usages] == [False, False, True]


@pytest.mark.parametrize(
    ("route", "sign"),
    [(CHAT, b": keep-alive"), (MESSAGES, b"event: ping"), ("/v1/responses", b"event: response.in_progress")],
)
def test_a_stream_that_waits_for_its_first_token_is_not_silent(server, route, sign):
    busy = send(server, COMPLETE, {"prompt": "a", "max_tokens": 4000, "ignore_eos": True})
    wait_for(server, requests=1)
    body = {"input": "Hi"} if route == "/v1/responses" else {"messages": HELLO, "max_tokens": 9}
    waiting = send(server, route, body | {"stream": True})
    response = waiting.getresponse()
    lines = [response.readline().strip() for _ in range(15)]
    busy.close()
    assert lines.count(sign) >= 3
    assert b"delta" in response.read()
    waiting.close()
