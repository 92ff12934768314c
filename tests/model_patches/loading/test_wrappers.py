"""Multimodal models keep their towers, and what we write says so in the way that vLLM reads."""

import copy
import json

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM
from transformers.quantizers.quantizers_utils import should_convert_module

from accelerate_awq import load, quantize
from accelerate_awq.model_patches.layers.experts import AwqExperts
from accelerate_awq.model_patches.layers.linear import awq_layers
from support.families import tiny_of
from support.models import edit_tensors, number_texts, number_tokenizer, prompt, tiny, twin_of
from support.processes import run_command
from support.writers import WRAPPERS, Packing, tiny_wrapper, write_checkpoint


def logits(model):
    with torch.no_grad():
        return model(prompt(32, 4, seed=5) % 200).logits


def of_the_tower(folder):
    return {key: tensor for key, tensor in load_file(folder / "model.safetensors").items() if "vis" in key}


def left_out(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]["modules_to_not_convert"]


def assert_vllm_can_tell_the_layers_apart(folder):
    """It leaves a layer unquantised if a listed name is a substring of its own."""
    for key, tensor in load_file(folder / "model.safetensors").items():
        path, _, leaf = key.rpartition(".")
        if leaf == "qweight" or (leaf == "weight" and tensor.ndim == 2 and "embed" not in key and "head" not in key):
            assert any(name in path for name in left_out(folder)) == (leaf == "weight"), key


@pytest.mark.parametrize("family", WRAPPERS)
def test_quantising_and_loading_keep_the_tower(tmp_path, family):
    (original := tiny_wrapper(family)).save_pretrained(source := tmp_path / "source")
    (source / "preprocessor_config.json").write_text('{"size": 16}')
    folder = tmp_path / "awq"
    assert run_command("quantize", source, folder, "--method", "rtn") == 0
    assert not (folder / "tokenizer.json").exists()  # the source has none, and transformers would make one up
    assert of_the_tower(folder)
    torch.testing.assert_close(of_the_tower(folder), of_the_tower(source), atol=0, rtol=0)
    assert json.loads((folder / "preprocessor_config.json").read_text()) == {"size": 16}
    assert_vllm_can_tell_the_layers_apart(folder)

    model = load(folder, device_map="cpu", mode="eager")
    assert type(model) is type(original)
    torch.testing.assert_close(logits(model), logits(quantize(original, method="rtn")), atol=1e-3, rtol=0)
    linears = (path for path, module in model.named_modules() if isinstance(module, torch.nn.Linear))
    converted = {path for path in linears if should_convert_module(path, [*left_out(folder), "lm_head"])}
    assert converted == awq_layers(model).keys()
    assert run_command("convert", folder, tmp_path / "again") == 0
    assert set(left_out(tmp_path / "again")) == set(left_out(folder))


def gpt_oss():
    return tiny("gpt_oss", num_local_experts=4, num_experts_per_tok=2, head_dim=32, intermediate_size=64)


@pytest.mark.parametrize("family", ["gemma4", "qwen3_5", "llama4", "mllama", "gpt_oss"])
def test_calibrating_beats_rounding(family):
    original = gpt_oss() if family == "gpt_oss" else tiny_wrapper(family)
    texts = [" ".join(str(int(word) % 200) for word in text.split()) for text in number_texts(16)]
    ours = quantize(copy.deepcopy(original), number_tokenizer(), calibration=texts)
    plain = quantize(copy.deepcopy(original), method="rtn")
    assert awq_layers(ours).keys() == awq_layers(plain).keys()
    assert sum(isinstance(module, AwqExperts) for module in ours.modules()) == 2 * (family in ("llama4", "gpt_oss"))
    errors = [(logits(model) - logits(original)).square().mean() for model in (ours, plain)]
    assert errors[0] < errors[1]
    torch.testing.assert_close(logits(ours), logits(twin_of(ours)), atol=2e-3, rtol=0)


def test_the_text_half_loads_by_itself(tmp_path):
    twin = write_checkpoint(tiny_wrapper("llama4"), tmp_path, Packing("symmetric"))
    torch.testing.assert_close(logits(AutoModelForCausalLM.from_pretrained(tmp_path)), logits(twin), atol=2e-3, rtol=0)
    with edit_tensors(tmp_path) as tensors:
        for key in [key for key in tensors if not key.startswith("language_model")]:
            del tensors[key]
    with pytest.warns(UserWarning, match="Only the text half.*lacks vision_model"):
        model = load(tmp_path, device_map="cpu")
    torch.testing.assert_close(logits(model), logits(twin), atol=2e-3, rtol=0)


def test_a_router_is_listed_under_its_name_in_the_files(tmp_path):
    quantize(tiny_of("mixtral"), method="rtn").save_pretrained(tmp_path)
    assert "model.layers.1.block_sparse_moe.gate" in left_out(tmp_path)
    assert_vllm_can_tell_the_layers_apart(tmp_path)


def test_experts_that_stay_unquantised_are_named():
    model = tiny("mixtral", num_local_experts=4, intermediate_size=72)
    with pytest.warns(UserWarning, match=r"experts in model.layers.0.mlp.experts, .* stay unquantised"):
        quantize(model, method="rtn")
    assert "model.layers.0.mlp.experts" in model.config.quantization_config.modules_to_not_convert
    assert type(model.model.layers[0].mlp.experts).__name__ == "MixtralExperts"


def test_a_group_size_that_vllm_cannot_run_is_named_by_all_that_write(tmp_path):
    message = "vLLM runs .* not at 16"
    with pytest.warns(UserWarning, match=message):
        model = quantize(tiny("llama"), method="rtn", group_size=16)
    with pytest.warns(UserWarning, match=message):
        model.save_pretrained(tmp_path / "a")
    with pytest.warns(UserWarning, match=message):
        assert run_command("convert", tmp_path / "a", tmp_path / "b") == 0
