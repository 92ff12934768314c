"""`kv_cache_dtype`: how near its answers are to those of an unrounded cache, and that all else works with it."""

import copy
from functools import cache
from unittest import mock

import pytest
import torch
from transformers import DynamicCache

from accelerate_awq import accelerate_awq, explain, quantize
from accelerate_awq.benchmark.measuring import step_bytes
from accelerate_awq.custom_ops.runtime.notices import FallbackWarning
from accelerate_awq.engine.execution.calibration import Calibration
from accelerate_awq.model_patches.hf_compat import CACHE_ARGUMENT
from support.architectures import tiny_architecture
from support.drafters import always_drafting, assistant_for
from support.graphs import simulated_graphs
from support.models import (
    GREEDY,
    assert_same_generation,
    engine_of,
    last_request,
    prompt,
    summary,
    tally,
    tiny,
    twin_of,
)

WITH_LOGITS = GREEDY | {
    "max_new_tokens": 4,
    "eos_token_id": None,
    "return_dict_in_generate": True,
    "output_logits": True,
}
MOST_ERROR = {"int8": 0.02, "int4": 0.25}  # random weights are far more sensitive than trained ones


def qwen_with_outliers():
    """As in Qwen2.5, keys and queries have a large bias in channels that the rotary turns slowly."""
    rotary = {"rope_type": "default", "rope_theta": 1e6}
    model = tiny("qwen2", num_attention_heads=2, num_key_value_heads=1, rope_parameters=rotary)
    with torch.no_grad():
        for layer in model.model.layers:
            layer.self_attn.k_proj.bias[[26, 29, 63]] = torch.tensor([60.0, -130.0, 90.0])
            layer.self_attn.q_proj.bias[[26, 29, 63]] = torch.tensor([-5.0, 8.0, 3.0])
    return quantize(model, method="rtn")


@cache
def qwen(kv_cache_dtype):
    model = accelerate_awq(qwen_with_outliers(), kv_cache_dtype=kv_cache_dtype)
    return model, twin_of(model)


@cache
def in_8_bits(name):
    return accelerate_awq(quantize(tiny_architecture(name), method="rtn"), kv_cache_dtype="int8")


def with_options(model, **options):
    """The same engine, from the next call on."""
    return accelerate_awq(model, kv_cache_dtype=model.generate.engines.config.kv_cache_dtype, **options)


def logits_of(model, input_ids, **options):
    return torch.stack(model.generate(input_ids, **WITH_LOGITS | options).logits, dim=1)


def error_of(model, twin, input_ids):
    """Of the logits, against the twin's for the same text, as a share of their norm."""
    output = model.generate(input_ids, attention_mask=torch.ones_like(input_ids), **WITH_LOGITS)
    assert tally(model) == (3, {})
    with torch.no_grad():
        expected = twin(output.sequences[:, :-1]).logits[:, -4:]
    return float((torch.stack(output.logits, dim=1) - expected).norm() / expected.norm())


@pytest.mark.parametrize(
    ("kv_cache_dtype", "size"), [("int8", "272 bytes a token, 27%"), ("int4", "160 bytes a token")]
)
def test_logits_stay_near_those_of_an_unrounded_cache_despite_outliers(kv_cache_dtype, size):
    model, twin = qwen(kv_cache_dtype)
    for length in (20, 700):
        assert MOST_ERROR[kv_cache_dtype] / 10 < error_of(model, twin, prompt(length, 2)) < MOST_ERROR[kv_cache_dtype]
    assert f"KV cache     {kv_cache_dtype}, {size}" in explain(model)
    assert "fallbacks    none" in explain(model)
    assert summary(model).ops["paged_attention"] == 2
    assert "rotary" not in summary(model).ops


def test_the_statistics_are_what_tames_the_outliers_at_any_position():
    model, twin = qwen("int4")
    error = error_of(model, twin, prompt(40, 2))
    with mock.patch.object(Calibration, "update"):
        plain = accelerate_awq(qwen_with_outliers(), kv_cache_dtype="int4")
        assert error_of(plain, twin, prompt(40, 2)) > 3 * error

    with model.generate.engines.session() as session:
        statistics = session.engine.report().attention_specs[0].statistics
    for start in (0, 5000, 30_000):
        positions = torch.arange(start, start + 64)
        with torch.no_grad():
            keys = twin(prompt(64), position_ids=positions[None], use_cache=True)[CACHE_ARGUMENT].layers[0].keys[0]
        assert statistics.encode(keys, positions).std() < keys.std() / 10


def test_an_answer_depends_on_no_chunking_batch_or_cached_prefix():
    model, ids = qwen("int4")[0], prompt(300, seed=1)
    expected = logits_of(with_options(model, prefix_cache=False), ids)
    assert torch.equal(logits_of(with_options(model, prefix_cache=False, max_prefill_tokens=37), ids), expected)
    batch = torch.cat((prompt(300, seed=2), ids))
    assert torch.equal(logits_of(with_options(model), batch, attention_mask=torch.ones_like(batch))[1:], expected)
    assert torch.equal(logits_of(model, ids), expected)
    assert last_request(model).cached == 288


def test_drafts_change_no_token():
    model, ids = qwen("int4")[0], prompt(6).repeat(1, 5)
    options = GREEDY | {"max_new_tokens": 60, "suppress_tokens": list(range(6, 256))}
    expected = with_options(model, speculate=False).generate(ids, **options)
    assert torch.equal(with_options(model).generate(ids, **options), expected)
    assert last_request(model).accepted > 0


def test_a_returned_cache_is_an_ordinary_one_and_can_be_continued():
    model, twin = qwen("int8")
    ids = prompt(290, 2)
    mask = torch.ones_like(ids)
    mask[0, :40] = 0
    first = model.generate(ids, attention_mask=mask, **WITH_LOGITS)
    returned = first[CACHE_ARGUMENT]
    assert type(returned) is DynamicCache
    for ours, theirs in zip(
        returned.layers, twin.generate(ids, attention_mask=mask, **WITH_LOGITS)[CACHE_ARGUMENT].layers, strict=True
    ):
        torch.testing.assert_close(ours.keys[:, :, 40:290], theirs.keys[:, :, 40:290], atol=0.2, rtol=0)
        torch.testing.assert_close(ours.values[:, :, 40:290], theirs.values[:, :, 40:290], atol=0.1, rtol=0)

    mask = torch.nn.functional.pad(mask, (0, 4), value=1)
    ours, theirs = (
        logits_of(each, first.sequences, attention_mask=mask, **{CACHE_ARGUMENT: copy.deepcopy(returned)})[:, 0]
        for each in (model, twin)
    )
    assert tally(model) == (3, {})
    assert (ours - theirs).norm() / theirs.norm() < MOST_ERROR["int8"]


def test_torch_s_default_dtype_changes_no_statistic():
    def statistics(model):
        model.generate(prompt(9), max_new_tokens=2)
        return [spec.statistics for spec in engine_of(model)._model.cache.attention_specs]

    expected = statistics(qwen("int8")[0])
    model = accelerate_awq(qwen_with_outliers(), kv_cache_dtype="int8")
    torch.set_default_dtype(torch.bfloat16)
    try:
        torch.testing.assert_close(statistics(model), expected, rtol=0, atol=0)
    finally:
        torch.set_default_dtype(torch.float32)


def test_changed_weights_get_the_statistics_of_a_fresh_model():
    changed, ids = accelerate_awq(qwen_with_outliers(), kv_cache_dtype="int4"), prompt(40)
    bias = changed.model.layers[0].self_attn.k_proj.bias.data
    bias.neg_()
    logits_of(changed, ids)
    bias.neg_()
    assert torch.equal(logits_of(changed, ids), logits_of(qwen("int4")[0], ids))


@pytest.mark.parametrize("name", ["gpt_oss", "qwen3_5", "gemma4_text"])
def test_windows_hybrids_and_shared_keys(name):
    model = in_8_bits(name)
    assert 1e-5 < error_of(model, twin_of(model), prompt(70, 2)) < 0.05
    assert "KV cache     int8" in explain(model)


def test_it_is_recorded_and_replayed_as_on_a_gpu():
    expected = qwen("int4")[0].generate(prompt(20), **GREEDY)
    with simulated_graphs() as graphs:
        model = accelerate_awq(qwen_with_outliers(), kv_cache_dtype="int4")
        assert torch.equal(model.generate(prompt(20), **GREEDY), expected)
    assert graphs.recorded


def test_a_model_that_cannot_have_it_is_told_why_and_stays_exact():
    model = accelerate_awq(quantize(tiny("llama", head_dim=48), method="rtn"), kv_cache_dtype="int4")
    with pytest.warns(FallbackWarning, match="has no effect, because its heads have 48 channels"):
        assert_same_generation(model, twin_of(model), prompt(9))
    assert "no multiple of 32" in explain(model)
    assert 'kv_cache_dtype="int8" has no effect' in explain(accelerate_awq(model, kv_cache_dtype="int8", mode="eager"))


@pytest.mark.parametrize("given", ["fp8", 8, torch.int8, ["int8"]])
def test_an_unknown_dtype_is_refused(given):
    with pytest.raises(ValueError, match='Pass "int8" or "int4"'):
        accelerate_awq(qwen("int8")[0], kv_cache_dtype=given)


def test_an_assistant_drafts_from_the_target_s_rounded_cache():
    model = in_8_bits("gemma4_text")
    expected = model.generate(prompt(9), **GREEDY)
    with always_drafting():
        assert torch.equal(model.generate(prompt(9), **GREEDY, assistant_model=assistant_for(model)), expected)
    assert engine_of(model).stats().acceptance["Gemma4AssistantForCausalLM"].num_drafted


def test_the_benchmark_counts_the_rounded_bytes():
    model = qwen("int4")[0]
    model.generate(prompt(9), **GREEDY)
    assert step_bytes(model, 1, 1001) - step_bytes(model, 1, 1) == 1000 * 160
