"""A family is a row: it must decode as its twin does, in one graph, with these fusions in each layer."""

import pytest
import torch
import transformers
from packaging.version import Version

from accelerate_awq import accelerate_awq, load, quantize
from accelerate_awq.custom_ops.notices import FallbackWarning
from support.models import assert_same_generation, prompt, summary, tally, tiny, twin_of

FIVE = {"norm_linears": 1, "rotary_attention": 1, "linear_residual": 2, "norm_gated": 1}
NORMED_OUTPUTS = {"norm_linears": 1, "rotary_attention": 1, "norm_gated": 1, "awq_matmul": 2, "rms_norm": 2}
WINDOW = {"head_dim": 32, "sliding_window": 6}

FAMILIES = {
    "llama": ({"attention_bias": True, "mlp_bias": True}, FIVE),
    "qwen3": ({"head_dim": 48}, FIVE),
    "phi3": ({"sliding_window": 6}, FIVE),
    "phi3 with a partial rotary": ({"partial_rotary_factor": 0.75}, FIVE),
    "gemma": ({"head_dim": 32}, FIVE),
    "gemma2": (WINDOW | {"attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 24}, NORMED_OUTPUTS),
    "gemma3_text": (WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}, NORMED_OUTPUTS),
    "olmo2": ({}, NORMED_OUTPUTS | {"rms_norm": 4}),
    "granite": (
        {"residual_multiplier": 0.5},
        {"norm_linears": 1, "rotary_attention": 1, "norm_gated": 1, "awq_matmul": 2},
    ),
    "cohere": ({"logit_scale": 1.0}, FIVE),
    "starcoder2": ({}, {"norm_linears": 1, "rotary_attention": 1, "linear_residual": 2, "awq_matmul": 1}),
    "gpt_neox": ({}, {"rotary_attention": 1, "linear_residual": 1, "awq_matmul": 3}),
}


@pytest.mark.parametrize("row", FAMILIES)
def test_family(tmp_path, row):
    changes, per_layer = FAMILIES[row]
    quantize(tiny(row.split()[0], **changes), method="rtn").save_pretrained(tmp_path)
    model = load(tmp_path, attn_implementation="eager", device_map="cpu")
    assert_same_generation(model, twin_of(model), prompt(9))
    assert tally(model) == (15, {})
    expected = {op: 2 * count for op, count in per_layer.items()}
    expected["norm_linears"] = expected.get("norm_linears", 0) + 1  # the head
    assert summary(model).ops == expected
    assert not summary(model).without_kernel


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_an_unquantised_model_gets_the_same_graph_and_keeps_its_weights(dtype):
    model = tiny("qwen2").to(dtype)
    twin, weights = twin_of(model), [(weight, weight.data_ptr()) for weight in model.parameters()]
    steps = 16 if dtype == torch.float32 else 2
    assert_same_generation(accelerate_awq(model), twin, prompt(9), 2e-3 if steps > 2 else 0.15, max_new_tokens=steps)
    assert summary(model).ops == {op: 2 * count for op, count in FIVE.items()} | {"norm_linears": 3}
    for (weight, address), now, stock in zip(weights, model.parameters(), twin.parameters(), strict=True):
        assert now is weight
        assert now.data_ptr() == address
        assert torch.equal(now, stock)


def test_phi3_switches_to_its_long_rotary_in_mid_answer():
    factors = {"short_factor": [1.0] * 16, "long_factor": [4.0] * 16}
    rope = {"rope_type": "longrope", "rope_theta": 10_000.0, "original_max_position_embeddings": 16, **factors}
    model = tiny("phi3", rope_parameters=rope, max_position_embeddings=64, original_max_position_embeddings=16)
    twin = twin_of(model)
    accelerate_awq(model)
    if Version(transformers.__version__) < Version("5.18"):  # there the switch is a branch on a tensor's value
        with pytest.warns(FallbackWarning, match="Data-dependent branching"):
            model.generate(prompt(4), max_new_tokens=2)
    for length in (9, 30, 4):
        assert_same_generation(model, twin, prompt(length))
