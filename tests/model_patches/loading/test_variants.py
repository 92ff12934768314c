"""Valid checkpoints that are more than 4-bit linear layers in whole groups."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from accelerate_awq import explain, load
from accelerate_awq.custom_ops.runtime.notices import FallbackWarning
from accelerate_awq.model_patches.errors import CheckpointError
from accelerate_awq.model_patches.layers.experts import AwqExperts
from accelerate_awq.model_patches.layers.linear import AwqLinear, awq_layers
from support.families import tiny_of
from support.models import GREEDY, assert_same_generation, edit_config, edit_tensors, prompt, tally, tiny, twin_of
from support.processes import run_command
from support.writers import Packing, settings_for, tiny_wrapper, write_checkpoint

GPTQ, GEMM, W4A16, ASYM = Packing(), Packing("gemm"), Packing("symmetric"), Packing("asymmetric")
SHUFFLED = GPTQ.but(g_idx="shuffled")
AUTO_ROUND = {"quant_method": "auto-round", "bits": 4, "group_size": 32, "sym": True, "data_type": "int"}
LAYER_SETTINGS = {"model.layers.0.mlp.up_proj": {"bits": 8}, r".*1\.mlp.*": {"bits": 16, "data_type": "float"}}


def llama(**changes):
    return lambda: tiny("llama", **changes)


def gpt_oss():
    model = tiny("gpt_oss", num_local_experts=4, num_experts_per_tok=2, head_dim=32, intermediate_size=64)
    for name, bias in model.named_parameters():
        if name.endswith("proj_bias"):
            bias.data.normal_(0, 4 if "gate" in name else 0.1)  # so that the clamp matters
    return model


def nemotron():
    experts = {"n_routed_experts": 4, "moe_intermediate_size": 64, "moe_shared_expert_intermediate_size": 64}
    return tiny("nemotron_h", layers_block_type=["attention", "moe"], head_dim=32, **experts)


def auto_round(packing, **changes):
    return AUTO_ROUND | {"packing_format": packing} | changes


# The model, its usual packing, the exceptions, the config if it is not the usual one, and the method that is saved.
VARIANTS = {
    "8 bits in compressed-tensors": (llama(), W4A16, {"down": W4A16.but(bits=8), "up": ASYM.but(bits=8)}, None, "c"),
    "dynamic": (llama(), GPTQ, {"0.*up": GPTQ.but(bits=8), "down": GPTQ.but(group=64), "1.*o_": None}, None, "gptq"),
    "dynamic in AWQ": (llama(), GEMM, {"down": GEMM.but(group=64)}, None, "awq"),
    "actorder": (llama(), ASYM.but(g_idx="shuffled"), {}, None, "c"),
    "no g_idx": (llama(), GPTQ, {}, None, "awq"),
    "a short group": (llama(), GPTQ.but(group=128, g_idx="sorted"), {}, None, "gptq"),
    "all at once": (llama(intermediate_size=168), SHUFFLED, {"down": SHUFFLED.but(bits=8, group=128)}, None, "gptq"),
    "Conv1D": (lambda: tiny("gpt2"), GPTQ, {}, None, "awq"),
    "AutoRound as GPTQ": (llama(), GPTQ, {}, auto_round("auto_round:auto_gptq"), "awq"),
    "AutoRound as AWQ": (llama(), GEMM, {}, auto_round("auto_round:auto_awq"), "awq"),
    "AutoRound's own, mixed": (
        llama(),
        Packing("gptq_v2"),
        {"0.mlp.up": Packing("gptq_v2", 8), "1.mlp": None},
        auto_round("auto_round", extra_config=LAYER_SETTINGS),
        "gptq",
    ),
    "a router": (lambda: tiny_of("qwen3_moe"), GPTQ, {"mlp.gate$": GPTQ}, None, "awq"),
    "a router that is a linear layer": (lambda: tiny_wrapper("llama4"), W4A16, {"router": W4A16}, None, "awq"),
    "an embedding": (llama(), W4A16, {"embed": W4A16.but(bits=8)}, None, "awq"),
    "a tied embedding": (lambda: tiny("gemma", head_dim=32), W4A16, {"embed": W4A16}, None, "awq"),
    "a head": (llama(), GPTQ, {"lm_head": GPTQ}, None, "awq"),
    "experts with desc_act": (lambda: tiny_of("mixtral"), SHUFFLED, {}, None, "gptq"),
    "experts in 8 bits": (lambda: tiny_of("mixtral"), GPTQ, {"w[13]": GPTQ.but(bits=8)}, None, "gptq"),
    "gpt-oss": (gpt_oss, GPTQ, {}, None, "awq"),
    "gpt-oss with float experts one by one": (gpt_oss, W4A16, {"experts": None}, None, "awq"),
    "experts without a gate": (nemotron, W4A16, {}, None, "awq"),
}


def opened(folder, **options):
    return load(folder, **{"device_map": "cpu", "mode": "eager"} | options)


def assert_same_logits(model, twin):
    with torch.no_grad():
        torch.testing.assert_close(model(prompt(9, 2)).logits, twin(prompt(9, 2)).logits, atol=2e-3, rtol=0)


def saved_settings(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


@pytest.mark.parametrize("name", VARIANTS)
def test_it_loads_saves_and_dequantises(tmp_path, name):
    build, *packings, method = VARIANTS[name]
    twin = write_checkpoint(build(), tmp_path / "a", *packings)
    model = opened(tmp_path / "a")
    assert awq_layers(model)
    assert_same_logits(model, twin)
    assert "one by one" not in explain(model)
    torch.testing.assert_close(twin_of(model).state_dict(), twin.state_dict(), atol=1e-6, rtol=0)
    model.load_state_dict(model.state_dict())
    model.save_pretrained(tmp_path / "b")
    assert saved_settings(tmp_path / "b")["quant_method"].startswith(method)
    assert_same_logits(opened(tmp_path / "b"), twin)
    if method != "awq":
        before, after = (load_file(tmp_path / each / "model.safetensors") for each in "ab")
        torch.testing.assert_close({key: after[key] for key in before}, before, atol=0, rtol=0)
        assert "gemm cannot hold" in run_command("convert", tmp_path / "a", tmp_path / "c")
    else:
        assert run_command("convert", tmp_path / "a", tmp_path / "c") == 0
        assert_same_logits(opened(tmp_path / "c"), twin)


@pytest.mark.parametrize("name", ["all at once", "experts with desc_act"])
def test_it_runs_compiled_alone_and_in_a_batch(tmp_path, name):
    build, *packings, _ = VARIANTS[name]
    twin = write_checkpoint(build(), tmp_path, *packings)
    model = load(tmp_path, device_map="cpu")
    assert_same_generation(model, twin, prompt(9))
    assert tally(model) == (15, {})
    assert explain(model).endswith("fallbacks    none")
    prompts = [prompt(9), prompt(4, seed=1)]
    answers = model.generate_batch([ids[0].tolist() for ids in prompts], **GREEDY).values()
    assert [x.generated_tokens for x in answers] == [twin.generate(ids, **GREEDY)[0, -16:].tolist() for ids in prompts]


def test_experts_that_differ_run_one_by_one_and_say_so(tmp_path):
    twin = write_checkpoint(tiny_of("mixtral"), tmp_path, GPTQ, {r"experts\.1\.": GPTQ.but(bits=8)})
    model = load(tmp_path, device_map="cpu")
    with pytest.warns(FallbackWarning, match="the decode step is eager"):
        assert_same_generation(model, twin, prompt(9))
    assert "experts run one by one" in explain(model)


@pytest.mark.parametrize("name", ["gpt-oss", "a router that is a linear layer"])
def test_the_gradient_passes_through_experts_of_every_kind(tmp_path, name):
    build, *packings, _ = VARIANTS[name]
    twin, model = write_checkpoint(build(), tmp_path, *packings), opened(tmp_path)
    assert sum(isinstance(module, AwqExperts) for module in model.modules()) == 2
    for each in (model, twin):
        each(prompt(9)).logits.square().mean().backward()
    gradients = (each.get_input_embeddings().weight.grad for each in (model, twin))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)


def test_an_unpacked_embedding_stays_tied_and_is_reported(tmp_path):
    twin = write_checkpoint(tiny("qwen2", tie_word_embeddings=True), tmp_path, W4A16, {"embed": W4A16})
    model = opened(tmp_path, dtype=torch.bfloat16)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert torch.equal(model.lm_head.weight, twin.lm_head.weight.bfloat16())
    assert "unpacked     model.embed_tokens" in explain(model)
    with edit_tensors(tmp_path) as tensors:
        tensors |= {key.replace("model.embed_tokens", "lm_head"): tensors.pop(key) for key in list(tensors)}
    assert_same_logits(AutoModelForCausalLM.from_pretrained(tmp_path), twin)


def test_a_packed_head_beside_its_tied_embedding_counts(tmp_path):
    twin = write_checkpoint(tiny("qwen2"), tmp_path / "a", GPTQ, {"lm_head": GPTQ})
    with edit_config(tmp_path / "a") as config:
        config["tie_word_embeddings"] = True
    (model := opened(tmp_path / "a")).save_pretrained(tmp_path / "b")
    assert isinstance(model.lm_head, AwqLinear)
    assert run_command("convert", tmp_path / "a", tmp_path / "c") == 0
    for folder in (tmp_path / "b", tmp_path / "c"):
        assert json.loads((folder / "config.json").read_text())["tie_word_embeddings"] is False
        assert saved_settings(folder)["lm_head"] is True
        assert_same_logits(opened(folder), twin)


def test_scales_for_the_cache_are_passed_over_and_that_is_reported(tmp_path):
    packing = W4A16.but(g_idx="shuffled")
    settings = settings_for(packing) | {"kv_cache_scheme": {"num_bits": 8, "type": "float"}}
    twin = write_checkpoint(tiny("llama"), tmp_path, packing, settings=settings)
    with edit_tensors(tmp_path) as tensors:
        tensors |= {f"model.layers.0.self_attn.{each}_scale": torch.ones(1) for each in "kv"}
    model, report = AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not report["unexpected_keys"]
    assert_same_logits(model, twin)
    assert "kv_cache_scheme is not applied" in explain(model)
    model.save_pretrained(tmp_path / "saved")
    assert saved_settings(tmp_path / "saved")["kv_cache_scheme"] is None


@pytest.mark.parametrize("prefix", ["model.layers.2.", "mtp.layers.0."])
@pytest.mark.parametrize("packing", [GEMM, GPTQ], ids=["gemm", "gptq"])
def test_a_draft_block_is_converted_and_saved_with_its_model(tmp_path, prefix, packing):
    twin = write_checkpoint(tiny("llama"), tmp_path / "a", packing)
    with edit_tensors(tmp_path / "a") as tensors:
        tensors |= {key.replace("model.layers.1.", prefix): tensor.clone() for key, tensor in tensors.items()}
        tensors[f"{prefix}eh_proj.weight"] = torch.ones(128, 256)
    assert_same_logits(opened(tmp_path / "a"), twin)
    assert run_command("convert", tmp_path / "a", tmp_path / "b") == 0
    opened(tmp_path / "a").save_pretrained(tmp_path / "c")
    for folder in (tmp_path / "b", tmp_path / "c"):
        saved = load_file(folder / "model.safetensors")
        original = {key.replace("model.layers.1.", prefix): x for key, x in saved.items() if "layers.1." in key}
        assert {key for key in saved if key.startswith(prefix)} == {*original, f"{prefix}eh_proj.weight"}
        assert all(torch.equal(saved[key].float(), tensor.float()) for key, tensor in original.items())
        assert saved_settings(folder)["modules_to_not_convert"] == [f"{prefix}eh_proj"]
        assert_same_logits(opened(folder), twin)


@pytest.mark.parametrize("size", [0, 0.1])
@pytest.mark.parametrize("family", ["qwen2", "mixtral"])
def test_biases_that_the_model_lacks(tmp_path, family, size):
    twin = write_checkpoint(tiny_of(family), tmp_path / "a", GPTQ)
    with edit_tensors(tmp_path / "a") as tensors:
        for key in [key for key in tensors if key.endswith("scales")]:
            tensors.setdefault(key.replace("scales", "bias"), tensors[key][0] * 0)
        tensors["model.layers.0.self_attn.o_proj.bias"] += size
    twin.model.layers[0].self_attn.o_proj.bias = torch.nn.Parameter(torch.full((128,), size).half().float())
    opened(tmp_path / "a").save_pretrained(tmp_path / "b")
    assert_same_logits(opened(tmp_path / "b"), twin)
    outcome = run_command("convert", tmp_path / "a", tmp_path / "c")
    if size:
        assert "o_proj has a bias" in outcome
    else:
        assert_same_logits(opened(tmp_path / "c"), twin)


@pytest.mark.parametrize(("file", "base"), [("gptq_model-4bit-32g", None), ("mine", "mine"), ("gptq_model-x", "model")])
def test_autogptq_s_names_for_the_weights(tmp_path, file, base):
    twin = write_checkpoint(tiny("llama"), folder := tmp_path / "a", GPTQ)
    (folder / "model.safetensors").rename(folder / f"{file}.safetensors")
    (folder / "quantize_config.json").write_text(json.dumps(settings_for(GPTQ) | {"model_file_base_name": base}))
    opened(folder).save_pretrained(tmp_path / "b")
    assert run_command("convert", folder, tmp_path / "c") == 0
    write_checkpoint(tiny("qwen2"), tmp_path / "newer", GPTQ)
    shutil.copy(folder / f"{file}.safetensors", tmp_path / "newer")
    assert opened(tmp_path / "newer").config.model_type == "qwen2"
    for each in "bc":
        assert_same_logits(opened(tmp_path / each), twin)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"act_bits": 8}, "act_bits=8"),
        ({"data_type": "mx_fp"}, "data_type='mx_fp'"),
        ({"rotation_config": {"algorithm": "hadamard"}}, "rotation_config"),
        ({"extra_config": {"lm_head": {"bits": 2}}}, "bits=2"),
        ({"packing_format": "auto_round:mlx"}, "packing_format='auto_round:mlx'"),
    ],
)
def test_other_kinds_of_autoround_are_not_taken_for_gptq(tmp_path, change, message):
    write_checkpoint(tiny("llama"), tmp_path / "a", GPTQ, settings=auto_round("auto_round:auto_gptq") | change)
    assert message in run_command("convert", tmp_path / "a", tmp_path / "b")


def test_8_bits_that_the_config_does_not_announce_are_named(tmp_path):
    write_checkpoint(tiny("llama"), tmp_path, GPTQ, {"down": GPTQ.but(bits=8)}, settings_for(GPTQ))
    with pytest.raises(CheckpointError, match=r"down_proj.*look like gptq with group_size 32 in 8 bits"):
        load(tmp_path)
