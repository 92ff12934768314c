import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM

from accelerate_awq import accelerate_awq, explain, quantize
from accelerate_awq.model_patches.layers.linear import awq_layers
from accelerate_awq.model_patches.quantize.rounding import round_to_nearest
from support.models import assert_same_generation, number_texts, number_tokenizer, prompt, tally, tiny, twin_of


@given(seed=st.integers(0, 99), size=st.sampled_from([0, 1e-9, 1e-3, 1, 100]), shift=st.sampled_from([0, 5, -5]))
def test_rounding_is_off_by_at_most_half_a_step(seed, size, shift):
    weight = (torch.randn(8, 128, generator=torch.Generator().manual_seed(seed)) + shift) * size
    rounded = round_to_nearest(weight, 32)
    steps = rounded.scales.float().T.repeat_interleave(32, dim=1)
    assert ((rounded.dequantize() - weight).abs() <= 0.52 * steps).all()
    assert (steps <= (weight.abs().max() * 2 / 15 * 1.001).clamp(min=1e-7)).all()


@pytest.mark.parametrize(
    ("inner", "asked", "used"), [(256, None, 128), (192, None, 64), (160, None, 32), (192, 32, 32), (200, -1, -1)]
)
def test_the_group_size_fits_the_model_and_survives_saving(tmp_path, inner, asked, used):
    model = tiny("qwen2", intermediate_size=inner)
    assert quantize(model, method="rtn", group_size=asked) is model
    assert len(awq_layers(model)) == 14
    model.save_pretrained(tmp_path)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="eager")
    assert loaded.config.quantization_config.group_size == used
    with torch.no_grad():
        assert torch.equal(loaded(prompt(5)).logits, model(prompt(5)).logits)


def test_a_layer_that_fits_no_group_stays_as_it_is_and_is_listed():
    model = quantize(tiny("llama", intermediate_size=200), method="rtn")
    assert len(awq_layers(model)) == 12
    assert "model.layers.0.mlp.down_proj" in explain(model)


def test_quantising_after_generating_is_noticed():
    model = accelerate_awq(tiny("llama"))
    model.generate(prompt(4), max_new_tokens=3)
    quantize(model, method="rtn")
    assert_same_generation(model, twin_of(model), prompt(4))
    assert tally(model) == (15, {})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "Pass the model's tokenizer"),
        ({"method": "gptq"}, "'gptq' is unknown"),
        ({"method": "rtn", "calibration": ["5 6"]}, "does not calibrate"),
        ({"method": "rtn", "group_size": 128}, "192 inputs of model.layers.0.mlp.down_proj. Use 64"),
        ({"method": "rtn", "group_size": 0}, "group size is 0"),
        ({"method": "rtn"}, "model.layers.1.mlp.down_proj holds NaN"),
    ],
)
def test_a_refusal_leaves_the_model_as_it_was(options, message):
    model = tiny("llama")
    model.model.layers[1].mlp.down_proj.weight.data[0, 0] = torch.nan
    with pytest.raises(ValueError, match=message):
        quantize(model, **options)
    assert not awq_layers(model)
    assert not hasattr(model.config, "quantization_config")


def test_quantising_twice_is_refused(qwen):
    with pytest.raises(ValueError, match="already quantised"):
        quantize(qwen.model, method="rtn")


@pytest.mark.parametrize("method", ["rtn", "awq"])
def test_gpt_2_s_transposed_layers_are_quantised_too(tmp_path, method):
    original, texts = tiny("gpt2"), number_texts(8) if method == "awq" else None
    model = quantize(tiny("gpt2"), number_tokenizer(), method=method, calibration=texts)
    assert len(awq_layers(model)) == 8
    model.save_pretrained(tmp_path)
    with torch.no_grad():
        logits, expected = model(prompt(9)).logits, original(prompt(9)).logits
        assert (logits - expected).norm() < 0.4 * expected.norm()
        for other in (twin_of(model), AutoModelForCausalLM.from_pretrained(tmp_path)):
            torch.testing.assert_close(other(prompt(9)).logits, logits, atol=2e-3, rtol=0)
