"""A trained drafter on a CPU that imitates an asynchronous device with graphs."""

from unittest import mock

import pytest
import torch

from accelerate_awq import accelerate_awq, quantize
from accelerate_awq.engine import SamplingParams
from accelerate_awq.engine.kv_cache import sizing
from accelerate_awq.engine.spec_decode.trained import TrainedProposer
from support.architectures import tiny_architecture
from support.drafters import always_drafting, answers, assistant_for, cheap_rows, stock, write_counter
from support.graphs import simulated_graphs
from support.models import engine_of, last_request, open_engine, prompt, sequence, tiny

WINDOW_AND_FULL = {
    "num_hidden_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"],
    "num_kv_shared_layers": 0,
}


@pytest.fixture(scope="module")
def graphs():
    with simulated_graphs() as graphs:
        yield graphs


@pytest.fixture(scope="module")
def counter(graphs, tmp_path_factory):
    write_counter(folder := tmp_path_factory.mktemp("counter"))
    return accelerate_awq(quantize(stock(folder), method="rtn"))


def counts_of_64_more_tokens(graphs, model, **options):
    def call(count):
        torch.manual_seed(0)
        model.generate(torch.tensor([[3, 4, 5]]), max_new_tokens=count, **options)

    for _ in range(2):
        call(32)
        call(96)
    with graphs.counting() as short:
        call(32)
    with graphs.counting() as long:
        call(96)
    return long - short


@pytest.mark.parametrize("options", [{}, {"do_sample": True, "temperature": 0.3, "repetition_penalty": 1.1}], ids=str)
def test_a_step_with_drafts_makes_no_blocking_read_and_launches_only_replays_and_copies(graphs, counter, options):
    with always_drafting(3):
        counts = counts_of_64_more_tokens(graphs, counter, **options)
    assert last_request(counter).tokens_per_step > 3.5
    assert counts["blocking reads"] == 0
    assert counts["replays"] == 16 * (1 + 1 + 3)  # the step, the acceptance and the passes
    assert counts["ops"] <= 16 * 36  # two for each copy to the device


def test_so_it_is_with_the_policy_s_own_depths_and_the_count_notices_a_host_that_waits(graphs, counter):
    with cheap_rows():
        assert counts_of_64_more_tokens(graphs, counter)["blocking reads"] == 0
        assert last_request(counter).tokens_per_step > 1.8
        with mock.patch.object(TrainedProposer, "drafts_ahead", False):
            assert counts_of_64_more_tokens(graphs, counter)["blocking reads"] > 0


def test_a_server_s_two_caches_share_its_budget_and_the_drafter_s_graphs_outlast_a_long_text(graphs, monkeypatch):
    monkeypatch.setattr(sizing.MemoryLimit, "available_bytes", lambda self: 8 << 20)
    model, small = with_draft_model(None)
    with always_drafting(3), open_engine(accelerate_awq(model, draft=small), max_batch=2) as engine:
        drafter = engine._speculator._in_use
        own = drafter.cache.coordinator
        held = own.cache.nbytes  # and so not among the available bytes
        engine.warm_up_for_serving(None)
        assert own.text_pool.num_blocks * 16 == engine.stats().cache_tokens
        assert 0.95 < (own.cache.nbytes + engine._model.cache.nbytes - held) / (2 << 20) < 1.01  # with the null blocks
        recorded = dict(drafter._runner.cuda_graphs._graphs)
        engine.add(seqs := [sequence(prompt(1300, seed=seed)[0].tolist(), 16) for seed in range(2)])
        engine.complete(seqs)
        assert all(seq.stats.num_steps < 16 for seq in seqs)
        assert recorded
        assert all(drafter._runner.cuda_graphs._graphs[key] is graph for key, graph in recorded.items())


def test_a_drafter_s_fixed_cache_counts_once_and_is_released_with_the_model_s(graphs, monkeypatch):
    model, small = with_draft_model(None)
    with open_engine(accelerate_awq(model, draft=small), max_batch=1, cache_tokens=8192) as engine:
        own = engine._speculator._in_use.cache.coordinator.cache
        taken = own.nbytes
        monkeypatch.setattr(sizing, "free_bytes", lambda _: taken // 4)
        engine.warm_up_for_serving(32)
        assert (engine.stats().cache_tokens, own.nbytes) == (8192, taken)
    engine.release_memory()
    assert own.nbytes < taken / 100


def drafts_of(model, sampling):
    """For each text that got a draft in a batch, the draft's tokens."""
    found = {}
    with open_engine(model) as engine:
        token_ids = engine._speculator.token_ids

        def noting(item):
            found[tuple(item.seq.token_ids)] = token_ids(item)
            return token_ids(item)

        with mock.patch.object(engine._speculator, "token_ids", noting):
            return answers(model, 3, sampling, 30)[0], found


def with_draft_model(_):
    small = tiny("llama", num_hidden_layers=1)
    return quantize(tiny("llama", num_hidden_layers=1), method="rtn"), small


def with_assistant(_):
    model = quantize(tiny_architecture("gemma4_text", **WINDOW_AND_FULL), method="rtn")
    return model, assistant_for(model)


@pytest.mark.parametrize("make", [with_draft_model, lambda counter: (counter, None), with_assistant])
def test_the_device_takes_back_rejected_tokens_as_the_host_would(graphs, counter, make):
    """Both draft the same tokens after the same text. The temperature makes some drafts fail half-way."""
    model, draft = make(counter)
    sampling = SamplingParams(1.5)
    expected, _ = answers(accelerate_awq(model, draft=draft), 3, sampling, 30, drafts=False)
    with always_drafting(3), mock.patch("accelerate_awq.engine.spec_decode.confidence._OVERALL_PRIOR", 5):
        with mock.patch.object(TrainedProposer, "drafts_ahead", False):
            _, of_host = drafts_of(model, sampling)
        actual, of_device = drafts_of(model, sampling)
    assert actual == expected
    common = of_host.keys() & of_device.keys()
    assert len(common) > 15
    assert all(a == b for text in common for a, b in zip(of_host[text], of_device[text], strict=False))
    counts = next(x for name, x in engine_of(model).stats().acceptance.items() if "own text" not in name)
    assert 0 < counts.num_accepted < counts.num_drafted


def test_penalties_and_pre_emption_change_no_token(graphs, counter):
    expected, _ = answers(accelerate_awq(counter), 4, SamplingParams(1.0, presence_penalty=9.0), 40, drafts=False)
    with always_drafting(3):
        actual, stats = answers(
            accelerate_awq(counter), 4, SamplingParams(1.0, presence_penalty=9.0), 40, cache_tokens=160
        )
    assert (actual, stats.num_preemptions > 0) == (expected, True)
