"""`generate_batch`, and the scheduler under it."""

import copy
import random
from collections import Counter

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import GenerationConfig

from accelerate_awq import accelerate_awq, explain, quantize
from accelerate_awq.batching import runner as running
from accelerate_awq.batching.job import Job, Sampling
from accelerate_awq.batching.runner import Runner
from accelerate_awq.batching.sampling import choose
from accelerate_awq.batching.scheduler import Scheduler
from accelerate_awq.decoding import head
from accelerate_awq.decoding.engine import Engine
from support.families import FAMILIES, tiny_of
from support.graphs import simulated_graphs
from support.models import prompt, tiny, twin_of


def ids(length, seed=0):
    return prompt(length, seed=seed)[0].tolist()


def alone(twin, tokens, count, **options):
    options = {"do_sample": False, "eos_token_id": None, "attention_mask": torch.ones(1, len(tokens))} | options
    return twin.generate(torch.tensor([tokens]), max_new_tokens=count, **options)[0, len(tokens) :].tolist()


def batched(model, prompts, **options):
    results = model.generate_batch(prompts, **{"do_sample": False, "eos_token_id": None} | options)
    return [result.generated_tokens for result in results.values()]


def scheduler_for(model, tokens=1024, rows=8):
    return Scheduler(Runner(Engine.of(model), rows, tokens), rows)


def finish(scheduler):
    events = []
    while scheduler.is_busy:
        events += scheduler.step()
    return events


def answer(job):
    return job.tokens[job.prompt_length :].tolist()


def test_generate_batch_equals_each_prompt_alone(qwen):
    prompts = [ids(length, length) for length in (1, 2, 16, 17, 300, 33)]
    settings = GenerationConfig(max_new_tokens=20, do_sample=False, repetition_penalty=1.3, eos_token_id=7)
    results = qwen.model.generate_batch(prompts, settings, record_timestamps=True)
    assert list(results) == [f"req_{index}" for index in range(6)]
    for tokens, result in zip(prompts, results.values(), strict=True):
        assert result.generated_tokens == alone(qwen.twin, tokens, 20, repetition_penalty=1.3, eos_token_id=7)
        assert (result.prompt_ids, len(result.timestamps)) == (tokens, len(result.generated_tokens))
        assert result.is_finished()
    assert "batching     one graph over paged attention" in explain(qwen.model)
    assert Engine.of(qwen.model).last_batch is None


@pytest.mark.parametrize("row", ["mistral", "qwen3", "phi3", "gemma2", "cohere", "mixtral", "llama with longrope"])
def test_families_keep_their_fusions(row):
    model = accelerate_awq(quantize(tiny_of(row), method="rtn"))
    prompts, count = ([ids(3), ids(9)], 7) if "rope" in row else ([ids(3), ids(20)], 12)
    assert batched(model, prompts, max_new_tokens=12) == [
        alone(twin_of(model), tokens, 12 if len(tokens) == 3 else count) for tokens in prompts
    ]
    step = Engine.of(model).paged_step
    assert step.summary.ops == Counter({op: 2 * n for op, n in FAMILIES[row][1].items()}) + Counter(["norm_linears"])
    assert not step.summary.without_kernel


@settings(max_examples=12)
@given(seed=st.integers(0, 1000), tokens=st.sampled_from([96, 160, 1024]))
def test_requests_that_join_leave_and_share_get_their_own_answers(qwen, seed, tokens):
    luck, scheduler, jobs = random.Random(seed), scheduler_for(qwen.model, tokens, rows=4), []
    for _ in range(8):
        text = ids(50, luck.randrange(2))[: luck.randint(1, 50)] + ids(luck.randint(0, 9), luck.randrange(99))
        jobs.append(Job(text, luck.randint(1, 30), Sampling(), (), None))
        scheduler.add(jobs[-1])
        for _ in range(luck.randrange(6)):
            assert not any(event.error for event in scheduler.step())
        luck.choice(jobs).is_cancelled |= luck.random() < 0.2
    finish(scheduler)
    for job in jobs:
        assert len(job.tokens) == job.max_length or job.is_cancelled
        expected = qwen.twin(torch.tensor([job.tokens.tolist()])).logits[0, job.prompt_length - 1 : -1]
        chosen = expected.gather(1, torch.tensor(answer(job), dtype=torch.long)[:, None])[:, 0]
        assert (chosen > expected.amax(1) - 1e-3).all()
    assert scheduler.pages.free == scheduler.pages.count
    assert Engine.of(qwen.model).paged_step.compilations <= 3


def test_a_shared_prefix_is_cached_once_and_a_full_pool_preempts(qwen, monkeypatch):
    scheduler, prefilled, prefill = scheduler_for(qwen.model, tokens=128), [], Runner.prefill
    monkeypatch.setattr(Runner, "prefill", lambda *a: prefilled.append(len(a[1])) or prefill(*a))
    jobs = [Job(ids(35) + ids(5, seed), 50, Sampling(), (), None) for seed in (1, 2)]
    for job in jobs:
        scheduler.add(job)
    finish(scheduler)
    assert (prefilled[:2], [job.reused for job in jobs], scheduler.preemptions) == ([39, 7], [0, 32], 1)
    assert [answer(job) for job in jobs] == [alone(qwen.twin, job.tokens[:40].tolist(), 50) for job in jobs]


def test_the_table_widens_in_mid_answer(qwen, monkeypatch):
    monkeypatch.setattr(running, "_NARROWEST_TABLE", 16)
    prompts = [ids(3), ids(12)]
    assert batched(qwen.model, prompts, max_new_tokens=12) == [alone(qwen.twin, tokens, 12) for tokens in prompts]


def test_a_seed_gives_the_same_answer_in_any_company(qwen):
    def sampled(*others):
        scheduler, job = scheduler_for(qwen.model), Job(ids(5), 12, Sampling(1.5, top_p=0.9), (), 3)
        for each in (*(Job(ids(9), 6, other, (), None) for other in others), job):
            scheduler.add(each)
        finish(scheduler)
        return answer(job)

    assert sampled() == sampled(Sampling(), Sampling(1.5, top_p=0.9), Sampling(0.5, 5)) != alone(qwen.twin, ids(5), 12)


def test_each_row_samples_from_its_own_distribution():
    logits, rows = torch.tensor([2.0, 1.0, 0.0, -1.0]), 3000
    expected = {
        Sampling(2.0): (logits / 2).softmax(0),
        Sampling(1.0, top_k=2): logits.where(logits > 0, -torch.inf).softmax(0),
        Sampling(1.0, logit_bias=((3, 3.0),), frequency_penalty=0.5, presence_penalty=1.0): torch.tensor(
            [0.0, 1.0, 0.0, 2.0]
        ).softmax(0),
    }
    jobs = [Job([1], 9, sampling, (), seed) for seed in range(rows) for sampling in expected]
    for job in jobs:
        job.tokens.extend([0, 0])
    picks = torch.tensor([token.id for token in choose(jobs, logits.repeat(len(jobs), 1))]).view(rows, -1)
    for own, shares in zip(picks.T, expected.values(), strict=True):
        torch.testing.assert_close(own.bincount(minlength=4) / rows, shares, atol=0.03, rtol=0)


def test_the_screened_head_changes_nothing(qwen, monkeypatch):
    prompts, calls, call = [ids(3), ids(20)], [], head.ScreenedHead.__call__
    expected = batched(qwen.model, prompts, repetition_penalty=1.5)
    monkeypatch.setattr(head, "MIN_BYTES", 0)
    monkeypatch.setattr(head.ScreenedHead, "__call__", lambda *a: calls.append(1) or call(*a))
    assert batched(qwen.model, prompts, repetition_penalty=1.5) == expected
    assert len(calls) == 19


def test_a_failed_prompt_harms_no_other(qwen):
    scheduler = scheduler_for(qwen.model)
    good, bad = (Job(tokens, 5, Sampling(), (), None) for tokens in (ids(4), [1 << 20, 5]))
    scheduler.add(good)
    scheduler.add(bad)
    assert [event.job for event in finish(scheduler) if event.error] == [bad]
    assert answer(good) == alone(qwen.twin, ids(4), 5)
    assert scheduler.pages.free == scheduler.pages.count


def test_padded_batches_replay_recorded_graphs(qwen):
    prompts = [ids(length, length) for length in (3, 9, 20, 5, 7)]
    with simulated_graphs() as trees:
        model = qwen.load()
        for _ in range(2):
            recorded = trees.recorded
            assert batched(model, prompts, max_new_tokens=9) == [alone(qwen.twin, tokens, 9) for tokens in prompts]
        assert (trees.recorded, trees.unmarked) == (recorded, 0)
        assert trees.replayed > 9


def test_what_is_not_compiled_or_not_ours_says_so(qwen, monkeypatch):
    model = accelerate_awq(copy.deepcopy(qwen.model), mode="eager")
    assert batched(model, [ids(4)], max_new_tokens=5) == [alone(qwen.twin, ids(4), 5)]
    assert 'generate_batch ran eagerly, because mode is "eager"' in explain(model)

    monkeypatch.setattr(type(model), "generate_batch", lambda *_, **changes: changes)
    assert model.generate_batch([ids(4)], typical_p=0.5) == {"typical_p": 0.5}
    assert "transformers' engine, because ours does not take typical_p" in explain(model)


def test_a_model_with_its_own_attention_is_not_paged():
    with pytest.raises(ValueError, match="BloomForCausalLM has attention of its own"):
        scheduler_for(accelerate_awq(tiny("bloom")))


@pytest.mark.parametrize("bad", [[], [9999], "hello"])
def test_a_bad_prompt_is_named(qwen, bad):
    with pytest.raises(ValueError, match="Input 1 is no list of token ids"):
        qwen.model.generate_batch([ids(3), bad])
