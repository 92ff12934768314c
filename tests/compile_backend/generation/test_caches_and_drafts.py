"""Requests that continue a caller's cache, and requests that check drafted tokens."""

import copy

import pytest
import torch
from transformers import DynamicCache, StaticCache

from accelerate_awq import accelerate_awq
from accelerate_awq.model_patches.hf_compat import CACHE_ARGUMENT
from support.graphs import simulated_graphs
from support.models import (
    GREEDY,
    Sample,
    assert_same_generation,
    last_request,
    prompt,
    tally,
    tiny,
    twin_of,
    warns_once,
)


@pytest.fixture(scope="module")
def windowed():
    return Sample("mistral-gemm")


def contents(cache):
    return [(layer.get_seq_length(), layer.keys, layer.values) for layer in cache.layers]


def drafts(model):
    return last_request(model).drafts


@pytest.mark.parametrize("name", ["qwen", "windowed"])
@pytest.mark.parametrize("has_config", [True, False])
def test_a_caller_s_cache_is_continued_on_the_graph_and_ends_as_the_twin_s(request, name, has_config):
    sample = request.getfixturevalue(name)
    caches = [DynamicCache(config=sample.model.config if has_config else None) for _ in range(2)]
    ids = prompt(9)
    for added, compiled in ((prompt(0), 15), (prompt(5, seed=1), 15), (prompt(0), 15)):
        ids, expected = (
            model.generate(torch.cat((ids, added), 1), **GREEDY, eos_token_id=None, **{CACHE_ARGUMENT: cache})
            for model, cache, ids in zip((sample.model, sample.twin), caches, [ids, ids], strict=True)
        )
        assert torch.equal(ids, expected)
        assert tally(sample.model) == (compiled, {})
        torch.testing.assert_close(*map(contents, caches), atol=1e-3, rtol=0)


def test_a_returned_cache_survives_later_requests_and_can_be_continued(qwen):
    first = qwen.model.generate(prompt(9), return_dict_in_generate=True, **GREEDY)
    cache = first[CACHE_ARGUMENT]
    assert type(cache) is DynamicCache
    qwen.model.generate(prompt(30, seed=1), **GREEDY)
    second = qwen.model.generate(first.sequences, return_dict_in_generate=True, **GREEDY, **{CACHE_ARGUMENT: cache})
    assert torch.equal(second.sequences, qwen.twin.generate(prompt(9), do_sample=False, max_new_tokens=32))
    assert second[CACHE_ARGUMENT] is cache


def test_a_cache_that_we_cannot_continue_is_used_as_it_is(qwen):
    cache = StaticCache(config=qwen.model.config, max_cache_len=64)
    with warns_once(qwen.model, "not a DynamicCache"):
        output = qwen.model.generate(prompt(9), **GREEDY, **{CACHE_ARGUMENT: cache})
    assert torch.equal(output, qwen.twin.generate(prompt(9), **GREEDY))
    assert tally(qwen.model) == (0, {"the caller's cache is not a DynamicCache like the model's own": 15})


def test_a_cache_of_another_batch_is_refused_and_left_as_it_was(qwen):
    cache = qwen.twin(prompt(4, 2), use_cache=True)[CACHE_ARGUMENT]
    for length in (5, 9):
        with pytest.raises(RuntimeError, match="holds 2 rows and the input 1"):
            qwen.model.generate(prompt(length), **GREEDY, **{CACHE_ARGUMENT: cache})
    assert cache.get_seq_length() == 4


@pytest.mark.parametrize("name", ["qwen", "windowed"])
def test_prompt_lookup_checks_its_drafts_on_the_graph(request, name):
    sample = request.getfixturevalue(name)
    every_token = (
        torch.randperm(250, generator=torch.Generator().manual_seed(0))[None] + 3
    )  # so there is always a match
    for count in (3, 7):
        options = {"prompt_lookup_num_tokens": count, "eos_token_id": None}
        assert_same_generation(sample.model, sample.twin, every_token, **options)
        assert tally(sample.model)[1] == {}
        assert drafts(sample.model) > 5


def test_in_transformers_loop_an_assistant_drafts_on_its_own_graph(windowed):
    assistant = copy.deepcopy(windowed.model)
    assistant.model.norm.weight.data[:40] = 0  # so that some drafts are wrong
    assistant.generation_config.update(num_assistant_tokens=4, assistant_confidence_threshold=0)
    output = windowed.model.generate(prompt(9), assistant_model=assistant, logits_processor=[lambda _, x: x], **GREEDY)
    assert torch.equal(output, windowed.twin.generate(prompt(9), **GREEDY))
    assert 2 < drafts(windowed.model) < 15
    assert tally(windowed.model)[1] == tally(assistant)[1] == {}
    assert tally(assistant)[0] > 0


def test_drafts_and_a_moving_rotary_are_replayed_rightly():
    rope = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}
    model = tiny("llama", rope_parameters=rope, max_position_embeddings=255)
    twin = twin_of(model)
    with simulated_graphs() as graphs:
        assert_same_generation(accelerate_awq(model), twin, torch.arange(3, 256)[None], prompt_lookup_num_tokens=2)
        assert tally(model)[1] == {}
        assert drafts(model) > 8
        assert graphs.replayed > 8
