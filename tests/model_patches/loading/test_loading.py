import gc
import json
import sys
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModel, AutoModelForCausalLM, AwqConfig
from transformers.quantizers import AutoHfQuantizer, AutoQuantizationConfig

from accelerate_awq import explain, load, quantize
from accelerate_awq.custom_ops.runtime.notices import FallbackWarning
from accelerate_awq.custom_ops.weights.packing import unpack_nibbles
from accelerate_awq.model_patches import hf_compat
from accelerate_awq.model_patches.layers.linear import awq_layers
from accelerate_awq.model_patches.loading.quantizer import Quantizer
from support.models import SAMPLES, Sample, edit_config, edit_tensors, prompt, tiny, warns_once


def from_pretrained(folder, **options):
    return AutoModelForCausalLM.from_pretrained(folder, **{"dtype": torch.float32} | options)


def logits(model):
    with torch.no_grad():
        return model(prompt(8)).logits


@pytest.mark.parametrize(
    ("name", "changes", "dropped"),
    [
        ("qwen2-gemm", {"version": "GEMM"}, []),
        ("qwen2-gemm", {}, ["version", "modules_to_not_convert", "zero_point"]),
        ("qwen2-gemm", {"version": None, "backend": "autoawq", "zero_point": False}, []),
        ("qwen2-gemm", {"backend": "llm-awq", "version": "gemv"}, []),
        ("qwen2-gemm", {"backend": "a-new-kernel", "sym": True, "desc_act": False, "do_fuse": False}, []),
        ("qwen2-gemm", {"modules_to_not_convert": ["mlp.gate", "lm_head"]}, []),
        ("qwen2-gemm", {"w_bit": 4, "q_group_size": 128}, ["bits", "group_size"]),
        ("qwen2-gemv", {"format": "gemv"}, ["version"]),
        ("qwen2-gemv", {"format": "gemm"}, []),
        ("qwen2-gemv", {"checkpoint_format": "gemv"}, ["version"]),
        ("qwen2-gemv", {"format": "llm-awq"}, ["version"]),
        ("qwen2-gemv-fast", {"backend": "llm-awq", "version": "gemv"}, []),
        ("qwen2-gemv-fast", {"version": "gemm"}, []),
        ("llama-compressed-sym", {}, ["sparsity_config", "transform_config", "kv_cache_scheme", "version"]),
    ],
)
def test_every_spelling_of_the_config(tmp_path, name, changes, dropped):
    sample = Sample(name)
    folder = sample.copy_to(tmp_path)
    with edit_config(folder) as config:
        merged = config["quantization_config"] | changes
        config["quantization_config"] = {key: value for key, value in merged.items() if key not in dropped}
    assert sample.error(from_pretrained(folder)) < (0.02 if "fast" in name else 0.002)


def test_llm_awq_s_name_for_the_offsets(tmp_path, qwen):
    folder = Sample("qwen2-gemv-fast").copy_to(tmp_path)
    with edit_tensors(folder) as tensors:
        for name in [name for name in tensors if name.endswith("qzeros")]:
            tensors[name.replace("qzeros", "scaled_zeros")] = tensors.pop(name).bfloat16()
    assert qwen.error(from_pretrained(folder)) < 0.002


def test_zero_points_that_old_compressed_tensors_left_unpacked(tmp_path):
    sample = Sample("qwen3-compressed-asym")
    folder = sample.copy_to(tmp_path)
    with edit_tensors(folder) as tensors:
        for name in [name for name in tensors if name.endswith("zero_point")]:
            tensors[name] = unpack_nibbles(tensors[name], 8 * len(tensors[name])).to(torch.int8) - 8
    assert sample.error(from_pretrained(folder)) < 0.002


def test_shards_that_split_a_layer(tmp_path, qwen):
    folder = qwen.copy_to(tmp_path)
    tensors = load_file(qwen.path / "model.safetensors")
    (folder / "model.safetensors").unlink()
    files = {name: f"model-0000{1 + index % 2}-of-00002.safetensors" for index, name in enumerate(sorted(tensors))}
    for file in set(files.values()):
        save_file({name: tensors[name] for name in files if files[name] == file}, folder / file, {"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    assert qwen.error(load(folder, dtype=torch.float32)) < 0.002


def test_pickled_weights(tmp_path, qwen):
    folder = qwen.copy_to(tmp_path)
    torch.save(load_file(qwen.path / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    assert qwen.error(load(folder, dtype=torch.float32)) < 0.002


@pytest.mark.parametrize("both", [False, True])
def test_tied_embeddings_stored_as_the_head(tmp_path, qwen, both):
    folder = qwen.copy_to(tmp_path)
    with edit_tensors(folder) as tensors:
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
        if not both:
            del tensors["model.embed_tokens.weight"]
    model = from_pretrained(folder)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert qwen.error(model) < 0.002


def test_the_files_decide_which_layers_are_quantised(tmp_path, qwen):
    folder, path = qwen.copy_to(tmp_path), "model.layers.0.self_attn.k_proj"
    with edit_tensors(folder) as tensors:
        for name in ("qweight", "qzeros", "scales"):
            del tensors[f"{path}.{name}"]
        tensors[f"{path}.weight"] = qwen.twin.get_submodule(path).weight.detach()
    model = load(folder, dtype=torch.float32)
    assert qwen.continues(model)
    assert path in explain(model)
    assert model.config.quantization_config.modules_to_not_convert == [path]


def test_activation_scales_are_applied_and_saved(tmp_path):
    model = quantize(tiny("starcoder2"), method="rtn")
    model.save_pretrained(tmp_path / "first")
    scales = (torch.rand(192) + 0.5).half()
    with edit_tensors(tmp_path / "first") as tensors:
        tensors["model.layers.0.mlp.act.scales"] = scales
    model.model.layers[0].mlp.act.register_forward_hook(lambda _, __, output: output / scales)
    from_pretrained(tmp_path / "first").save_pretrained(tmp_path / "second")
    torch.testing.assert_close(logits(from_pretrained(tmp_path / "second")), logits(model), atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["qwen2-gemm", "llama-gemm-g64"])
def test_the_base_model_alone(name):
    sample = Sample(name)
    base = AutoModel.from_pretrained(sample.path, dtype=torch.float32)
    with torch.no_grad():
        assert torch.equal(base(sample.input_ids).last_hidden_state, sample.model.model(sample.input_ids)[0])


def test_a_quantization_config_from_the_caller_is_accepted(qwen):
    with pytest.warns(UserWarning, match="already has a `quantization_config`"):
        assert qwen.error(from_pretrained(qwen.path, quantization_config=AwqConfig())) < 0.002


def test_options_reach_a_folder_with_only_quant_config():
    model = Sample("llama-legacy-quant-config").load(attn_implementation="eager", rms_norm_eps=0.5)
    assert model.config._attn_implementation == "eager"
    assert model.model.norm.variance_epsilon == 0.5


def outcome(settings):
    try:
        return type(AutoHfQuantizer.from_config(AutoQuantizationConfig.from_dict(settings)))
    except (ImportError, ValueError) as error:
        return str(error)


def test_other_quantised_models_go_to_the_stock_loaders():
    assert "Invalid format 'marlin'" in outcome({"quant_method": "awq", "version": "marlin", "zero_point": False})
    settings = json.loads((Sample("llama-compressed-sym").path / "config.json").read_text())["quantization_config"]
    assert outcome(settings) is Quantizer
    group = settings["config_groups"]["group_0"]
    others = [
        {"config_groups": {"group_0": group | {"weights": group["weights"] | change}}}
        for change in ({"num_bits": 8}, {"type": "float"}, {"strategy": "block"})
    ]
    others += [{"config_groups": {"group_0": group | {"input_activations": group["weights"]}}}]
    for change in others:
        result = outcome(settings | change)
        assert "compressed-tensors" in result if isinstance(result, str) else "CompressedTensors" in result.__name__


def test_no_weight_is_held_twice(tmp_path):
    def live_bytes():
        gc.collect()
        tensors = [item for item in gc.get_objects() if type(item) in (torch.Tensor, torch.nn.Parameter)]
        real = [
            tensor.untyped_storage()
            for tensor in tensors
            if tensor.device.type == "cpu" and not torch._is_functional_tensor(tensor)
        ]
        return sum({storage._cdata: storage.nbytes() for storage in real}.values())

    quantize(tiny("llama", hidden_size=512, intermediate_size=1024).half(), method="rtn").save_pretrained(tmp_path)
    before = live_bytes()
    model = load(tmp_path, device_map="cpu")
    model.generate(prompt(40), max_new_tokens=3)
    cache = 2 * 2 * 2 * (4096 + 16) * 128 * 2
    assert live_bytes() - before - cache < 1.05 * (tmp_path / "model.safetensors").stat().st_size
    del model
    assert live_bytes() - before < 10_000


@pytest.mark.parametrize("name", SAMPLES)
def test_saving_writes_standard_gemm(tmp_path, name):
    sample = Sample(name)
    model = sample.load(dtype="auto")
    model.save_pretrained(tmp_path)
    settings = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    layer = awq_layers(model)["model.layers.0.mlp.up_proj"]
    assert settings == {
        "quant_method": "awq",
        "bits": 4,
        "group_size": layer.group_size,
        "zero_point": True,
        "version": "gemm",
        "modules_to_not_convert": None,
    }
    saved = load_file(tmp_path / "model.safetensors")
    assert {tensor.dtype for key, tensor in saved.items() if key.endswith(".scales")} == {torch.float16}
    assert torch.equal(logits(from_pretrained(tmp_path)), logits(sample.model))
    if "gemm" in name or name.startswith("qwen2"):
        original = Sample("qwen2-gemm") if name.startswith("qwen2") else sample
        torch.testing.assert_close(saved, load_file(original.path / "model.safetensors"), atol=0, rtol=0)


def test_what_gemm_cannot_hold_keeps_its_format(tmp_path):
    folder = Sample("qwen3-compressed-asym").copy_to(tmp_path)
    with edit_tensors(folder) as tensors:
        tensors["model.layers.0.mlp.up_proj.weight_scale"][0, 0] = 1.01e-9  # too small for float16
    model = load(folder, mode="eager")
    model.save_pretrained(tmp_path / "saved")
    assert "saved as pack-quantized" in explain(model)
    torch.testing.assert_close(load_file(tmp_path / "saved/model.safetensors"), tensors, atol=0, rtol=0)
    assert torch.equal(logits(from_pretrained(tmp_path / "saved")), logits(from_pretrained(folder)))


def test_a_state_dict_is_in_the_checkpoint_format_and_loads_again():
    source, target = (quantize(tiny("qwen2", initializer_range=size), method="rtn") for size in (0.1, 0.2))
    state = source.state_dict()
    assert state["model.layers.0.mlp.up_proj.qweight"].shape == (128, 192 // 8)
    target.load_state_dict(state)
    assert torch.equal(logits(target), logits(source))
    del state["model.layers.0.mlp.up_proj.qzeros"]
    with pytest.raises(RuntimeError, match=r"Missing.*up_proj\.qzeros"):
        target.load_state_dict(state)


def test_casts_leave_the_scales_alone(qwen):
    model = qwen.load().to(torch.bfloat16)
    assert model.dtype == logits(model).dtype == torch.bfloat16
    for layer, original in zip(awq_layers(model).values(), awq_layers(qwen.model).values(), strict=True):
        assert layer.scales.dtype == torch.float16
        assert torch.equal(layer.scales, original.scales)
    assert qwen.error(model.to(torch.float64)) < 0.2


def test_layers_offloaded_to_disk(tmp_path, qwen):
    places = {"model.layers.1": "disk"} | dict.fromkeys(
        ["model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head"], "cpu"
    )
    model = qwen.load(device_map=places, offload_folder=tmp_path)
    with warns_once(model, "offloaded by a device_map"):
        assert qwen.continues(model)
    assert all(tensor.is_meta for tensor in model.model.layers[1].parameters())
    assert "offloaded by a device_map" in explain(model)
    assert "7 layers in 4 bits are offloaded" in explain(model)


@pytest.mark.parametrize("gone", ["conversion_mapping", "core_model_loading", "core_model_loading.rename_source_key"])
@pytest.mark.usefixtures("moved_names")
def test_loading_survives_with_one_warning_when_transformers_moves_its_renaming(tmp_path, qwen, monkeypatch, gone):
    module, _, name = gone.partition(".")
    rest = {key: item for key, item in vars(sys.modules[f"transformers.{module}"]).items() if key != name}

    def import_module(path):
        if path == f"transformers.{module}" and not name:
            raise ModuleNotFoundError(path)
        return SimpleNamespace(**rest) if path == f"transformers.{module}" else sys.modules[path]

    monkeypatch.setattr(hf_compat, "import_module", import_module)
    with pytest.warns(FallbackWarning, match="must have their names in the model") as warnings:
        (model := qwen.load(mode="eager")).save_pretrained(tmp_path)
    assert sum(warning.category is FallbackWarning for warning in warnings) == 1
    assert qwen.error(model) == qwen.error(from_pretrained(tmp_path)) < 0.002
    assert "must have their names in the model" in explain(model)
