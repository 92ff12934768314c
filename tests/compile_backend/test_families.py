"""A family is a row: it must decode as its twin does, in one graph, with these fusions in each layer."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from accelerate_awq import accelerate_awq, explain, load, quantize
from accelerate_awq.model_patches.hf_compat import CACHE_ARGUMENT
from accelerate_awq.model_patches.layers.linear import ScaledActivation, awq_layers
from support.families import FACTORS, FAMILIES, FIVE, tiny_of
from support.models import (
    assert_same_generation,
    edit_tensors,
    engine_of,
    prompt,
    summary,
    tally,
    tiny,
    tiny_vision_model,
    twin_of,
    warns_once,
)


@pytest.mark.parametrize("row", FAMILIES)
def test_family(tmp_path, row):
    per_layer = FAMILIES[row][1]
    quantize(tiny_of(row), method="rtn").save_pretrained(tmp_path)
    has_activation_scales = row in ("starcoder2", "gpt_neox", "falcon")
    with edit_tensors(tmp_path) as tensors:
        for name in [name for name in tensors if name.endswith(("c_fc.scales", "dense_h_to_4h.scales"))]:
            tensors[name.rsplit(".", 2)[0] + ".act.scales"] = torch.rand(tensors[name].shape[1]) + 0.5
    model = load(tmp_path, attn_implementation="eager", device_map="cpu")
    assert_same_generation(model, twin_of(model), prompt(9))
    assert tally(model) == (15, {})
    assert sum(isinstance(module, ScaledActivation) for module in model.modules()) == 2 * has_activation_scales
    if engine_of(model)._model.own_attention_reason:  # as in older transformers
        assert row == "falcon"
        per_layer = {"rotary" if op == "paged_attention" else op: count for op, count in per_layer.items()}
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
    rope = {"rope_type": "longrope", "rope_theta": 10_000.0, "original_max_position_embeddings": 16, **FACTORS}
    model = tiny("phi3", rope_parameters=rope, max_position_embeddings=64, original_max_position_embeddings=16)
    twin = twin_of(model)
    accelerate_awq(model)
    with warns_once(model, "starts its cache afresh"):
        for length in (9, 30, 4):
            assert_same_generation(model, twin, prompt(length))
    restarts = 1 if CACHE_ARGUMENT == "cache" else 3  # older transformers drops the cache in every later step too
    assert tally(model) == (15 - restarts, {"the model starts its cache afresh": restarts})


def test_a_soft_cap_that_the_twin_s_attention_leaves_out_is_left_out(monkeypatch):
    def without_soft_cap(*arguments, softcap=None, **options):
        """As in older transformers, where sdpa is also the default. Newer ones refuse a soft cap."""
        return sdpa_attention_forward(*arguments, **options)

    monkeypatch.setitem(ALL_ATTENTION_FUNCTIONS, "sdpa", without_soft_cap)
    model = tiny_of("gemma2")
    capped = model(prompt(9)).logits
    model.config._attn_implementation = "sdpa"
    assert not torch.allclose(model(prompt(9)).logits, capped, atol=0.01)
    assert_same_generation(accelerate_awq(model), twin_of(model), prompt(9))
    assert tally(model) == (15, {})


def test_a_vision_language_model_answers_an_image_prompt(tmp_path):
    quantize(tiny_vision_model(), method="rtn").save_pretrained(tmp_path)
    model = load(tmp_path, device_map="cpu")
    assert len(awq_layers(model)) == 14
    assert not awq_layers(model.model.visual)
    ids = torch.tensor([[5, 252, 250, 250, 250, 250, 253, 7, 8]])
    picture = {"image_grid_thw": torch.tensor([[1, 4, 4]]), "mm_token_type_ids": (ids == 250).int()}
    twin = twin_of(model)
    answers = [
        assert_same_generation(model, twin, ids, pixel_values=torch.randn(16, 24), **picture).logits[-1]
        for _ in range(2)
    ]
    assert tally(model) == (15, {})
    assert not torch.allclose(*answers, atol=0.01)
    assert summary(model).ops == {op: 2 * count for op, count in FIVE.items()} | {"norm_linears": 3}
    assert_same_generation(model, twin, ids[:, -2:])
    assert tally(model) == (15, {})


@pytest.mark.parametrize(
    ("family", "changes", "own_attention"),
    [("stablelm", {}, False), ("falcon", {"alibi": True}, True), ("bloom", {}, True)],
)
def test_another_architecture_still_gets_our_layers_and_a_compiled_step(family, changes, own_attention):
    model = accelerate_awq(quantize(tiny(family, **changes), method="rtn"))
    mask = (torch.arange(9) >= torch.tensor([[0], [3]])).long()
    assert_same_generation(model, twin_of(model), prompt(9, 2), attention_mask=mask)
    assert tally(model) == (15, {})
    assert summary(model).ops["linear_residual"] + summary(model).ops["awq_matmul"] >= 4
    assert bool(engine_of(model)._model.own_attention_reason) == own_attention


def test_a_model_with_another_kind_of_cache_runs_eagerly_and_says_so():
    config = AutoConfig.for_model("rwkv", hidden_size=64, num_hidden_layers=2, vocab_size=256, eos_token_id=None)
    model = AutoModelForCausalLM.from_config(config).eval()
    with warns_once(accelerate_awq(model), "the decode step is eager"):
        assert_same_generation(model, twin_of(model), prompt(5))
    assert tally(model)[0] == 0
    assert "the decode step is eager, because" in explain(model)
