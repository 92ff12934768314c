"""Layers that keep more, or less, than a key and a value for each token: one architecture of each kind."""

import copy
import random
from functools import cache
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import DynamicCache

from accelerate_awq import accelerate_awq, explain, quantize
from accelerate_awq.custom_ops.device_registry import RowCost
from accelerate_awq.engine import SamplingParams
from accelerate_awq.generation.fallback_reasons import NO_DRAFTS
from accelerate_awq.model_patches.hf_compat import CACHE_ARGUMENT
from accelerate_awq.model_patches.paged.cache_specs import states_of
from support.architectures import compare, judge, tiny_architecture
from support.graphs import simulated_graphs
from support.models import (
    GREEDY,
    assert_same_generation,
    engine_of,
    last_request,
    number_tokenizer,
    open_engine,
    prompt,
    sequence,
    summary,
    tally,
    twin_of,
    warns_once,
)
from support.servers import serving

DELTA_NET, MAMBA_2, WINDOWS = "qwen3_5", "nemotron_h", "gpt_oss"
KINDS = {  # with the ops that mix tokens in its step: attention, convolutions and recurrences
    DELTA_NET: (1, 1, 1),  # in a multimodal wrapper
    MAMBA_2: (1, 1, 1),  # and layers with no cache
    WINDOWS: (2, 0, 0),  # with sinks
    "lfm2": (1, 1, 0),
    "jamba": (1, 1, 1),  # Mamba
    "gemma4_text": (4, 0, 0),  # shared keys and two head sizes
    "llama4_text": (4, 0, 0),  # chunks, and queries that are scaled by their position
    "mllama": (2, 0, 0),  # cross-attention
}
SHORT = GREEDY | {"max_new_tokens": 5, "eos_token_id": None}


@cache
def pair(name):
    model = accelerate_awq(quantize(tiny_architecture(name), method="rtn"))
    return model, twin_of(model)


def alone(twin, ids, **options):
    return twin.generate(ids, attention_mask=torch.ones_like(ids), **SHORT | options)[0, ids.shape[1] :].tolist()


def contents(cache):
    kept = [(getattr(layer, "keys", None), getattr(layer, "values", None)) for layer in cache.layers]
    states = [states_of(layer, is_conv) for layer in cache.layers for is_conv in (True, False)]
    return int(cache.get_seq_length()), kept, states


@pytest.mark.parametrize("name", KINDS)
def test_each_kind_is_compiled_and_gives_its_twin_s_answers_alone_and_in_a_batch(name):
    model, _ = pair(name)
    assert compare(model).kind == "compiled"
    assert tuple(summary(model).ops[op] for op in ("paged_attention", "causal_conv", "gated_delta_rule")) == KINDS[name]
    assert not summary(model).without_kernel


def test_the_sweep_tells_an_eager_architecture_and_a_wrong_answer(monkeypatch):
    assert judge("rwkv").kind == "eager"
    model, _ = pair("lfm2")
    other = twin_of(model)
    other.model.layers[0].conv.conv.weight.data.neg_()
    monkeypatch.setattr("support.architectures.twin_of", lambda _: other)
    assert compare(model).kind == "wrong"


@pytest.mark.parametrize("name", [DELTA_NET, MAMBA_2])
def test_beams_and_padded_rows_each_have_their_own_state(name):
    model, twin = pair(name)
    mask = (torch.arange(5) >= torch.tensor([[0], [2]])).long()
    assert_same_generation(model, twin, prompt(5, 2), attention_mask=mask, **SHORT)
    assert tally(model) == (4, {})
    assert_same_generation(model, twin, prompt(5), num_beams=3, **SHORT)
    assert tally(model) == (4, {})


@pytest.mark.parametrize("name", [DELTA_NET, MAMBA_2, WINDOWS, "gemma4_text"])
def test_a_caller_s_cache_is_continued_and_ends_as_the_twin_s(name):
    models = pair(name)
    caches, ids = [DynamicCache(config=models[0].config) for _ in models], prompt(9)
    for added in (prompt(0), prompt(4, seed=1)):
        given = torch.cat((ids, added), 1)
        ids, expected = (m.generate(given, **SHORT, **{CACHE_ARGUMENT: c}) for m, c in zip(models, caches, strict=True))
        assert torch.equal(ids, expected)
        assert tally(models[0]) == (4, {})
        torch.testing.assert_close(*map(contents, caches), atol=1e-3, rtol=1e-3)


def test_what_a_recurrent_state_rules_out_in_transformers_loop_is_explained():
    model, twin = pair("lfm2")
    ids = prompt(4).repeat(1, 3)
    with warns_once(model, NO_DRAFTS):
        assert alone(model, ids, prompt_lookup_num_tokens=2) == alone(twin, ids)
    assert NO_DRAFTS in explain(model)
    holes = torch.tensor([[1, 1, 0, 1, 1]])
    with warns_once(model, "the attention mask has holes"):
        assert_same_generation(model, twin, prompt(5), attention_mask=holes, **SHORT)
    assert "the attention mask has holes" in explain(model)


@pytest.mark.parametrize("name", ["lfm2", WINDOWS])
def test_sequences_that_are_cut_and_pre_empted_give_their_own_answers(name):
    model, twin = pair(name)
    prompts = [prompt(length, seed=length) for length in (14, 30, 13)]
    # Without drafts, none ends before the others have grown.
    seqs = [sequence(ids[0].tolist(), 40, speculate=False) for ids in prompts]
    with open_engine(model, cache_tokens=96, max_prefill_tokens=7) as engine:
        engine.add(seqs)
        engine.complete(seqs)
        assert engine.stats().num_preemptions
        assert all(manager.pool.num_free == manager.pool.num_blocks for manager in engine._cache.managers)
    assert [seq.output_ids for seq in seqs] == [alone(twin, ids, max_new_tokens=40) for ids in prompts]


REUSING = [DELTA_NET, MAMBA_2, "lfm2", "qwen3_moe", WINDOWS]


def answers(model, seqs, **options):
    """They join one by one. Returns the number of pre-emptions."""
    with open_engine(model, **options) as engine:
        before = engine.stats().num_preemptions
        for seq in seqs:
            engine.add([seq])
            engine.step()
        engine.complete(seqs)
        assert all(manager.pool.num_free == manager.pool.num_blocks for manager in engine._cache.managers)
        return engine.stats().num_preemptions - before


@pytest.mark.parametrize("name", REUSING)
def test_drafts_cached_prefixes_and_pre_emption_change_no_token(name):
    model, _ = pair(name)
    seen = {"cached": 0, "accepted": 0, "rejected": 0, "pre-empted": 0}

    @settings(max_examples=8, derandomize=True, deadline=None)
    @given(st.integers(0, 999), st.sampled_from([112, 160, 1024]), st.sampled_from([5, 16, 256]), st.booleans())
    def check(seed, cache_tokens, chunk, samples):
        luck, shared = random.Random(seed), prompt(60, seed=seed)[0].tolist()
        # Log-probabilities show a wrong state long before a token does.
        sampling = SamplingParams(float(samples), top_logprobs=0)
        texts = [shared[: luck.randint(18, 60)] + [luck.randrange(256)] * luck.randint(0, 3) for _ in range(3)]
        plain = [sequence(text, 24, sampling, seed) for text in texts]
        for seq in plain:
            answers(model, [seq], speculate=False, prefix_cache=False)
        next_turn = [*plain[0].token_ids[: -luck.randint(1, 9)], 7, 8]
        plain.append(sequence(next_turn, 24, sampling, seed))
        answers(model, plain[-1:], speculate=False, prefix_cache=False)

        fast = []
        for seq in plain:  # each expects its own answer, with mistakes
            expected = tuple(luck.randrange(256) if luck.random() < 0.15 else token for token in seq.output_ids)
            fast.append(sequence(seq.token_ids[: seq.prompt_len], 24, sampling, seed, prediction=expected))
        seen["pre-empted"] += answers(model, fast[:3], cache_tokens=cache_tokens, max_prefill_tokens=chunk)
        answers(model, fast[3:], cache_tokens=cache_tokens, max_prefill_tokens=chunk)
        for ours, expected in zip(fast, plain, strict=True):
            assert (ours.token_ids, logprobs[ours]) == (expected.token_ids, logprobs[expected])
        seen["cached"] += sum(seq.stats.num_cached for seq in fast)

    def noting(item, tokens, is_screened):
        outputs = take_tokens(item, tokens, is_screened)
        logprobs.setdefault(item.seq, []).extend(output.token.logprob for output in outputs)
        seen["accepted"] += len(outputs) - 1
        seen["rejected"] += len(tokens) - len(outputs)
        return outputs

    report, logprobs = explain(model), {}
    assert "prefix_cache=False turns it off" in report
    assert "speculate=False turns it off" in report
    take_tokens = engine_of(model)._updater._take_tokens
    cheap_rows = mock.patch.object(engine_of(model)._speculator, "_row_cost", RowCost(0.02, 0.02))  # on any CPU
    with cheap_rows, mock.patch.object(engine_of(model)._updater, "_take_tokens", noting):
        check()
    assert min(seen.values()) > 0, seen


@pytest.mark.parametrize("name", [DELTA_NET, "lfm2"])
def test_a_recurrent_state_is_kept_near_the_ends_of_a_turn_and_where_prompts_part(name):
    model, twin = pair(name)

    def cached(*parts, **options):
        ids = torch.cat(parts, 1)
        assert alone(model, ids, **options) == alone(twin, ids, **options)
        return last_request(model).cached

    history, other = prompt(290, seed=5), prompt(40, seed=6)
    answer = torch.tensor([alone(twin, history, max_new_tokens=80)])
    assert cached(history, max_new_tokens=80) == 0
    assert cached(history, answer, other) == 368
    assert cached(history, answer[:, :-8], other) == 352  # a template has written the answer's end in another way
    assert cached(history[:, :-6], other) == 272  # and the prompt's, as when it drops the start of a thought
    assert cached(history[:, :100], other) == 0
    assert cached(history[:, :100], other.flip(1)) == 96


def test_a_long_answer_does_not_push_other_chats_states_out():
    model, _ = pair("lfm2")
    alone(model, prompt(70, seed=7))
    alone(model, prompt(20, seed=8), max_new_tokens=700)
    alone(model, prompt(70, seed=7))
    assert last_request(model).cached == 64


def test_a_returned_state_stops_where_a_criterion_does_also_inside_a_draft():
    models = pair("lfm2")
    ids = models[1].generate(prompt(4), **SHORT | {"max_new_tokens": 60}).repeat(1, 2)
    stop = [lambda input_ids, scores, **_: torch.tensor([input_ids.shape[1] >= ids.shape[1] + 7])]
    for options in ({"stopping_criteria": stop, "max_new_tokens": 30}, {"max_new_tokens": 9}):
        outputs = [m.generate(ids, **SHORT | options, return_dict_in_generate=True) for m in models]
        torch.testing.assert_close(*(contents(x[CACHE_ARGUMENT]) for x in outputs), atol=1e-3, rtol=1e-3)


def test_overlapped_and_replayed_steps_reuse_states_and_take_drafts_back():
    twin = pair(DELTA_NET)[1]
    text = prompt(140, seed=9)
    expected = alone(twin, text, max_new_tokens=40)
    wrong_in_places = tuple(token if index % 7 else 0 for index, token in enumerate(expected, 1))
    with simulated_graphs() as graphs:
        model = copy.deepcopy(pair(DELTA_NET)[0])
        explain(model)
        engine_of(model)._speculator._row_cost = RowCost(0.02, 0.02)
        for prediction in ((), wrong_in_places, wrong_in_places):
            answers(model, [seq := sequence(text[0].tolist(), 40, prediction=prediction)])
            assert seq.output_ids == expected
        assert (seq.stats.num_cached, seq.stats.num_steps < 30, engine_of(model).overlaps) == (128, True, True)
    assert graphs.replayed > 40


def test_a_state_survives_steps_that_are_recorded_checked_and_padded():
    model, twin = pair(MAMBA_2)
    prompts = [prompt(length, seed=length) for length in (1, 2, 3, 4, 5)]
    with simulated_graphs() as graphs:
        results = copy.deepcopy(model).generate_batch([ids[0].tolist() for ids in prompts], **SHORT)
    assert graphs.replayed >= 3
    assert [result.generated_tokens for result in results.values()] == [alone(twin, ids) for ids in prompts]


def test_a_window_frees_the_blocks_behind_it_and_its_text_can_still_be_reused():
    model, twin = pair(WINDOWS)
    ids = prompt(700)
    with open_engine(model) as engine:
        window, held = engine._cache.managers[1].pool, []
        engine.add([seq := sequence(ids[0].tolist(), 5, speculate=False)])
        while seq.finish_reason is None:
            engine.step()
            held.append(window.num_blocks - window.num_free)
    assert max(held) <= (256 + 64 + 6) // 16 + 2
    assert held[-2] == 5  # of 44
    assert seq.output_ids == alone(twin, ids) == alone(model, ids)
    assert last_request(model).cached >= 640

    for block_hash in list(window._by_hash):  # as when other texts have taken the window's blocks, and left the others
        window.evict(block_hash)
    assert alone(model, ids) == seq.output_ids
    assert last_request(model).cached == 0


def test_a_lone_prompt_whose_window_cannot_grow_fails_and_does_not_start_over(monkeypatch):
    model = copy.deepcopy(pair(WINDOWS)[0])
    with open_engine(model, prefix_cache=False, max_prefill_tokens=48) as engine:
        window = engine._cache.managers[1].pool
        window.shrink(4)
        monkeypatch.setattr(window, "_max_blocks", lambda _: 4)
        engine.add([seq := sequence(prompt(200)[0].tolist(), 2)])
        engine.step(), engine.step()
    assert isinstance(seq.error, torch.OutOfMemoryError)


def test_a_limit_on_mamba_s_step_holds_in_prompts_as_in_transformers():
    model = tiny_architecture("zamba2", time_step_min=0.05)
    twin = twin_of(model)
    assert_same_generation(accelerate_awq(model), twin, prompt(9), 1e-4, **SHORT)
    assert tally(model) == (4, {})
    assert engine_of(model)._model.cache.prefill_differs


def test_the_server_answers_on_the_text_of_a_hybrid_in_a_wrapper(tmp_path):
    model, twin = pair(DELTA_NET)
    model.save_pretrained(tmp_path)
    (tokenizer := number_tokenizer()).add_tokens("a")  # transformers rebuilds it as Qwen's, with no unknown token
    tokenizer.save_pretrained(tmp_path)
    with serving(tmp_path, "--mode", "eager", "--max-batch", 2) as server:
        answer = server.client.completions.create(model="tiny", prompt="5 6 7 8", max_tokens=5, temperature=0)
    assert answer.choices[0].text.replace(" ", "") == "".join(map(str, alone(twin, torch.tensor([[5, 6, 7, 8]]))))
