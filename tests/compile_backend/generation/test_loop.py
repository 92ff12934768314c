"""Requests that want only tokens take our loop, and where they can the screened head. The tokens are the twin's."""

import inspect
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from transformers import GenerationMixin, LogitsProcessorList, StoppingCriteriaList
from transformers.generation.streamers import BaseStreamer

from accelerate_awq import accelerate_awq, explain
from accelerate_awq.custom_ops.cpu.build import supported_isas
from accelerate_awq.custom_ops.devices.cpu import CPU, INT8_ISAS, native_kernels
from accelerate_awq.engine import screening
from accelerate_awq.model_patches.hf_compat import CACHE_ARGUMENT
from support.devices import registered
from support.models import GREEDY, assert_same_generation, engine_of, last_request, prompt, tally, tiny, twin_of

QWEN = {"do_sample": True, "temperature": 0.7, "top_k": 20, "top_p": 0.8, "repetition_penalty": 1.1}
PENALISES_PADDING = "prompt_ignore_length" not in inspect.getsource(GenerationMixin._get_logits_processor)


@pytest.fixture(autouse=True)
def any_head_pays(monkeypatch):
    monkeypatch.setattr(screening, "MIN_BYTES", 0)
    monkeypatch.setattr(screening, "_MIN_SHARE", 0)


def screened(model):
    return last_request(model).screened


class Collector(BaseStreamer):
    def __init__(self):
        self.events = []

    def put(self, value):
        self.events.append(value.tolist())

    def end(self):
        self.events.append("end")


def padded(batch, length):
    mask = (torch.arange(length) >= 2 * torch.arange(batch)[:, None]).long()
    return {"inputs": prompt(length, batch) * mask, "attention_mask": mask}


@pytest.mark.parametrize(
    ("options", "is_screened"),
    [
        ({}, True),
        ({"repetition_penalty": 1.5}, True),
        ({"suppress_tokens": list(range(3, 200))}, True),
        ({"eos_token_id": list(range(100, 140)), "min_new_tokens": 6}, True),
        ({"repetition_penalty": 0.7}, False),
        ({"no_repeat_ngram_size": 1}, False),
        ({"logits_processor": LogitsProcessorList([lambda ids, scores: -scores])}, False),
        ({"stopping_criteria": StoppingCriteriaList([lambda ids, scores, **_: ids[:, -1] % 7 == 0])}, True),
    ],
    ids=lambda item: str(list(item)) if isinstance(item, dict) else str(item),
)
@pytest.mark.parametrize(("batch", "length"), [(1, 9), (3, 250)])
def test_tokens_and_stream_equal_the_twin_s(qwen, options, is_screened, batch, length):
    streams = Collector(), Collector()
    ours, theirs = (
        model.generate(**padded(batch, length), **GREEDY, **options, streamer=stream)
        for model, stream in zip((qwen.model, qwen.twin), streams, strict=True)
    )
    assert torch.equal(ours, theirs)
    assert streams[0].events == streams[1].events
    assert tally(qwen.model) == (ours.shape[1] - length - 1, {})
    is_screened &= not (PENALISES_PADDING and batch > 1 and "repetition_penalty" in options)
    assert (screened(qwen.model) > 0) == (is_screened and ours.shape[1] > length + 1)


def test_a_seed_repeats_a_sample_with_or_without_the_screen(qwen):
    def sample(seed):
        torch.manual_seed(seed)
        return qwen.model.generate(prompt(9, 2), max_new_tokens=40, eos_token_id=None, **QWEN)

    first = sample(0)
    assert screened(qwen.model) == 39
    assert not torch.equal(sample(1), first)
    try:
        accelerate_awq(qwen.model, screen=False)
        assert torch.equal(sample(0), first)
        assert screened(qwen.model) == 0
        assert "read whole, because screen=False" in explain(qwen.model)
    finally:
        accelerate_awq(qwen.model)
    assert "screened by a 6-bit copy" in explain(qwen.model)


def test_the_full_head_runs_where_scores_are_asked_for(qwen):
    options = {"return_dict_in_generate": True, "output_scores": True} | GREEDY
    scores = qwen.model.generate(prompt(9), **options).scores
    assert screened(qwen.model) == 0
    torch.testing.assert_close(scores, qwen.twin.generate(prompt(9), **options).scores, atol=2e-3, rtol=0)


@pytest.mark.parametrize(("top_k", "is_screened"), [(0, False), (20, True)])
def test_the_full_head_runs_where_any_token_can_be_sampled(qwen, top_k, is_screened):
    qwen.model.generate(prompt(9), do_sample=True, top_k=top_k, top_p=0.9, max_new_tokens=16, eos_token_id=None)
    assert (screened(qwen.model) > 0) == is_screened


def test_a_head_that_is_changed_in_place_gets_a_new_screen():
    model = accelerate_awq(tiny("llama"))
    model.generate(prompt(4), **GREEDY)
    model.lm_head.weight.data.copy_(model.lm_head.weight.flip(0))
    assert torch.equal(model.generate(prompt(4), **GREEDY), twin_of(model).generate(prompt(4), **GREEDY))
    assert screened(model) == 15 - last_request(model).accepted


def test_logits_that_are_capped_after_the_head_are_not_screened():
    model = accelerate_awq(tiny("gemma2", head_dim=32))
    assert torch.equal(model.generate(prompt(4), **GREEDY), twin_of(model).generate(prompt(4), **GREEDY))
    assert screened(model) == 0
    assert "the logits are changed after it" in explain(model)


def test_a_long_prompt_goes_through_in_chunks(qwen, monkeypatch):
    qwen.model.generate(prompt(3), **GREEDY)
    rows, step = [], (runner := engine_of(qwen.model)._runner).sample
    monkeypatch.setattr(runner, "sample", lambda *a: rows.append(sum(x.stop - x.start for x in a[0])) or step(*a))
    inputs = padded(2, 700)
    monkeypatch.setattr(engines := qwen.model.generate.engines, "config", replace(engines.config, prefix_cache=False))
    output = assert_same_generation(qwen.model, qwen.twin, inputs.pop("inputs"), max_new_tokens=1, **inputs)
    assert max(rows) == 256
    assert output[CACHE_ARGUMENT].get_seq_length() == 700


def test_a_long_float16_prompt(qwen):
    model = qwen.load(dtype=torch.float16)
    assert_same_generation(model, qwen.twin, prompt(300), tolerance=0.05, max_new_tokens=1)
    assert model.config._attn_implementation == "sdpa"


@pytest.mark.parametrize("isa", supported_isas())
def test_int8_activations_are_asked_for_and_reach_only_many_rows(qwen, isa):
    with registered(replace(CPU, load_kernels=lambda: native_kernels(isa))):
        exact, model = qwen.load(dtype=torch.float16), qwen.load(dtype=torch.float16, activations="int8")
        with torch.no_grad():
            assert torch.equal(model(prompt(7)).logits, exact(prompt(7)).logits)
        if isa not in INT8_ISAS:
            assert qwen.error(model) == qwen.error(exact) < 0.05
            assert 'activations="int8" has no effect' in explain(model)
        else:
            assert qwen.error(exact) < 0.05 < qwen.error(model) < 0.5
            assert "activations  8 bits" in explain(model)
        assert qwen.error(accelerate_awq(model)) < 0.05
    with pytest.raises(ValueError, match="activations='int4' is unknown"):
        accelerate_awq(model, activations="int4")


def test_two_threads_share_a_screen(qwen):
    prompts = [prompt(5 + index, seed=index) for index in range(4)]
    with ThreadPoolExecutor(2) as pool:
        outputs = list(pool.map(lambda ids: qwen.model.generate(ids, repetition_penalty=1.3, **GREEDY), prompts))
    for output, ids in zip(outputs, prompts, strict=True):
        assert torch.equal(output, qwen.twin.generate(ids, repetition_penalty=1.3, **GREEDY))
