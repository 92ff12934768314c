"""Each fault gives an error that names the file or the layer. None leaves a model with random weights."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from accelerate_awq import accelerate_awq, load, quantize
from accelerate_awq.model_patches.errors import CheckpointError
from support.models import Sample, edit_config, edit_tensors, tiny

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
