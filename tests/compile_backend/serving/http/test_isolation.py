"""No client learns what another has sent, and none can take the server from the others."""

import json
import socket
from contextlib import ExitStack
from dataclasses import replace

import pytest
from starlette.datastructures import Headers

from accelerate_awq import accelerate_awq, quantize
from accelerate_awq.generation.config import ConfigReader
from accelerate_awq.serving.commands import Commands
from accelerate_awq.serving.errors import APIError
from accelerate_awq.serving.http.access import Access, parse_hosts
from accelerate_awq.serving.processing.request_processor import EngineRequest, RequestProcessor
from accelerate_awq.serving.request import ChatRequest
from accelerate_awq.serving.worker import Worker
from support.models import number_tokenizer, open_engine, prompt, sequence, tiny
from support.servers import CHAT, COMPLETE, ask, send, serving, wait_for

HELLO = [{"role": "user", "content": "5 6 7"}]
STRICT = """if True:
    import socket
    from accelerate_awq import cli
    from accelerate_awq.serving import output_queue
    from accelerate_awq.serving.http import bodies, connections, server
    bodies.MAX_HELD_BYTES, output_queue.MAX_UNSENT = 1 << 20, 2100
    connections.HEADER_SECONDS, connections.SPARE_CONNECTIONS = 3, 20
    def bind(*address, bind=server.bind):
        listener = bind(*address)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
        return listener
    server.bind = bind
    cli.main()
"""


@pytest.fixture(scope="module")
def model():
    return accelerate_awq(quantize(tiny("llama", max_position_embeddings=4096), method="rtn"))


@pytest.fixture(scope="module")
def server(model, tmp_path_factory):
    """It has no key, small limits, and room for 32 connections."""
    model.save_pretrained(folder := tmp_path_factory.mktemp("served"))
    number_tokenizer().save_pretrained(folder)
    options = ("--max-batch", 8, "--max-queue", 4, "--cache-tokens", 16384, "--allowed-hosts", "llm.test")
    with serving(folder, *options, program=("-c", STRICT), keys=()) as found:
        yield found
        assert "Traceback" not in found.log()


def connect(server):
    return socket.create_connection(server.address, timeout=25)


def is_closed(client):
    try:
        while client.recv(1 << 16):
            pass
    except ConnectionError:
        pass
    except TimeoutError:
        return False
    return True


@pytest.mark.parametrize("route", [CHAT, COMPLETE, "/v1/responses"])
def test_prefixes_are_shared_only_with_the_same_key_user_identifier_and_salt(server, route):
    def cached(key="a", **fields):
        usage = ask(server, route, body | own | fields, Authorization=f"Bearer {key}")[1]["usage"]
        return (usage.get("prompt_tokens_details") or usage["input_tokens_details"])["cached_tokens"]

    text = " ".join(map(str, prompt(40, seed=len(route))[0].tolist()))
    bodies = {CHAT: {"messages": [{"role": "user", "content": text}], "max_tokens": 1}}
    bodies[COMPLETE] = {"prompt": text, "max_tokens": 1}
    body = bodies.get(route, {"input": text, "max_output_tokens": 1})
    own = dict.fromkeys(("user", "safety_identifier", "cache_salt"), "a")
    assert [cached(), cached(key="b"), *(cached(**{name: "b"}) for name in own), cached(user=None)] == [0] * 6
    assert cached() == 32


def test_an_operator_may_share_prefixes_and_give_several_keys():
    access, chat = Access("localhost", api_keys=("a", "b")), ChatRequest(messages=HELLO)
    first, second, wrong = (Headers({"authorization": f"Bearer {key}"}) for key in "abc")
    access.check_key(first)
    access.check_key(second)
    with pytest.raises(APIError, match="API key"):
        access.check_key(wrong)
    assert access.cache_scope(first, chat) != access.cache_scope(second, chat)
    shared = replace(access, shares_prefixes=True)
    assert shared.cache_scope(first, chat) == shared.cache_scope(second, chat)


def test_a_server_without_a_key_answers_only_to_its_own_names(server):
    names = ("localhost:1", "127.0.0.1", "LLM.test.:80", "other.test", "localhost.other.test")
    for route in ("/v1/models", "/health"):
        assert [ask(server, route, Host=name)[0] for name in names] == [200, 200, 200, 421, 421]


@pytest.mark.parametrize(
    ("address", "header", "settings", "answers"),
    [
        ("127.0.0.1", "[::1]:8000", {}, True),
        ("127.0.0.1", "192.0.2.1", {}, False),
        ("127.0.0.1", "", {}, False),
        ("127.0.0.1", "other.test", {"api_keys": ("a",)}, True),
        ("127.0.0.1", "other.test", {"allowed_hosts": parse_hosts(["a.test,*"])}, True),
        ("0.0.0.0", "192.0.2.1:8000", {}, True),
        ("0.0.0.0", socket.gethostname(), {}, True),
        ("0.0.0.0", "other.test", {}, False),
        ("192.0.2.1", "192.0.2.1", {}, True),
        ("192.0.2.1", "localhost", {}, False),
    ],
)
def test_the_names_of_an_address(address, header, settings, answers):
    assert Access(address, **settings).answers_to(header, address) == answers


def test_connections_without_whole_headers_are_closed(server):
    whole = b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"
    with connect(server) as silent, connect(server) as halting, connect(server) as second_request:
        halting.sendall(whole[:20])
        second_request.sendall(whole)
        assert second_request.recv(1 << 16).startswith(b"HTTP/1.1 200")
        second_request.sendall(whole[:20])
        assert all(map(is_closed, (silent, halting, second_request)))


def test_too_many_connections_displace_the_longest_silent_and_no_answer(server):
    head = f"POST {COMPLETE} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\nContent-Length: 9\r\n\r\n"
    answering = send(server, COMPLETE, {"prompt": "5", "max_tokens": 500})
    wait_for(server, requests=1)
    with ExitStack() as stack:
        clients = []
        for _ in range(60):
            clients.append(stack.enter_context(connect(server)))
            clients[-1].sendall(head.encode())  # their bodies are given 30 seconds
        assert ask(server, "/health")[0] == 200
        assert sum(x.status == "ESTABLISHED" for x in server.family[0].net_connections()) <= 32
        assert is_closed(clients[0])
    assert json.load(answering.getresponse())["usage"]["completion_tokens"] == 500
    answering.close()


def test_large_bodies_share_a_budget_that_small_ones_do_not_need(server):
    large = {"prompt": "5", "max_tokens": 1, "metadata": {"note": "x" * 700_000}}
    holding = send(server, COMPLETE, large | {"max_tokens": 4000, "n": 8})
    wait_for(server, requests=8)
    assert ask(server, COMPLETE, large)[0] == 429
    assert ask(server, COMPLETE, {"prompt": "5", "max_tokens": 1})[0] == 200
    holding.close()
    wait_for(server, requests=0)
    assert [ask(server, COMPLETE, large)[0] for _ in range(3)] == [200] * 3


def test_a_stream_that_is_not_read_waits_without_its_blocks_and_then_goes_on(server):
    body = {"prompt": "5", "n": 6, "max_tokens": 400, "logprobs": 20, "stream": True, "temperature": 0}
    connection = send(server, COMPLETE, body)
    response = connection.getresponse()
    first = response.readline()
    wait_for(server, requests=6, cache_used=0)
    counts = [0] * 6
    for line in (first, *response):
        if line.startswith(b"data: {"):
            [choice] = json.loads(line[6:])["choices"]
            counts[choice["index"]] += len(choice["logprobs"]["tokens"])
    connection.close()
    assert counts == [400] * 6


def test_further_choices_give_up_their_blocks_to_another_request(model):
    choices = [sequence([5 + index], 250) for index in range(6)]
    other = sequence(prompt(400)[0].tolist(), 1)
    with open_engine(model, cache_tokens=1024) as engine:
        worker = Worker(engine, None, {"": None})
        worker.step(Commands([EngineRequest("", choices, {})]))
        while engine.stats().held_tokens < 0.9 * 1024:
            worker.step(Commands())
        worker.step(Commands([EngineRequest("", [other], {})]))
        worker.step(Commands())  # two steps are what it needs alone
        assert other.finish_reason == "length"
        while engine.has_work:
            worker.step(Commands())
    for seq in choices[::5]:
        ids = seq.as_tensor()
        assert model.generate(ids[:, :1], do_sample=False, max_new_tokens=250).tolist() == ids.tolist()


@pytest.fixture(scope="module")
def served(model):
    reader = ConfigReader(model, no_repeat_ngram_size=3, suppress_tokens=[9])
    return RequestProcessor(["tiny"], number_tokenizer(), reader, 256, 4096)


def test_a_prediction_is_indexed_once_however_many_choices_there_are(served):
    chat = ChatRequest(messages=HELLO, n=128, prediction={"type": "content", "content": "8 9"})
    assert [seq.request.prediction for seq in served.process_chat(chat).seqs if seq.request.prediction] == [(8, 9)]


def test_another_rank_makes_the_same_sequences_from_plain_data(served):
    def described(seq):
        kinds = tuple(map(type, seq.request.sampling.processors))
        request = vars(seq.request) | {"sampling": replace(seq.request.sampling, processors=kinds)}
        return vars(seq) | {"request": request}

    chat = ChatRequest(
        messages=HELLO, n=2, top_p=0.5, logit_bias={7: 2}, presence_penalty=1, logprobs=True, max_tokens=9
    )
    sent = Commands([served.process_chat(chat)], [3], [([4], True)])
    first = sent.additions[0].seqs[0]
    first.request = replace(first.request, cache_scope="a")
    got = Commands.of(json.loads(json.dumps(sent.as_data())), served)
    assert list(map(described, got.additions[0].seqs)) == list(map(described, sent.additions[0].seqs))
    assert got.additions[0].seqs[0].request.sampling.processors
    assert (got.aborts, got.pauses) == ([3], [[[4], True]])
