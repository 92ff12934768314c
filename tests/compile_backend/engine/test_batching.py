"""`generate_batch`, and the scheduler under it."""

import copy
import random
from collections import Counter
from contextlib import contextmanager

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import GenerationConfig

from accelerate_awq import accelerate_awq, explain, quantize
from accelerate_awq.engine import SamplingParams, screening
from accelerate_awq.engine.execution import lm_head
from support.families import FAMILIES, tiny_of
from support.graphs import simulated_graphs
from support.models import (
    batch_fallback,
    compilations,
    engine_of,
    number_tokenizer,
    open_engine,
    prompt,
    sequence,
    summary,
    tiny,
    twin_of,
    warns_once,
)


def ids(length, seed=0):
    return prompt(length, seed=seed)[0].tolist()


def alone(twin, tokens, count, **options):
    options = {"do_sample": False, "eos_token_id": None, "attention_mask": torch.ones(1, len(tokens))} | options
    return twin.generate(torch.tensor([tokens]), max_new_tokens=count, **options)[0, len(tokens) :].tolist()


def batched(model, prompts, **options):
    results = model.generate_batch(prompts, **{"do_sample": False, "eos_token_id": None} | options)
    return [result.generated_tokens for result in results.values()]


@pytest.fixture(scope="module")
def small(qwen):
    """For tests that fix the sizes of its cache and its batch."""
    return qwen.load()


@contextmanager
def sized_engine(model, tokens=1024, rows=8):
    with open_engine(model, cache_tokens=tokens, max_batch=rows) as engine:
        yield engine
        assert (engine.stats().cache_tokens, engine.stats().held_tokens) == (tokens, 0)


def test_generate_batch_equals_each_prompt_alone(qwen):
    prompts = [ids(length, length) for length in (1, 2, 16, 17, 300, 33)]
    settings = GenerationConfig(max_new_tokens=20, do_sample=False, repetition_penalty=1.3, eos_token_id=7)
    results = qwen.model.generate_batch(prompts, settings, record_timestamps=True)
    assert list(results) == [f"req_{index}" for index in range(6)]
    for tokens, result in zip(prompts, results.values(), strict=True):
        assert result.generated_tokens == alone(qwen.twin, tokens, 20, repetition_penalty=1.3, eos_token_id=7)
        assert (result.prompt_ids, len(result.timestamps)) == (tokens, len(result.generated_tokens))
        assert result.is_finished()
    assert batch_fallback(qwen.model) is None


@pytest.mark.parametrize("row", ["mistral", "qwen3", "phi3", "gemma2", "cohere", "mixtral", "llama with longrope"])
def test_families_keep_their_fusions(row):
    model = accelerate_awq(quantize(tiny_of(row), method="rtn"))
    prompts, count = ([ids(3), ids(9)], 7) if "rope" in row else ([ids(3), ids(20)], 12)
    assert batched(model, prompts, max_new_tokens=count) == [alone(twin_of(model), tokens, count) for tokens in prompts]
    assert batch_fallback(model) is None
    if "rope" in row:  # an answer that crosses the change of frequencies is whole too
        assert batched(model, prompts, max_new_tokens=12) == [alone(twin_of(model), tokens, 12) for tokens in prompts]
    assert summary(model).ops == Counter({op: 2 * n for op, n in FAMILIES[row][1].items()}) + Counter(["norm_linears"])
    assert not summary(model).without_kernel


@settings(max_examples=12)
@given(seed=st.integers(0, 1000), tokens=st.sampled_from([96, 160, 1024]))
def test_requests_that_join_leave_and_share_get_their_own_answers(qwen, small, seed, tokens):
    luck, seqs = random.Random(seed), []
    with sized_engine(small, tokens, rows=4) as engine:
        for _ in range(8):
            text = ids(50, luck.randrange(2))[: luck.randint(1, 50)] + ids(luck.randint(0, 9), luck.randrange(99))
            seqs.append(sequence(text, luck.randint(1, 30)))
            engine.add(seqs[-1:])
            for _ in range(luck.randrange(6)):
                engine.step()
            engine.abort([luck.choice(seqs)] * (luck.random() < 0.2))
        engine.complete(seqs)
    for seq in seqs:
        assert len(seq.output_ids) == seq.request.stop.max_new_tokens or seq.finish_reason == "abort"
        expected = qwen.twin(seq.as_tensor()).logits[0, seq.prompt_len - 1 : -1]
        chosen = expected.gather(1, seq.as_tensor()[0, seq.prompt_len :, None])[:, 0]
        assert (chosen > expected.amax(1) - 1e-3).all()
    assert compilations(small) <= 3


def test_a_shared_prefix_is_computed_once_and_a_full_pool_preempts(qwen, small):
    """Without drafts, neither ends before the other has grown."""
    seqs = [sequence(ids(35, 7) + ids(5, seed), 50, speculate=False) for seed in (1, 2)]
    with sized_engine(small, tokens=128) as engine:
        before = engine.stats().num_preemptions
        engine.add(seqs)
        engine.complete(seqs)
    assert ([seq.stats.num_cached for seq in seqs], engine_of(small).stats().num_preemptions - before) == ([0, 32], 1)
    assert [seq.output_ids for seq in seqs] == [alone(qwen.twin, seq.token_ids[:40].tolist(), 50) for seq in seqs]


def test_one_step_takes_answers_and_slices_of_several_prompts(small, monkeypatch):
    steps, seqs = [], [sequence(ids(length, length), 9) for length in (5, 100, 300)]
    with sized_engine(small) as engine:
        step = engine._runner.sample
        monkeypatch.setattr(engine._runner, "sample", lambda batch, *a: steps.append(batch) or step(batch, *a))
        engine.add(seqs[:1])
        engine.step()
        engine.add(seqs[1:])
        engine.complete(seqs)
    assert [[item.stop - item.start for item in batch] for batch in steps[:4]] == [
        [5],
        [1, 100, 156],
        [1, 1, 144],
        [1] * 3,
    ]


def test_a_seed_gives_the_same_answer_in_any_company(qwen, small):
    def sampled(*others):
        seqs = [*(sequence(ids(9), 6, other) for other in others), sequence(ids(5), 12, wild, seed=3)]
        with sized_engine(small) as engine:
            engine.add(seqs)
            engine.complete(seqs)
        return seqs[-1].output_ids

    wild = SamplingParams(1.5, top_p=0.9)
    assert sampled() == sampled(SamplingParams(), wild, SamplingParams(0.5, 5)) != alone(qwen.twin, ids(5), 12)


@pytest.mark.parametrize(
    "options",
    [
        {"suppress_tokens": list(range(3, 300))},
        {"begin_suppress_tokens": list(range(3, 300))},
        {"bad_words_ids": [[token] for token in range(3, 300)]},
        {"min_new_tokens": 5, "eos_token_id": list(range(3, 300))},
        {"min_length": 12, "eos_token_id": list(range(3, 300))},
        {"no_repeat_ngram_size": 1, "forced_eos_token_id": 9},
        {"sequence_bias": [[[9], 20.0]], "repetition_penalty": 3.0},
        {"encoder_repetition_penalty": 5.0},
        {"stop_strings": ["1"]},
        {"num_beams": 2},
    ],
    ids=lambda options: next(iter(options)),
)
def test_generate_batch_obeys_what_generate_obeys(qwen, options):
    (tokenizer := number_tokenizer(512)).add_tokens("abcdef")  # transformers spells each token after this one
    prompts, options = [ids(4, 1), ids(4, 2), ids(19)], options | {"tokenizer": tokenizer}
    expected = [alone(qwen.twin, tokens, 10, **options) for tokens in prompts]
    assert expected != [alone(qwen.twin, tokens, 10) for tokens in prompts]
    assert batched(qwen.model, prompts, max_new_tokens=10, **options) == expected
    assert [alone(qwen.model, tokens, 10, **options) for tokens in prompts] == expected
    assert (batch_fallback(qwen.model) is None) == ("num_beams" not in options)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_logits_that_are_not_finite_are_an_error_of_that_request_alone(value, monkeypatch):
    monkeypatch.setattr(screening, "MIN_BYTES", 0)
    model = accelerate_awq(tiny("llama"))
    model.model.embed_tokens.weight.data[2] = value
    good, bad = model.generate_batch([ids(4), [5, 2]], max_new_tokens=5).values()
    assert (good.generated_tokens, good.error) == (alone(twin_of(model), ids(4), 5), None)
    assert (bad.generated_tokens, bad.status.name, "NaN or infinite" in bad.error) == ([], "FAILED", True)
    for options in ({}, {"do_sample": True}, {"num_beams": 2}, {"output_scores": True}, {"use_cache": False}):
        with pytest.raises(RuntimeError, match="NaN or infinite"):
            alone(model, [5, 2], 5, **options)
    assert alone(model, ids(4), 5) == good.generated_tokens


def test_the_screened_head_changes_nothing(qwen, monkeypatch):
    prompts, calls, call = [ids(3), ids(20)], [], lm_head.ScreenedHead.__call__
    expected = batched(qwen.model, prompts, repetition_penalty=1.5)
    monkeypatch.setattr(screening, "MIN_BYTES", 0)
    monkeypatch.setattr(lm_head.ScreenedHead, "__call__", lambda *a: calls.append(1) or call(*a))
    assert batched(qwen.model, prompts, repetition_penalty=1.5) == expected
    assert len(calls) == 20


def test_a_failed_prompt_harms_no_other(qwen, small):
    good, bad = seqs = [sequence(tokens, 5) for tokens in (ids(4), [1 << 20, 5])]
    with sized_engine(small) as engine:
        engine.add(seqs)
        engine.complete(seqs)
    assert (good.output_ids, type(bad.error)) == (alone(qwen.twin, ids(4), 5), IndexError)


def test_of_two_callers_that_hold_their_blocks_only_the_one_without_room_fails(small):
    first, second = seqs = [sequence(ids(length, length), 10, keeps_blocks=True) for length in (30, 17)]
    with sized_engine(small, tokens=64) as engine:
        engine.add(seqs)
        engine.complete(seqs)
        engine.abort(seqs)
    assert (type(first.error), second.finish_reason) == (torch.OutOfMemoryError, "length")


def test_padded_batches_replay_recorded_graphs(qwen):
    prompts = [ids(length, length) for length in (3, 9, 20, 5, 7)]
    with simulated_graphs() as graphs:
        model = qwen.load()
        for _ in range(2):
            recorded = graphs.recorded
            assert batched(model, prompts, max_new_tokens=9) == [alone(qwen.twin, tokens, 9) for tokens in prompts]
        assert graphs.recorded == recorded
        assert graphs.replayed > 9


def test_what_is_not_compiled_or_not_ours_says_so(qwen, monkeypatch):
    model = accelerate_awq(copy.deepcopy(qwen.model), mode="eager")
    assert batched(model, [ids(4)], max_new_tokens=5) == [alone(qwen.twin, ids(4), 5)]
    assert 'generate_batch ran eagerly, because mode is "eager"' in explain(model)

    monkeypatch.setattr(type(model), "generate_batch", lambda *_, **changes: changes)
    with warns_once(model, "does not take persistent_manager"):
        assert model.generate_batch([ids(4)], persistent_manager=True) == {}
    assert "transformers' engine, because ours does not take persistent_manager" in explain(model)


def test_a_model_with_its_own_attention_is_batched_too():
    model, prompts = accelerate_awq(tiny("bloom")), [ids(3), ids(20)]
    assert batched(model, prompts, max_new_tokens=6) == [alone(twin_of(model), tokens, 6) for tokens in prompts]
    assert "attention is the model's own" in explain(model)


@pytest.mark.parametrize("bad", [[], [9999], "hello"])
def test_a_bad_prompt_is_named(qwen, bad):
    with pytest.raises(ValueError, match="Input 1 is no list of token ids"):
        qwen.model.generate_batch([ids(3), bad])
