"""GPTQ checkpoints, models that another package loaded, and configs as people edit them."""

import copy
import json
import shutil
import sys
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from transformers import AutoModelForCausalLM, pipeline
from transformers.quantizers import AutoQuantizationConfig

from accelerate_awq import accelerate_awq, explain, load
from accelerate_awq.custom_ops.runtime.notices import FallbackWarning
from accelerate_awq.model_patches.errors import CheckpointError
from accelerate_awq.model_patches.layers.linear import awq_layers
from accelerate_awq.model_patches.loading import configs
from support.models import (
    GPTQ_SAMPLES,
    GREEDY,
    Sample,
    edit_config,
    edit_tensors,
    number_tokenizer,
    tally,
    tiny,
    twin_of,
)
from support.processes import run_command


def opened(folder):
    return load(folder, dtype=torch.float32, device_map="cpu")


@pytest.mark.parametrize("name", GPTQ_SAMPLES)
def test_gptq_loads_decodes_on_the_graph_and_saves(tmp_path, name):
    sample = Sample(name)
    assert sample.error(sample.model) < 0.002
    assert sample.continues(sample.model)
    assert tally(sample.model) == (15, {})
    sample.model.save_pretrained(tmp_path)
    method = json.loads((tmp_path / "config.json").read_text())["quantization_config"]["quant_method"]
    assert method == ("gptq" if "desc-act" in name else "awq")
    assert sample.error(opened(tmp_path)) < 0.002
    if method == "gptq":
        torch.testing.assert_close(
            *(load_file(f / "model.safetensors") for f in (tmp_path, sample.path)), check_dtype=False
        )


def test_gptq_as_auto_gptq_wrote_it(tmp_path):
    sample = Sample("llama-gptq")
    folder = sample.copy_to(tmp_path)
    with edit_config(folder) as config:
        del config["quantization_config"]
    (folder / "quantize_config.json").write_text('{"bits": 4, "group_size": 64, "desc_act": false, "sym": true}')
    with edit_tensors(folder) as tensors:
        tensors |= {n.replace("scales", "bias"): t[0] * 0 for n, t in tensors.items() if n.endswith("scales")}
    assert sample.error(opened(folder)) < 0.002


def test_outside_load_gptq_stays_with_its_stock_loader():
    config = Sample("llama-gptq").model.config
    stock = AutoQuantizationConfig.from_dict({"quant_method": "gptq", "bits": 4})
    assert type(stock).__module__.startswith("transformers")
    assert isinstance(config.quantization_config, configs.AwqConfig)
    assert configs.read_gptq({"bits": 8}) is None


def test_pipeline_opens_a_folder_and_its_model_is_accelerated_in_place(tmp_path, qwen):
    folder = qwen.copy_to(tmp_path)
    pipe = pipeline(
        "text-generation", model=str(folder), tokenizer=number_tokenizer(512), dtype=torch.float32, device="cpu"
    )
    accelerate_awq(pipe.model)
    [answer] = pipe(" ".join(map(str, qwen.input_ids[0].tolist())), return_tensors=True, **GREEDY)
    assert answer["generated_token_ids"][-16:] == qwen.greedy[0].tolist()
    assert tally(pipe.model) == (15, {})


def loaded_by_another_package(sample):
    """Layers that are not ours and compute the same, under the checkpoint's config."""
    model = twin_of(sample.model)
    model.config.quantization_config = copy.deepcopy(sample.model.config.quantization_config)
    model.is_quantized = True
    return model


def test_another_package_s_layers_are_taken_over(qwen):
    model = accelerate_awq(loaded_by_another_package(qwen))
    assert len(awq_layers(model)) == 14
    assert qwen.continues(model)
    assert explain(model).endswith("fallbacks    none")


def loaded_by_compressed_tensors(sample, status):
    """As version 0.21 leaves a model: "compressed" until its first call, and then "decompressed"."""
    model = loaded_by_another_package(sample)
    stored = json.loads((sample.path / "config.json").read_text())["quantization_config"]
    model.config.quantization_config = stored | {"quantization_status": status}
    if status == "compressed":
        for key, tensor in load_file(sample.path / "model.safetensors").items():
            path, _, name = key.rpartition(".")
            if name.startswith("weight_"):
                model.get_submodule(path).register_parameter(name, nn.Parameter(tensor, requires_grad=False))
            if name == "weight_packed":
                del model.get_submodule(path).weight
        model.ct_decompress_hook = model.register_forward_pre_hook(lambda *_: pytest.fail("It would unpack our layers"))
    return model


def test_compressed_tensors_is_taken_over_while_it_is_packed():
    sample = Sample("llama-compressed-sym")
    model = accelerate_awq(loaded_by_compressed_tensors(sample, "compressed"), mode="eager")
    assert len(awq_layers(model)) == 14
    assert sample.error(model) < 0.002


@pytest.mark.parametrize("name", ["weight_packed", "weight_scale"])
def test_packed_tensors_that_differ_from_the_files_are_left_alone(name):
    model = loaded_by_compressed_tensors(Sample("llama-compressed-sym"), "compressed")
    getattr(model.model.layers[1].mlp.up_proj, name)[3, 1] += 1
    with pytest.warns(FallbackWarning, match="up_proj differs"):
        accelerate_awq(model, mode="eager")
    assert not awq_layers(model)
    assert hasattr(model, "ct_decompress_hook")


@pytest.mark.parametrize(("offload_device", "is_idle"), [("cpu", True), ("disk", False)])
def test_after_it_has_unpacked_itself_it_is_taken_over_without_idle_offloading(monkeypatch, offload_device, is_idle):
    class OffloadCache(dict):
        onload_device = torch.device("cpu")

    sample = Sample("llama-compressed-sym")
    model = loaded_by_compressed_tensors(sample, "decompressed")
    for module in model.modules():
        module._parameters = OffloadCache(module._parameters)
        module._parameters.offload_device = offload_device
    undone = []
    monkeypatch.setitem(sys.modules, "compressed_tensors.offload", SimpleNamespace(remove_dispatch=undone.append))
    assert len(awq_layers(accelerate_awq(model, mode="eager"))) == 14
    assert undone == ([model] if is_idle else [])
    assert sample.error(model) < 0.002


def test_scales_that_another_package_has_set_are_not_taken_for_random_weights(tmp_path):
    tiny("llama", initializer_range=0.02).save_pretrained(tmp_path)
    model = AutoModelForCausalLM.from_pretrained(tmp_path)
    layer = model.model.layers[0].mlp.up_proj
    layer.weight_scale = nn.Parameter(torch.full((192, 2), 0.02))
    assert accelerate_awq(model, mode="eager") is model
    layer.weight_scale = nn.Parameter(torch.randn(192, 2) * 0.02)
    with pytest.raises(CheckpointError, match=r"weight_scale .* left them random"):
        accelerate_awq(model, mode="eager")


@pytest.mark.parametrize("change", ["a layer", "the folder"])
def test_they_are_left_alone_if_the_files_no_longer_vouch_for_them(qwen, tmp_path, change):
    model = loaded_by_another_package(qwen)
    if change == "a layer":
        model.model.layers[1].mlp.up_proj.weight.data.neg_()
    else:
        model.name_or_path = str(tmp_path / "gone")
    before = model(qwen.input_ids).logits
    with pytest.warns(FallbackWarning, match="up_proj differs" if change == "a layer" else "is not a folder"):
        accelerate_awq(model, mode="eager")
    assert not awq_layers(model)
    assert torch.equal(model(qwen.input_ids).logits, before)
    assert "stay those of the package that loaded them" in explain(model)


def shouting(settings):
    """Every word in capitals, and every number and truth value in quotes."""
    if isinstance(settings, dict):
        return {key: shouting(value) for key, value in settings.items()}
    return settings if settings is None or isinstance(settings, list) else str(settings).upper()


@pytest.mark.parametrize("name", ["qwen2-gemv", "qwen3-compressed-asym", "llama-gptq-v2"])
def test_an_edited_config_in_an_oddly_named_folder_loads_the_same(tmp_path, name):
    sample = Sample(name)
    folder = shutil.copytree(sample.path, tmp_path / "mon modèle (4 bits)")
    with edit_config(folder) as config:
        config["quantization_config"] = shouting(config["quantization_config"])
    (folder / "config.json").write_bytes(json.dumps(config, indent="\t").replace("\n", "\r\n").encode())
    assert sample.error(opened(folder)) < 0.002


def test_capitals_that_from_pretrained_skips_are_not_run_as_random_weights(tmp_path, qwen):
    with edit_config(folder := qwen.copy_to(tmp_path)) as config:
        config["quantization_config"]["quant_method"] = "AWQ"
    with pytest.raises(CheckpointError, match="left those layers random"):
        accelerate_awq(AutoModelForCausalLM.from_pretrained(folder))


@pytest.mark.parametrize("file", ["config.json", "generation_config.json"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_byte_order_mark_changes_nothing(tmp_path, qwen, file, encoding):
    path = qwen.copy_to(tmp_path) / file
    path.write_text(path.read_text(), encoding=encoding)
    assert run_command("convert", path.parent, tmp_path / "gemm") == 0
    for model in (opened(path.parent), AutoModelForCausalLM.from_pretrained(tmp_path / "gemm", dtype=torch.float32)):
        assert qwen.error(model) < 0.002
        assert model.generation_config.to_diff_dict() == qwen.model.generation_config.to_diff_dict()


def test_a_size_in_quotes_is_named(tmp_path, qwen):
    with edit_config(folder := qwen.copy_to(tmp_path)) as config:
        config["hidden_size"] = str(config["hidden_size"])
    with pytest.raises(CheckpointError, match=r"config\.json .* not valid.*hidden_size"):
        load(folder)
