"""The host's part in a token, on a CPU that imitates an asynchronous device with graphs."""

import gc
import random
from collections import Counter
from dataclasses import replace
from unittest import mock

import pytest
import torch

from accelerate_awq import accelerate_awq, quantize
from accelerate_awq.custom_ops.device_registry import RowCost
from accelerate_awq.engine import Bias, Request, SamplingParams, Sequence, StopRules
from accelerate_awq.engine.execution.sampling_metadata import SamplingMetadata
from accelerate_awq.serving.commands import Commands
from accelerate_awq.serving.processing.request_processor import EngineRequest
from accelerate_awq.serving.worker import Worker
from support.graphs import simulated_graphs
from support.models import Tokens, engine_of, last_request, open_engine, prompt, sequence, stop_tokenizer, tiny, twin_of

QWEN = {"do_sample": True, "temperature": 0.7, "top_k": 20, "top_p": 0.8, "repetition_penalty": 1.1}
TOKEN = {"replays": 1, "ops": 3}  # pin the inputs, send them, fetch the tokens


@pytest.fixture(scope="module")
def shared():
    with simulated_graphs() as graphs:
        yield quantize(tiny("qwen2", num_hidden_layers=1), method="rtn"), graphs


@pytest.fixture
def graphs(shared):
    return shared[1]


@pytest.fixture
def model(shared):
    return accelerate_awq(shared[0], speculate=False)


def per_token(graphs, call):
    """What 16 more tokens add to a call, for each of them."""
    for _ in range(3):
        call(24)
    with graphs.counting() as short:
        call(8)
    with graphs.counting() as long:
        call(24)
    return {name: count / 16 for name, count in (long - short).items()}


def varied(rows, new_tokens, **more):
    def sampling(row):
        penalties = {"repetition_penalty": 1 + row / 200, "presence_penalty": row / 100, "biases": (Bias(row, -1.0),)}
        return SamplingParams(row / 40, row % 7 * 5, 1 - row / 200, row % 3 / 20, **penalties, **more)

    texts = (prompt(3 + row % 5, seed=row)[0].tolist() for row in range(rows))
    return [sequence(text, new_tokens, sampling(row), row) for row, text in enumerate(texts)]


def complete(model, seqs):
    with open_engine(model, max_batch=64, max_prefill_tokens=1024) as engine:
        engine.add(seqs)
        engine.complete(seqs)
    return [seq.output_ids for seq in seqs]


@pytest.mark.parametrize("options", [{}, QWEN, {"suppress_tokens": [0], "eos_token_id": 0}], ids=str)
def test_a_token_is_one_replay_three_ops_and_no_blocking_read(model, graphs, options):
    assert per_token(graphs, lambda count: model.generate(prompt(5), max_new_tokens=count, **options)) == TOKEN


def test_so_is_a_step_without_a_draft_when_speculation_is_on(model, graphs):
    options = {"do_sample": True, "temperature": 9.0, "top_k": 0, "repetition_penalty": 1.1}

    def call(count):
        torch.manual_seed(0)
        accelerate_awq(model).generate(prompt(5), max_new_tokens=count, **options)

    assert per_token(graphs, call) == TOKEN


def test_so_is_a_step_of_64_rows_with_64_settings(model, graphs):
    assert per_token(graphs, lambda count: complete(model, varied(64, count))) == TOKEN


def test_log_probabilities_add_no_blocking_read(model, graphs):
    counts = per_token(graphs, lambda count: complete(model, varied(8, count, top_logprobs=20)))
    assert (counts["replays"], counts.get("blocking reads")) == (1, None)


def test_the_count_notices_a_wait_and_a_sampler_outside_the_graph(model, graphs):
    def call(count, **options):
        model.generate(prompt(5), max_new_tokens=count, **options)

    custom = [lambda input_ids, scores: torch.zeros(1, dtype=torch.bool)]
    assert per_token(graphs, lambda count: call(count, stopping_criteria=custom))["blocking reads"] >= 1
    with mock.patch.object(SamplingMetadata, "is_capturable", False):
        assert per_token(graphs, call)["ops"] > TOKEN["ops"]


@pytest.mark.parametrize("speculate", [False, True])
@pytest.mark.parametrize("stop", ["eos_token_id", "stop_strings", "max_new_tokens"])
@pytest.mark.parametrize("rows", [1, 3])
def test_tokens_streams_and_caches_are_those_of_a_host_that_waits(model, stop, rows, speculate):
    ids = prompt(13, rows)
    token = int(twin_of(model).generate(ids, max_new_tokens=9, repetition_penalty=1.2)[0, -1])
    options = {"max_new_tokens": 20, "repetition_penalty": 1.2, "tokenizer": stop_tokenizer()}
    options[stop] = {"eos_token_id": token, "stop_strings": str(token), "max_new_tokens": 9}[stop]

    def run(model):
        output = model.generate(ids, streamer=(streamer := Tokens()), return_dict_in_generate=rows == 1, **options)
        keys = output.past_key_values.layers[0].keys if rows == 1 else torch.zeros(0)
        return (output.sequences if rows == 1 else output).tolist(), streamer.chunks, keys

    *expected, expected_keys = run(twin_of(model))
    for _ in range(3):
        *actual, keys = run(accelerate_awq(model, speculate=speculate))
        assert actual == expected
        torch.testing.assert_close(keys, expected_keys, atol=1e-4, rtol=0)
    assert last_request(model).on_engine
    assert engine_of(model).overlaps


def test_drafts_are_replayed(model, graphs, monkeypatch):
    ids = twin_of(model).generate(prompt(4), max_new_tokens=120)
    model.generate(ids, max_new_tokens=2)  # which builds the engine
    monkeypatch.setattr(engine_of(model)._speculator, "_row_cost", RowCost(0.05, 0.05))  # on any CPU
    for _ in range(3):
        accelerate_awq(model).generate(ids, max_new_tokens=60)
    recorded, replayed = graphs.recorded, graphs.replayed
    assert torch.equal(model.generate(ids, max_new_tokens=60), twin_of(model).generate(ids, max_new_tokens=60))
    assert last_request(model).accepted > 0
    assert (graphs.recorded, graphs.replayed - replayed) == (recorded, 1 + last_request(model).compiled)


def test_a_server_that_pre_empts_and_loses_clients_gives_the_solo_answers(model):
    def requests():
        seqs = varied(24, 40)
        for seq in seqs:
            seq.request = replace(seq.request, stop=StopRules(40, frozenset(range(0, 256, 50))))
        return seqs

    solo, seqs = [complete(model, [seq])[0] for seq in requests()], requests()
    with open_engine(accelerate_awq(model), cache_tokens=12 * 16) as engine:
        worker, streamed = Worker(engine, None, {"": None}), {seq: [] for seq in seqs}
        arrivals, steps = [EngineRequest("", [seq], {}) for seq in seqs], 0
        while arrivals or not all(seq.finish_reason for seq in seqs):
            steps += 1
            pauses = [([seq.id], steps % 7 > 4) for seq in seqs[1::3]]  # as for clients that read slowly
            leaving = [seq.id for seq in seqs[::5] if len(streamed[seq]) >= 3]
            for seq, token, _ in worker.step(Commands([arrivals.pop()] if arrivals else [], leaving, pauses)):
                streamed[seq].append(token.id)
        assert engine.stats().num_preemptions > 0
        assert (engine.stats().cache_tokens, engine.stats().held_tokens) == (12 * 16, 0)
    for index, seq in enumerate(seqs):
        assert streamed[seq] == (solo[index] if index % 5 else solo[index][: len(streamed[seq])])


def test_an_interrupt_between_two_launches_spoils_no_other_sequence(model, graphs):
    expected, seqs, fetch, waits = complete(model, varied(3, 20)), varied(3, 20), graphs.fetch, Counter()

    def interrupted(tensors):
        wait = fetch(tensors)

        def sometimes():
            waits["all"] += 1
            if waits["all"] % 4 == 0:
                raise KeyboardInterrupt
            return wait()

        return sometimes

    with open_engine(model) as engine, mock.patch.object(graphs, "fetch", interrupted):
        engine.add(seqs)
        while engine.has_work:
            try:
                engine.step()
            except KeyboardInterrupt:
                waits["interrupts"] += 1
    assert waits["interrupts"] >= 5
    assert [seq.output_ids for seq in seqs] == expected


def test_a_sequence_that_ends_while_it_is_withdrawn_stays_ended(model):
    with open_engine(model) as engine:
        engine.add([seq := sequence([5, 6], 1)])
        engine.step()
        engine.withdraw([seq])
        engine.step()
        engine.add([seq])
        assert (seq.finish_reason, engine.has_work) == ("length", False)


def test_a_sequence_that_is_extended_and_forked_takes_nothing_from_its_pending_step(model):
    twin, text = twin_of(model), prompt(13)[0].tolist()
    first = int(twin.generate(torch.tensor([text]), max_new_tokens=1)[0, -1])
    with open_engine(model) as engine:
        seq = Sequence(text, Request(stop=StopRules(9, frozenset([first])), keeps_blocks=True))
        engine.add([seq])
        engine.complete([seq])
        assert engine._pending is not None
        seqs = [seq, *engine.dynamic_caches.fork([seq])]
        for index, each in enumerate(seqs):
            each.extend([7 + index] * 5, Request(stop=StopRules(6), keeps_blocks=True))
        engine.add(seqs)
        engine.complete(seqs)
    for each in seqs:
        assert each.as_tensor().tolist() == twin.generate(each.as_tensor()[:, :19], max_new_tokens=6).tolist()


def test_after_2000_requests_every_step_is_a_replay_and_nothing_has_grown(model, graphs):
    choices, engine_steps = random.Random(0), Counter()

    def serve(requests):
        while requests > 0:
            rows = choices.randint(1, 12)
            texts = [choices.choices(range(256), k=choices.randint(1, 40)) for _ in range(rows)]
            model.generate_batch(texts, max_new_tokens=choices.randint(1, 4))
            requests -= rows
        gc.collect()
        tensors = (x.untyped_storage() for x in gc.get_objects() if type(x) is torch.Tensor)
        return graphs.recorded, sum({x.data_ptr(): x.nbytes() for x in tensors}.values())

    serve(1400)
    choices.seed(0)
    before = serve(300)
    runner = engine_of(model)._runner
    step = runner.sample
    with mock.patch.object(runner, "sample", lambda *args: engine_steps.update("n") or step(*args)):
        replayed = graphs.replayed
        assert serve(300) == before
    assert graphs.replayed - replayed == engine_steps["n"] > 0
