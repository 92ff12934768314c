"""Mixtures of experts stay packed, and only the chosen ones are read."""

import copy

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from accelerate_awq import explain, load, quantize
from accelerate_awq.custom_ops.devices import Device
from accelerate_awq.model_patches.errors import CheckpointError
from accelerate_awq.model_patches.formats import ASYMMETRIC, GEMM, Geometry
from accelerate_awq.model_patches.layers.experts import AwqExperts
from accelerate_awq.model_patches.quantize.rounding import round_to_nearest
from support.devices import registered
from support.families import tiny_of
from support.models import assert_same_generation, edit_config, edit_tensors, prompt, tiny, twin_of, warns_once

NAMES = {"mixtral": "block_sparse_moe.experts.3.w2", "qwen3_moe": "mlp.experts.3.down_proj"}


@pytest.fixture(params=NAMES)
def saved(request, tmp_path):
    model = quantize(tiny_of(request.param), method="rtn", group_size=32)
    model.save_pretrained(tmp_path)
    return model, tmp_path, f"model.layers.1.{NAMES[request.param]}"


def logits(model):
    return model(prompt(7, 2)).logits


def test_each_expert_keeps_its_own_weights():
    original = tiny_of("mixtral")
    twin = twin_of(quantize(copy.deepcopy(original), method="rtn", group_size=32))
    for name, weights in original.model.layers[1].mlp.experts.named_parameters():
        expected = torch.stack([round_to_nearest(weight, 32).dequantize() for weight in weights])
        assert torch.equal(twin.model.layers[1].mlp.experts.get_parameter(name), expected)


def test_they_are_saved_under_the_published_names_and_load_packed(saved):
    model, folder, name = saved
    assert f"{name}.qweight" in load_file(folder / "model.safetensors")
    loaded = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    assert isinstance(loaded.model.layers[1].mlp.experts, AwqExperts)
    assert torch.equal(logits(loaded), logits(model))
    assert loaded.get_memory_footprint() < 0.4 * twin_of(loaded).get_memory_footprint()
    loaded.save_pretrained(folder / "again")
    torch.testing.assert_close(*(load_file(each / "model.safetensors") for each in (folder, folder / "again")))
    loaded.model.layers[1].mlp.experts.down.words.zero_()
    loaded.load_state_dict(model.state_dict())
    assert torch.equal(logits(loaded), logits(model))
    assert "2 blocks in 4 bits" in explain(loaded)


def test_experts_in_compressed_tensors(saved):
    model, folder, _ = saved
    with edit_tensors(folder) as tensors:
        for path in [name.removesuffix("qweight") for name in tensors if name.endswith("qweight")]:
            parts = {name: tensors.pop(path + name) for name in ("qweight", "qzeros", "scales")}
            weight = GEMM.read(parts, Geometry(len(parts["qweight"]), parts["scales"].shape[1], 32))
            tensors |= {path + name: tensor for name, tensor in ASYMMETRIC.write(weight).items()}
    with edit_config(folder) as config:
        groups = {"all": {"weights": {"num_bits": 4, "group_size": 32, "symmetric": False}}}
        settings = {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": groups}
        config["quantization_config"] = settings
    assert torch.equal(logits(load(folder, attn_implementation="eager", device_map="cpu")), logits(model))


def test_a_missing_expert_is_named(saved):
    _, folder, name = saved
    with edit_tensors(folder) as tensors:
        for leaf in ("qweight", "qzeros", "scales"):
            del tensors[f"{name}.{leaf}"]
    with pytest.raises(CheckpointError, match=rf"lacks model.layers.1.mlp.experts.3.{name.rpartition('.')[2]}"):
        load(folder)


def test_experts_under_other_names_are_refused_and_not_left_random(tmp_path):
    quantize(tiny("gpt_oss", num_local_experts=4, head_dim=32), method="rtn").save_pretrained(tmp_path)
    with edit_tensors(tmp_path) as tensors:
        tensors |= {key.replace(".experts.", ".experts.list."): tensors.pop(key) for key in list(tensors)}
    with pytest.raises(CheckpointError, match="quantised experts"):
        load(tmp_path)


def test_offloaded_experts_run_one_by_one(saved):
    model, folder, _ = saved
    places = dict.fromkeys(["model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head"], "cpu")
    offloaded = load(folder, device_map=places | {"model.layers.1": "disk"}, offload_folder=folder / "offload")
    with warns_once(offloaded, "offloaded by a device_map"):
        assert_same_generation(offloaded, twin_of(model), prompt(5), max_new_tokens=3)
    assert "experts run one by one" in explain(offloaded)


def test_the_gradient_passes_through_them_and_another_layout_gives_the_same():
    model = quantize(tiny_of("qwen3_moe"), method="rtn")
    twin = twin_of(model)
    with registered(Device("references", claims=lambda _: True)):
        for each in (model, twin):
            logits(each).square().mean().backward()
        assert model.model.layers[0].mlp.experts.down.layout == "rows"
    torch.testing.assert_close(*(each.model.embed_tokens.weight.grad for each in (model, twin)), atol=1e-5, rtol=1e-3)
    with torch.no_grad():
        torch.testing.assert_close(logits(model), logits(twin), atol=1e-4, rtol=0)
