import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from accelerate_awq import load, quantize
from accelerate_awq.model_patches.formats import GEMM, SYMMETRIC
from support.families import tiny_of
from support.models import CHECKPOINTS, GPTQ_SAMPLES, SAMPLES, Sample, edit_config, edit_tensors, prompt
from support.processes import run_command


def opened(folder):
    return load(folder, dtype=torch.float32, device_map="cpu", attn_implementation="eager")


@pytest.mark.parametrize("name", [name for name in SAMPLES + GPTQ_SAMPLES if "desc-act" not in name])
def test_every_layout_becomes_gemm(tmp_path, capsys, name):
    sample = Sample(name)
    assert run_command("convert", sample.path, tmp_path / "gemm") == 0
    assert capsys.readouterr().out.endswith(", exactly\n")
    settings = json.loads((tmp_path / "gemm/config.json").read_text())["quantization_config"]
    assert (settings["quant_method"], settings["version"], settings["zero_point"]) == ("awq", "gemm", True)
    assert {file.name for file in (tmp_path / "gemm").iterdir()} == {
        "config.json",
        "generation_config.json",
        "model.safetensors",
    }
    model = opened(tmp_path / "gemm")
    assert model.hf_quantizer.origin == GEMM.name
    assert torch.equal(model(sample.input_ids).logits, opened(sample.path)(sample.input_ids).logits)


def test_shards_that_split_a_layer_give_autoawq_s_own_gemm(tmp_path):
    folder = Sample("qwen2-gemv").copy_to(tmp_path)
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    (folder / "model.safetensors").unlink()
    places = {name: f"model-{index % 2}.safetensors" for index, name in enumerate(tensors)}
    for file in set(places.values()):
        save_file({name: tensors[name] for name in places if places[name] == file}, folder / file)
    (folder / "tokenizer_config.json").write_text("{}")
    assert run_command("convert", folder, tmp_path / "gemm") == 0
    index = json.loads((tmp_path / "gemm/model.safetensors.index.json").read_text())["weight_map"]
    written = {name: load_file(tmp_path / "gemm" / file)[name] for name, file in index.items()}
    torch.testing.assert_close(written, load_file(CHECKPOINTS / "qwen2-gemm/model.safetensors"), atol=0, rtol=0)
    assert (tmp_path / "gemm/tokenizer_config.json").exists()


@pytest.mark.parametrize("entry", ["model.safetensors", "model.safetensors.index.json", "named in the config"])
def test_a_stray_file_beside_the_weights_is_not_read(tmp_path, qwen, entry):
    folder = qwen.copy_to(tmp_path)
    tensors = load_file(qwen.path / "model.safetensors")
    save_file({name: tensor.flip(0) for name, tensor in tensors.items()}, folder / "model_old.safetensors")
    if entry != "model.safetensors":
        (folder / "model.safetensors").rename(folder / "model-a.safetensors")
        assert "Both model-a.safetensors and model_old.safetensors" in run_command("convert", folder, tmp_path / "gemm")
    if entry.endswith(".json"):
        index = {"metadata": {}, "weight_map": dict.fromkeys(tensors, "model-a.safetensors")}
        (folder / entry).write_text(json.dumps(index))
    elif entry != "model.safetensors":
        with edit_config(folder) as config:
            config["transformers_weights"] = "model-a.safetensors"
    assert run_command("convert", folder, tmp_path / "gemm") == 0
    assert qwen.error(opened(folder)) == qwen.error(opened(tmp_path / "gemm")) < 0.002


def test_experts_keep_their_names(tmp_path):
    quantize(tiny_of("mixtral"), method="rtn").save_pretrained(tmp_path / "a")
    assert run_command("convert", tmp_path / "a", tmp_path / "b") == 0
    torch.testing.assert_close(*(load_file(tmp_path / each / "model.safetensors") for each in "ab"))


@pytest.mark.parametrize("prefix", ["model.layers.1.", "mtp.layers.0."])
def test_unquantised_experts_are_all_kept(tmp_path, prefix):
    model = tiny_of("qwen3_moe")
    model.save_pretrained(tmp_path / "float")
    floats = {key: x for key, x in load_file(tmp_path / "float/model.safetensors").items() if "layers.1." in key}
    quantize(model, method="rtn").save_pretrained(tmp_path / "a")
    with edit_tensors(tmp_path / "a") as tensors:
        for key in [key for key in tensors if key.startswith(prefix)]:
            del tensors[key]
        tensors |= {key.replace("model.layers.1.", prefix): x for key, x in floats.items()}
    assert run_command("convert", tmp_path / "a", tmp_path / "b") == 0
    original, converted = (load_file(tmp_path / each / "model.safetensors") for each in "ab")
    assert sum(key.startswith(f"{prefix}mlp.experts.") for key in original) > 3
    torch.testing.assert_close(converted, original, rtol=0, atol=0)


def test_it_says_when_float16_changes_a_scale(tmp_path, capsys):
    with edit_tensors(folder := Sample("llama-compressed-sym").copy_to(tmp_path)) as tensors:
        tensors["model.layers.1.mlp.up_proj.weight_scale"] = (
            tensors["model.layers.1.mlp.up_proj.weight_scale"].float() / 3
        )
    assert run_command("convert", folder, tmp_path / "gemm") == 0
    output = capsys.readouterr()
    assert "not exactly" in output.out
    assert "changed model.layers.1.mlp.up_proj.scales by up to" in output.err


def test_mixed_group_sizes_become_the_smallest(tmp_path):
    folder = Sample("llama-compressed-sym").copy_to(tmp_path)
    with edit_config(folder) as config:
        groups = config["quantization_config"]["config_groups"]
        [group] = groups.values()
        size = group["weights"]["group_size"] // 2
        groups["fine"] = group | {"weights": group["weights"] | {"group_size": size}}
    with edit_tensors(folder) as tensors:
        name = "model.layers.0.mlp.up_proj.weight_scale"
        tensors[name] = torch.cat((tensors[name], tensors[name] * 2), dim=1)
    assert run_command("convert", folder, tmp_path / "gemm") == 0
    before, after = opened(folder), opened(tmp_path / "gemm")
    assert before.model.layers[0].mlp.up_proj.stored_as is SYMMETRIC
    assert after.config.quantization_config.group_size == size
    torch.testing.assert_close(after(prompt(5)).logits, before(prompt(5)).logits, atol=1e-4, rtol=0)


def test_refusals_leave_no_folder_and_overwriting_is_asked_for(tmp_path, qwen):
    tiny_of("qwen2").save_pretrained(tmp_path / "float")
    (tmp_path / "photos").mkdir()
    (tmp_path / "photos/cat.jpg").touch()
    mistakes = {
        (CHECKPOINTS / "llama-gptq-desc-act", tmp_path / "new"): "desc_act",
        (tmp_path / "float", tmp_path / "new"): "use `accelerate-awq quantize`",
        (tmp_path / "absent", tmp_path / "new"): "is not a folder",
        (qwen.path, tmp_path / "float"): "pass --overwrite",
        (qwen.path, tmp_path / "photos", "--overwrite"): "holds no model",
        (tmp_path / "float", tmp_path / "float", "--overwrite"): "holds the source",
    }
    for arguments, message in mistakes.items():
        assert message in run_command("convert", *arguments)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["float", "photos"]
    assert run_command("convert", qwen.path, tmp_path / "float", "--overwrite") == 0
    assert qwen.error(opened(tmp_path / "float")) < 0.002
