"""Each fault gives an error that names the file or the layer. None leaves a model with random weights."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from accelerate_awq import accelerate_awq, load, quantize
from accelerate_awq.model_patches.errors import CheckpointError
from support.models import Sample, edit_config, edit_tensors, tiny
from support.processes import run_command

UP = "model.layers.1.mlp.up_proj"


@pytest.fixture(params=[load, AutoModelForCausalLM.from_pretrained], ids=["load", "from_pretrained"])
def read(request):
    return request.param


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[: len(data) // 2], "truncated or damaged"),
        (lambda data: data[:20], "truncated or damaged"),
        (lambda data: b"", "truncated or damaged"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 885208\n", "git lfs pull"),
    ],
)
def test_a_damaged_file(tmp_path, qwen, read, damage, message):
    file = qwen.copy_to(tmp_path) / "model.safetensors"
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(CheckpointError, match=rf"model\.safetensors.*{message}"):
        read(file.parent)


@pytest.mark.parametrize(
    ("sample", "name", "change", "message"),
    [
        ("qwen2-gemm", f"{UP}.qzeros", None, "is missing"),
        ("qwen2-gemm", f"{UP}.qweight", None, "is missing"),
        ("qwen2-gemm", "model.norm.weight", None, "lacks"),
        ("qwen2-gemm", "model.embed_tokens.weight", None, "lacks"),
        ("qwen2-gemm", "model.layers.0.self_attn.q_proj.bias", None, "lacks"),
        ("qwen2-gemm", "model.layers.0.self_attn.q_proj.bias", lambda t: t[:8], "has the shape"),
        ("qwen2-gemm", f"{UP}.scales", lambda t: t[:, :8], "has the shape"),
        ("qwen2-gemm", f"{UP}.qweight", lambda t: t.float(), "not torch.int32"),
        ("qwen2-gemm", f"{UP}.scales", lambda t: t.index_fill(1, torch.tensor(3), torch.nan), "NaN"),
        ("qwen2-gemm", f"{UP}.scales", lambda t: t.index_fill(1, torch.tensor(3), torch.inf), "infinity"),
        ("qwen2-gemm", f"{UP}.g_idx", lambda _: torch.zeros(4), "is unexpected"),
        ("qwen2-gemm", f"{UP}.bias", lambda _: torch.zeros(4), "no place"),
        ("qwen2-gemv-fast", f"{UP}.qzeros", lambda t: t * 1.07, "whole multiples"),
        ("qwen3-compressed-asym", f"{UP}.weight_zero_point", None, "is missing"),
        ("qwen3-compressed-asym", f"{UP}.weight_shape", lambda t: t + 1, "weight_shape"),
    ],
)
def test_a_bad_tensor(tmp_path, read, sample, name, change, message):
    folder = Sample(sample).copy_to(tmp_path)
    with edit_tensors(folder) as tensors:
        old = tensors.pop(name, None)
        if change:
            tensors[name] = change(old)
    with pytest.raises(CheckpointError, match=message) as error:
        read(folder)
    assert name.rpartition(".")[0] in str(error.value)
    assert str(folder) in str(error.value)


@pytest.mark.parametrize(
    ("sample", "changes", "message"),
    [
        ("qwen2-gemm", {"bits": 8}, "config.json has bits=8"),
        ("qwen2-gemm", {"group_size": 0}, "config.json has group_size=0"),
        ("qwen2-gemm", {"group_size": 64}, "q_proj.*look like gemm with group_size 128"),
        ("qwen2-gemm", {"group_size": 100}, "q_proj.*cannot hold"),
        ("qwen2-gemm", {"version": "gemv"}, "q_proj.*look like gemm"),
        ("qwen2-gemv", {"version": "gemm"}, "q_proj.*look like gemv"),
        ("qwen2-gemv", {"group_size": -1}, "q_proj.*scales for 2 groups"),
        ("qwen2-gemv-fast", {"group_size": -1}, "q_proj.*scales for 2 groups"),
    ],
)
def test_settings_that_contradict_the_tensors(tmp_path, read, sample, changes, message):
    folder = Sample(sample).copy_to(tmp_path)
    with edit_config(folder) as config:
        config["quantization_config"] |= changes
    with pytest.raises(CheckpointError, match=message):
        read(folder)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"vocab_size": 2**40}, "lm_head.weight.*has the shape"),  # far more memory than there is
        ({"intermediate_size": 2**40}, "gate_proj.qweight has the shape"),
        ({"num_hidden_layers": 3}, "lacks model.layers.2"),
        ({"num_hidden_layers": 1}, "holds model.layers.1"),
    ],
)
def test_sizes_that_the_files_do_not_back(tmp_path, read, changes, message):
    folder = Sample("llama-gemm-g64").copy_to(tmp_path)
    with edit_config(folder) as config:
        config |= changes
    with pytest.raises(CheckpointError, match=message):
        read(folder)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hidden_act": "SiLU"}, "gives hidden_act as 'SiLU'"),
        ({"rope_scaling": {"rope_type": "YaRN", "factor": 2.0}}, "gives rope_type as 'YaRN'"),
    ],
)
def test_a_misspelt_name_is_named(tmp_path, changes, message):
    folder = Sample("llama-gemm-g64").copy_to(tmp_path)
    with edit_config(folder) as config:
        config |= changes
    with pytest.raises(CheckpointError, match=message):
        load(folder)


def test_float_weights_under_a_quantised_config(tmp_path, read):
    tiny("llama").save_pretrained(tmp_path)
    with edit_config(tmp_path) as config:
        config["quantization_config"] = {"quant_method": "awq"}
    with pytest.raises(CheckpointError, match="no 4-bit layer"):
        read(tmp_path)


@pytest.mark.parametrize("use", [accelerate_awq, lambda model: quantize(model, method="rtn")])
def test_a_model_that_from_pretrained_left_random_is_refused(use):
    model = AutoModelForCausalLM.from_pretrained(Sample("llama-legacy-quant-config").path)
    before = dict(vars(model))
    with pytest.raises(CheckpointError, match=r"random.*accelerate_awq\.load"):
        use(model)
    assert vars(model).keys() == before.keys()


def test_so_is_one_from_a_subfolder_which_load_opens():
    sample = Sample("llama-legacy-quant-config")
    place = {"subfolder": sample.path.name, "dtype": torch.float32}
    with pytest.raises(CheckpointError, match=r"q_proj\.weight.* left them random.*accelerate_awq\.load"):
        accelerate_awq(AutoModelForCausalLM.from_pretrained(sample.path.parent, **place))
    assert sample.error(load(sample.path.parent, device_map="cpu", **place)) < 0.002


def test_one_missing_layer_is_refused_and_one_that_the_user_has_replaced_is_not(tmp_path):
    tiny("llama").save_pretrained(tmp_path)
    with edit_tensors(tmp_path) as tensors:
        weight = tensors.pop(f"{UP}.weight")
    model = AutoModelForCausalLM.from_pretrained(tmp_path).bfloat16()
    with pytest.raises(CheckpointError, match=rf"no values for {UP}\.weight in"):
        accelerate_awq(model)
    trained = weight * torch.linspace(0.3, 1.55, len(weight))[:, None]  # with the same deviation overall
    model.get_submodule(UP).weight = torch.nn.Parameter(trained.bfloat16())
    model.resize_token_embeddings(300, mean_resizing=False)
    assert accelerate_awq(model) is model


def test_packed_tensors_under_the_status_frozen_are_read(tmp_path, read):
    sample = Sample("llama-compressed-sym")
    with edit_config(folder := sample.copy_to(tmp_path)) as config:
        config["quantization_config"]["quantization_status"] = "frozen"
    assert sample.error(accelerate_awq(read(folder, dtype=torch.float32))) < 0.002


def transform(location):
    return {
        "transform_config": {"config_groups": {"R": {"apply": [{"location": "weight_input"}, {"location": location}]}}}
    }


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        *(
            (name, change, message)
            for name in ("llama-gptq", "qwen2-gemm")
            for change, message in [
                ({"rotation": "hadamard"}, "rotation='hadamard'"),
                ({"activation": {"mode": "w4afp8"}}, "has activation,"),
                ({"adapter": {"name": "lora", "rank": 8}}, "has adapter,"),
                ({"pack_dtype": "int16"}, "pack_dtype='int16'"),
                ({"dynamic": {"+:.*up_proj": {"bits": 3}}}, "dynamic with bits=3"),
                ({"dynamic": {"+:.*up_proj": {"pack_dtype": "int8"}}}, "dynamic with pack_dtype='int8'"),
            ]
        ),
        ("qwen2-gemm", {"dynamic": {"+:.*up_proj": {"bits": 8}}}, "dynamic with bits=8"),
        ("llama-gptq", {"is_marlin_format": True}, "is_marlin_format"),
        ("llama-gptq", {"bits": 8, "rotation": "random"}, "rotation='random'"),
        ("llama-compressed-sym", transform("input"), "transform_config"),
        ("llama-compressed-sym", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity_config"),
    ],
    ids=str,
)
def test_a_setting_that_changes_the_arithmetic_is_refused_by_name(tmp_path, name, change, message):
    with edit_config(folder := Sample(name).copy_to(tmp_path)) as config:
        config["quantization_config"] |= change
    for read in [load] + [AutoModelForCausalLM.from_pretrained] * ("gptq" not in name):
        with pytest.raises(CheckpointError, match=message):
            read(folder)
    assert message in run_command("convert", folder, tmp_path / "gemm")


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("llama-gptq", {"rotation": None, "dynamic": {"-:.*gate$": {}, ".*up_proj": {"bits": 4, "mse": 2}}}),
        ("llama-compressed-sym", transform("weight_output")),
    ],
    ids=str,
)
def test_one_that_does_not_is_accepted(tmp_path, name, change):
    sample = Sample(name)
    with edit_config(folder := sample.copy_to(tmp_path)) as config:
        config["quantization_config"] |= change
    assert sample.error(load(folder, dtype=torch.float32, device_map="cpu")) < 0.002


def test_a_setting_that_needs_another_package_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.utils.quantization_config.is_compressed_tensors_available", lambda: False)
    with edit_config(folder := Sample("llama-compressed-sym").copy_to(tmp_path)) as config:
        config["quantization_config"]["config_groups"]["group_0"]["input_activations"] = {"num_bits": 8}
    with pytest.raises(ImportError, match=r"with input_activations.*install"):
        load(folder)
    assert "has input_activations" in run_command("convert", folder, tmp_path / "gemm")


def test_4_bit_weights_with_no_settings_at_all(tmp_path):
    folder = Sample("llama-legacy-quant-config").copy_to(tmp_path)
    (folder / "quant_config.json").write_text("{")
    with pytest.raises(CheckpointError, match=r"quant_config\.json is not a JSON object"):
        load(folder)
    (folder / "quant_config.json").unlink()
    with pytest.raises(CheckpointError, match="would be left random"):
        load(folder)


def test_a_path_that_is_no_checkpoint(tmp_path, qwen):
    for path, message in [(tmp_path, "no config.json"), (tmp_path / "absent", "not a folder")]:
        with pytest.raises(CheckpointError, match=message):
            load(path)
    with pytest.raises(CheckpointError, match="not a folder"):
        load(qwen.path / "model.safetensors")
