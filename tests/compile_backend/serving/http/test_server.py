"""The official client, and rougher ones, against the real server."""

import json
import shutil
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import GenerationConfig

from accelerate_awq import quantize
from accelerate_awq.serving.processing.prompt_encoder import PromptEncoder
from support.models import number_tokenizer, prompt, tiny, twin_of
from support.processes import run_command
from support.servers import CHAT, COMPLETE, KEY, ask, send, serving, wait_for

openai = pytest.importorskip("openai")

HELLO = [{"role": "user", "content": "5 6 7"}]
GREEDY = {"model": "tiny", "temperature": 0, "max_tokens": 8}


@pytest.fixture(scope="module")
def model():
    return quantize(tiny("llama", max_position_embeddings=4096), method="rtn")


@pytest.fixture(scope="module")
def twin(model):
    return twin_of(model)


@pytest.fixture(scope="module")
def folder(model, tmp_path_factory):
    model.save_pretrained(folder := tmp_path_factory.mktemp("served"))
    number_tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def server(folder):
    with serving(folder, "--max-batch", 16, "--max-queue", 48, "--cache-tokens", 8192) as found:
        yield found
        assert "Traceback" not in found.log()


def greedy(twin, ids, count=8):
    return twin.generate(torch.tensor([ids]), do_sample=False, max_new_tokens=count)[0, len(ids) :].tolist()


def words(ids):
    return " ".join(map(str, ids))


def test_chat_whole_and_streamed(server, twin):
    expected = words(greedy(twin, [2, 5, 6, 7, 3]))
    whole = server.client.chat.completions.create(messages=HELLO, **GREEDY)
    assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == (expected, "length")
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens, whole.usage.total_tokens) == (5, 8, 13)
    with server.client.chat.completions.stream(messages=HELLO, stream_options={"include_usage": True}, **GREEDY) as s:
        *chunks, last = (event.chunk for event in s if event.type == "chunk")
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == expected
    assert (chunks[0].choices[0].delta.role, len(chunks), last.usage) == ("assistant", 8, whole.usage)
    assert [card.id for card in server.client.models.list()] == [server.client.models.retrieve("tiny").id] == ["tiny"]


def test_completions_of_texts_and_of_ids_reuse_a_prefix(server, twin):
    first, second = prompt(40, batch=2, seed=5).tolist()
    found = server.client.completions.create(prompt=[words(first), words(second)], n=2, **GREEDY)
    expected = [" " + words(greedy(twin, ids)) for ids in (first, first, second, second)]
    assert ([choice.text for choice in found.choices], found.usage.prompt_tokens) == (expected, 80)
    again = server.client.completions.create(prompt=first, **GREEDY)
    assert (again.choices[0].text, again.usage.prompt_tokens_details.cached_tokens) == (expected[0], 32)


@pytest.mark.parametrize("stream", [False, True])
def test_a_stop_string_that_spans_tokens_is_never_sent(server, twin, stream):
    text = " " + words(ids := greedy(twin, [5, 6]))
    stop = f"{str(ids[3])[-1]} {ids[4]}"
    found = server.client.completions.create(prompt="5 6", stop=[stop, "never"], stream=stream, **GREEDY)
    choices = [chunk.choices[0] for chunk in (found if stream else [found])]
    assert ("".join(choice.text for choice in choices), choices[-1].finish_reason) == (text[: text.index(stop)], "stop")


def test_seeds_repeat_and_choices_differ(server):
    def sampled(seed):
        found = server.client.chat.completions.create(messages=HELLO, model="tiny", max_tokens=12, n=2, seed=seed)
        return [choice.message.content for choice in found.choices]

    assert sampled(1) == sampled(1)
    assert len({*sampled(1), *sampled(-1), *sampled(None), *sampled(None)}) == 8


def test_twenty_log_probabilities_are_the_twin_s(server, twin):
    ids = [2, 5, 6, 7, 3]
    expected = twin(torch.tensor([ids + greedy(twin, ids)])).logits[0, 4:-1].log_softmax(-1).topk(20)
    found = server.client.chat.completions.create(messages=HELLO, logprobs=True, top_logprobs=20, **GREEDY)
    content = found.choices[0].logprobs.content
    assert [[int(other.token) for other in entry.top_logprobs] for entry in content] == expected.indices.tolist()
    values = torch.tensor([[other.logprob for other in entry.top_logprobs] for entry in content])
    torch.testing.assert_close(values, expected.values, atol=1e-3, rtol=0)
    legacy = server.client.completions.create(prompt=ids, logprobs=20, **GREEDY).choices[0].logprobs
    assert legacy.token_logprobs == pytest.approx([entry.logprob for entry in content], abs=1e-4)
    assert [len(others) for others in legacy.top_logprobs] == [20] * 8


CALL = {"id": "a", "function": {"name": "f", "arguments": "{}"}}
BAD = [
    (CHAT, "{", 400, "Invalid JSON"),
    (CHAT, "[]", 400, "The body"),
    (CHAT, '{"messages": [{"role": "user", "content": "\\ud800"}]}', 400, "Invalid JSON"),
    (CHAT, {"messages": []}, 400, "messages"),
    (CHAT, {"messages": [{"role": "king", "content": "5"}]}, 400, "messages.0.role"),
    (CHAT, {"messages": HELLO, "temperature": float("nan")}, 400, "temperature"),
    (CHAT, {"messages": HELLO, "logprobs": True, "top_logprobs": 21}, 400, "top_logprobs"),
    (CHAT, {"messages": HELLO, "tools": [{"type": "function"}]}, 400, "tools.0.function"),
    (CHAT, {"messages": HELLO, "tools": [{"type": "function", "function": {"name": "f"}}]}, 400, "no known format"),
    (CHAT, {"messages": HELLO, "tool_choice": "required"}, 400, "not in tools"),
    (CHAT, {"messages": [{"role": "assistant", "tool_calls": [CALL]}]}, 400, "writes tool calls in no known"),
    (CHAT, {"messages": [{"role": "tool", "tool_call_id": "a", "content": "5"}]}, 400, "no call before it"),
    (CHAT, {"messages": HELLO, "response_format": {"type": "json_schema"}}, 400, "needs json_schema.schema"),
    (CHAT, {"messages": HELLO, "chat_template_kwargs": {"chat_template": "5"}}, 400, "not a variable"),
    (CHAT, {"messages": HELLO, "reasoning_effort": "some"}, 400, "reasoning_effort"),
    (CHAT, {"messages": HELLO, "verbosity": "low"}, 400, "does not support verbosity"),
    (CHAT, {"messages": HELLO, "skip_special_tokens": False}, 400, "does not support skip_special_tokens"),
    (CHAT, {"messages": HELLO, "max_tokens": 10**4300 - 1}, 400, "max_tokens"),
    (CHAT, {"messages": HELLO * 2049}, 400, "at most 2048 items"),
    (CHAT, {"messages": HELLO, "n": 64, "logprobs": True, "top_logprobs": 20}, 400, "2097152 log-probabilities"),
    (CHAT, {"messages": HELLO, "metadata": [[]] * 200_000}, 400, "200000 opening brackets"),
    ("/v1/responses", {"input": "5", "previous_response_id": "a"}, 400, "stores nothing"),
    ("/v1/responses", {"input": [{"type": "item_reference"}]}, 400, "type must be message"),
    ("/v1/responses", {"input": "5", "tools": [{"type": "web_search"}]}, 400, "tools.0"),
    ("/tokenize", {}, 400, "either prompt or messages"),
    ("/detokenize", {"tokens": [-1]}, 400, "with ids under 256"),
    (COMPLETE, {"prompt": "5 " * 100_000}, 400, "maximum context length is 4096 tokens, but this request's prompt"),
    (CHAT, {"messages": HELLO, "logit_bias": {"256": 1}}, 400, "under 256"),
    (CHAT, {"messages": HELLO, "max_tokens": 4092}, 400, "is 4096 tokens, but this request needs 4097"),
    (CHAT, {"messages": HELLO, "n": 65}, 400, "takes 64 answers"),
    (CHAT, {"messages": HELLO, "model": "other"}, 404, "only the model 'tiny'"),
    (COMPLETE, {"prompt": ""}, 400, "must have tokens"),
    (COMPLETE, {"prompt": [5, 256]}, 400, "under 256"),
    (COMPLETE, {"prompt": "5 " * 20000}, 400, "20000 are its prompt"),
    (COMPLETE, {"prompt": "5", "stop": "a" * 257}, 400, "at most 256 characters"),
    (COMPLETE, {"prompt": "5", "stop": ["a"] * 17}, 400, "at most 16 items"),
    ("/v1/embeddings", {}, 404, "Not Found"),
]


@pytest.mark.parametrize(("route", "body", "status", "message"), BAD, ids=[row[3] for row in BAD])
def test_a_bad_request_gets_openai_s_error(server, route, body, status, message):
    found, answer = ask(server, route, body)
    assert (found, answer["error"].keys()) == (status, {"message", "type", "param", "code"})
    assert message in answer["error"]["message"]


def test_no_number_is_too_long_for_an_answer(server):
    names = ("seed", "n", "top_k", "temperature", "logprobs", "user", "best_of", "stop", "prompt", "max_tokens")
    for digits in ("9" * 4300, "-" + "9" * 4299, "9" * 4301):
        fields = [f'"{name}": {digits}' for name in names] + [
            f'"prompt": [{digits}]',
            f'"logit_bias": {{"{digits}": 1}}',
        ]
        assert {ask(server, COMPLETE, f'{{"prompt": "5", {field}}}')[0] for field in fields} <= {200, 400}


def test_what_routers_and_clients_add_changes_nothing(server, twin):
    fields = dict.fromkeys(("no_stop_trim", "continue_final_message", "return_hidden_states"), False)
    fields |= dict.fromkeys(
        ("skip_special_tokens", "separate_reasoning", "stream_reasoning", "include_reasoning"), True
    )
    expected = words(greedy(twin, [2, 5, 6, 7, 3]))
    fields |= {"safety_identifier": "a", "tool_choice": "auto", "prediction": {"type": "content", "content": expected}}
    assert ask(server, CHAT, GREEDY | fields | {"messages": HELLO})[1]["choices"][0]["message"]["content"] == expected


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("count", [0, 2])
def test_echo_gives_the_prompt_s_log_probabilities(server, twin, stream, count):
    ids = prompt(300, seed=9)[0].tolist()  # over a step's budget; after the first time, its prefix is cached too
    whole = ids + greedy(twin, ids)[:count]
    expected = twin(torch.tensor([whole])).logits[0, :-1].log_softmax(-1)
    options = GREEDY | {"max_tokens": count, "echo": True, "logprobs": 1, "stream": stream}
    found = server.client.completions.create(prompt=ids, **options)
    choices = [chunk.choices[0] for chunk in (found if stream else [found])]
    tokens, own, top, offsets = (
        [item for choice in choices for item in getattr(choice.logprobs, name)]
        for name in ("tokens", "token_logprobs", "top_logprobs", "text_offset")
    )
    assert (text := "".join(choice.text for choice in choices), choices[-1].finish_reason) == (words(whole), "length")
    assert (own[0], top[0], list(map(int, tokens))) == (None, None, whole)
    assert own[1:] == pytest.approx(expected.gather(1, torch.tensor(whole)[1:, None])[:, 0].tolist(), abs=2e-3)
    assert [max(each.values()) for each in top[1:]] == pytest.approx(expected.amax(1).tolist(), abs=2e-3)
    assert [int(text[offset:].split()[0]) for offset in offsets] == whole
    assert stream or found.usage.completion_tokens == count


def test_tokenize_and_detokenize(server):
    expected = {"count": 5, "max_model_len": 4096, "tokens": [2, 5, 6, 7, 3]}
    assert ask(server, "/tokenize", {"messages": HELLO}) == (200, expected)
    assert ask(server, "/tokenize", {"prompt": "5 " * 5000})[1]["count"] == 5000
    assert ask(server, "/detokenize", {"tokens": [5, 6]}) == (200, {"prompt": "5 6"})
    assert ask(server, "/tokenize", {"prompt": "5"}, Authorization="")[0] == 401


def test_the_key_the_size_and_the_type_are_checked(server):
    with pytest.raises(openai.AuthenticationError):
        server.client.with_options(api_key="wrong").models.list()
    assert ask(server, CHAT, {"messages": HELLO}, Authorization="é")[0] == 401
    assert ask(server, "/health", Authorization="")[0] == 200
    assert ask(server, CHAT, {"messages": HELLO}, **{"Content-Type": "text/plain"})[0] == 400
    assert ask(server, COMPLETE, {"prompt": "5" * (5 << 20)})[0] == 413
    assert ask(server, COMPLETE, iter([b" " * (1 << 20)] * 5))[0] == 413


def test_an_address_in_a_request_is_not_fetched(server):
    with socket.create_server(("127.0.0.1", 0)) as bait:
        part = {"type": "image_url", "image_url": {"url": f"http://127.0.0.1:{bait.getsockname()[1]}/a.png"}}
        with pytest.raises(openai.BadRequestError, match="no address is fetched"):
            server.client.chat.completions.create(messages=[{"role": "user", "content": [part]}], **GREEDY)
        bait.setblocking(False)
        with pytest.raises(BlockingIOError):
            bait.accept()


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_refuses_until_its_clients_hang_up(server, stream):
    connection = send(server, COMPLETE, {"prompt": "5", "n": 64, "max_tokens": 4000, "stream": stream})
    wait_for(server, requests=64)
    with pytest.raises(openai.RateLimitError):
        server.client.completions.create(prompt="5", **GREEDY)
    connection.close()
    wait_for(server, requests=0, cache_used=0)


def test_256_clients_at_once(server, twin):
    prompts = [prompt(3 + 5 * seed, seed=seed)[0].tolist() for seed in range(8)]
    expected = [" " + words(greedy(twin, ids, 16)) for ids in prompts]

    small = [row for row in BAD if len(str(row[1])) < 50_000]

    def visit(number):
        if number % 8 == 0:
            route, body, status, _ = small[number // 8 % len(small)]
            assert ask(server, route, body)[0] in (status, 429)
            return "bad"
        if number % 8 == 1:
            connection = send(server, COMPLETE, {"prompt": "5", "max_tokens": 4000, "stream": True})
            if number % 16 == 1:
                connection.getresponse().readline()
            return connection.close()
        status, found = ask(server, COMPLETE, GREEDY | {"prompt": prompts[number // 32], "max_tokens": 16})
        assert status == 429 or found["choices"][0]["text"] == expected[number // 32]
        return status

    sizes = []
    for _ in range(4):
        with ThreadPoolExecutor(256) as pool:
            assert list(pool.map(visit, range(256))).count(200) >= 32
        wait_for(server, requests=0, cache_used=0)
        sizes.append(server.family[0].memory_info().rss)
    assert sizes[-1] - sizes[0] < 16 << 20


def test_long_prompts_are_tokenised_in_one_thread(monkeypatch):
    def encode(*args, **kwargs):
        threads.add(threading.get_ident())
        return original(*args, **kwargs)

    def read(token):
        together.wait()
        return prompts.encode(f"{token} " * 20_000, False, 30_000)

    prompts = PromptEncoder(tokenizer := number_tokenizer())
    threads, original, together = set(), tokenizer.encode, threading.Barrier(8)
    monkeypatch.setattr(tokenizer, "encode", encode)
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(read, range(8))) == [[token] * 20_000 for token in range(8)]
    assert len(threads) == 1


def test_200_clients_on_a_small_cache_get_their_solo_answers_by_the_model_s_config(folder, twin, tmp_path):
    def complete(ids):
        return server.client.completions.create(prompt=ids, **GREEDY | {"max_tokens": 40}).choices[0].text.strip()

    config = GenerationConfig(suppress_tokens=list(range(3, 120)), bad_words_ids=[[200]], pad_token_id=0)
    config.save_pretrained(shutil.copytree(folder, tmp_path / "model"))
    prompts = [prompt(3 + seed % 30, seed=seed)[0].tolist() for seed in range(200)]
    options = ("--max-batch", 16, "--cache-tokens", 256)  # 16 answers need four times as much
    with serving(tmp_path / "model", *options) as server, ThreadPoolExecutor(200) as pool:
        answers = list(pool.map(complete, prompts))
        assert ask(server, "/health")[1]["preemptions"] > 10
        assert answers == list(map(complete, prompts))
    config.max_new_tokens = 40
    for ids, answer in zip(prompts[:5], answers, strict=False):
        assert answer == words(twin.generate(torch.tensor([ids]), config)[0, len(ids) :].tolist())


def test_bench_serve(server, tmp_path, capsys):
    turns = [{"from": "system", "value": "1"}, {"from": "Human", "value": "5 6"}, {"from": "gpt", "value": "7 " * 12}]
    (tmp_path / "chats.json").write_text(json.dumps([{"conversations": turns}, {"conversations": []}]))
    common = ("bench-serve", server.url, "--api-key", KEY, "--concurrency", "1,4")
    assert run_command(*common, "--dataset", tmp_path / "chats.json", "--json") == 0
    rows = json.loads(capsys.readouterr().out)["rows"]
    assert [(row["requests"], row["errors"]) for row in rows] == [(4, {}), (16, {})]
    assert rows[1]["tokens_per_s"] == pytest.approx(6 * rows[1]["requests_per_s"])
    assert rows[1]["first_token_ms"]["mean"] < rows[1]["latency_ms"]["mean"] <= rows[1]["latency_ms"]["p99"]
    assert run_command(*common, "--decode", 3) == 0
    assert "TPOT P99" in capsys.readouterr().out
    assert [(row["tokens"], row["tokens_asked"]) for row in rows] == [(24, 24), (96, 96)]
    assert "status 401" in run_command("bench-serve", server.url)
    assert "maximum context length" in run_command(*common, "--decode", 5000)
    for content in (b"[5]", b"[" + b"0," * 9999 + b"\xe9"):
        (tmp_path / "chats.json").write_bytes(content)
        message = run_command(*common, "--dataset", tmp_path / "chats.json")
        assert ("not in ShareGPT's format" in message, len(message) < 500) == (True, True)


def test_mistakes_at_the_start(server, folder):
    assert "Choose another --host or --port" in run_command("serve", folder, "--port", server.address[1])
    assert "key is empty" in run_command("serve", folder, "--api-key", "")
    assert "Ask for fewer tokens" in run_command("serve", folder, "--port", 0, "--cache-tokens", 10**12)
    for message, *options in (
        ("model's context is 4096", "--max-model-len", 5000),
        ("cache holds 32 tokens", "--max-model-len", 64, "--cache-tokens", 32),
        ("Give NAME=PATH", "--lora", folder),
        ("is taken", "--lora", "a=b", "--lora", "a=c"),
        ("does not load as an adapter", "--lora", f"a={folder}"),
        ("Give origins such as", "--allowed-origins", '["*"]'),
        ("Give names such as", "--allowed-hosts", "http://a.test"),
        ("does not read as a chat template", "--chat-template", folder / "missing"),
        ("only the Jinja text", "--chat-template", folder / "config.json"),
    ):
        assert message in run_command("serve", folder, "--port", 0, "--mode", "eager", *options)
    assert "torchrun" in run_command("serve", folder, "--port", 0, "--tensor-parallel")


def test_sigterm_finishes_what_is_running(folder):
    with serving(folder, "--max-batch", 1) as own:
        chunks = own.client.completions.create(model="tiny", prompt="5", max_tokens=2000, stream=True)
        next(chunks)
        own.process.send_signal(signal.SIGTERM)
        assert len(list(chunks)) == 1999
        assert own.process.wait(60) == 0
