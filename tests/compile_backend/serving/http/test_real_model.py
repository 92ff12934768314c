"""The official client against a trained model: schemas, and a loop with a tool."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.markup import chat_template
from support.schemas import SCHEMAS, TOOLS, response_format, strictly, validate, validate_call
from support.servers import serving

openai = pytest.importorskip("openai")

pytestmark = pytest.mark.hub

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    """SmolLM2's own template has no tools."""
    (template := tmp_path_factory.mktemp("real") / "tools.jinja").write_text(chat_template())
    with serving(NAME, "--quantize", "--chat-template", template) as server:
        yield server.client.with_options(timeout=600)


def test_200_sampled_answers_fit_ten_schemas(client):
    def sample(name):
        options = {"response_format": response_format(SCHEMAS[name]), "n": 20, "seed": 0, "temperature": 1}
        messages = [{"role": "user", "content": "Make up an example in JSON."}]
        body = client.chat.completions.with_raw_response.create(model="tiny", messages=messages, **options).text
        texts = [choice.message.content for choice in strictly(openai.types.chat.ChatCompletion, body).choices]
        for text in texts:
            validate(text, SCHEMAS[name])
        return texts

    with ThreadPoolExecutor(10) as pool:
        texts = [text for found in pool.map(sample, SCHEMAS) for text in found]
    assert (len(texts), len(set(texts)) > 100) == (200, True)


@pytest.mark.parametrize("stream", [False, True])
def test_a_loop_of_two_turns_with_a_tool(client, stream):
    def turn(**options):
        options |= {"model": "tiny", "messages": messages, "tools": TOOLS[:1], "temperature": 0, "max_tokens": 60}
        if not stream:
            body = client.chat.completions.with_raw_response.create(**options).text
            return strictly(openai.types.chat.ChatCompletion, body).choices[0]
        state = openai.lib.streaming.chat.ChatCompletionStreamState()
        for chunk in client.chat.completions.create(stream=True, **options):
            state.handle_chunk(strictly(openai.types.chat.ChatCompletionChunk, chunk.to_dict()))
        return state.current_completion_snapshot.choices[0]

    messages = [{"role": "user", "content": "What is the weather in Paris?"}]
    first = turn(tool_choice="required", parallel_tool_calls=False)
    (call,) = first.message.tool_calls
    validate_call(call.function.name, call.function.arguments)
    assert (first.finish_reason, json.loads(call.function.arguments)["city"]) == ("tool_calls", "Paris")
    result = {"role": "tool", "tool_call_id": call.id, "content": "It is snowing in Paris, at minus 7 degrees."}
    messages += [first.message.to_dict(), result]
    assert "snow" in turn().message.content
