"""EAGLE-3 heads. `eagle3/` holds one that `speculators` 0.9 wrote, and the logits that it computed with it."""

import json
import shutil
from functools import cache
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from accelerate_awq import accelerate_awq, explain, quantize
from support.drafters import assert_logits_match, assert_lossless
from support.models import edit_config, edit_tensors, tiny, twin_of

SAMPLE = Path(__file__).with_name("eagle3")
NORMS = {"norm_before_residual": True, "fc_norm": True, "norm_output": True}
INPUT_NORM = torch.linspace(0.5, 1.5, 192)


@cache
def target():
    return accelerate_awq(quantize(tiny("llama", hidden_size=64, num_hidden_layers=4), method="rtn"))


def equations(weights, options, states, token_ids):
    """The logits over the head's own vocabulary. Tokens beyond `states` `[T, 3d]` are deeper drafts."""
    weights = {name: x.float() for name, x in weights.items()}

    def norm(x, name):
        return torch.rms_norm(x, x.shape[-1:], weights[f"{name}.weight"], 1e-6)

    def linear(x, name):
        return x @ weights[f"{name}.weight"].T

    def heads(x, name, is_rotated=True):
        x = linear(x, f"layers.0.self_attn.{name}_proj").unflatten(1, (-1, 32)).transpose(0, 1)
        angles = (torch.arange(x.shape[1])[:, None] * 1e4 ** (-torch.arange(16) / 16)).repeat(1, 2)
        return x * angles.cos() + torch.cat((-x[..., 16:], x[..., :16]), -1) * angles.sin() if is_rotated else x

    if options.get("norm_before_fc"):
        states = norm(states, "input_norm")
    if options.get("fc_norm"):
        states = torch.cat([norm(x, f"fc_norm.{index}") for index, x in enumerate(states.chunk(3, -1))], -1)
    states = linear(states, "fc")
    while True:
        normed = norm(states, "layers.0.hidden_norm")
        embeddings = weights["embed_tokens.weight"][token_ids[: len(states)]]
        x = torch.cat((norm(embeddings, "layers.0.input_layernorm"), normed), -1)
        parts = heads(x, "q"), heads(x, "k"), heads(x, "v", is_rotated=False)
        mixed = F.scaled_dot_product_attention(*parts, is_causal=True, enable_gqa=True).transpose(0, 1).flatten(1)
        y = (normed if options.get("norm_before_residual") else states) + linear(mixed, "layers.0.self_attn.o_proj")
        x = norm(y, "layers.0.post_attention_layernorm")
        gated = F.silu(linear(x, "layers.0.mlp.gate_proj")) * linear(x, "layers.0.mlp.up_proj")
        output = (y + linear(gated, "layers.0.mlp.down_proj"))[-1:]
        if len(states) == len(token_ids):
            return linear(norm(output, "norm"), "lm_head")[0]
        states = torch.cat((states, norm(output, "norm") if options.get("norm_output") else output))


@pytest.mark.parametrize(("name", "options"), [("plain", {}), ("norms", NORMS), ("joined", {"norm_before_fc": True})])
def test_the_equations_give_what_speculators_computed(name, options):
    expected = load_file(SAMPLE / "expected.safetensors")
    weights = load_file(SAMPLE / "model.safetensors") | {"input_norm.weight": expected["input_norm.weight"]}
    for depth, logits in enumerate(expected[f"logits {name}"]):
        token_ids = expected["token_ids"][: len(expected["states"]) + depth]
        actual = equations(weights, options, expected["states"], token_ids)
        torch.testing.assert_close(actual, logits, atol=1e-4, rtol=0)


def in_own_format(folder):
    """As the EAGLE authors publish one: Llama's config, `midlayer`, no embedding, and a pickle."""
    folder.mkdir()
    config = json.loads((SAMPLE / "config.json").read_text())["transformer_layer_config"]
    config |= {"architectures": ["LlamaForCausalLMEagle3"], "draft_vocab_size": 96, "max_position_embeddings": 16}
    config["eagle_config"] = {"norm_before_fc": True}
    (folder / "config.json").write_text(json.dumps(config))
    tensors = load_file(SAMPLE / "model.safetensors")
    kept = (key for key in tensors if not key.startswith(("embed_tokens", "fc_norm")))
    renamed = {key.replace("layers.0", "midlayer"): tensors[key] for key in kept}
    torch.save(renamed | {"input_norm.weight": INPUT_NORM}, folder / "pytorch_model.bin")
    return folder


def copy_of_sample(folder):
    return shutil.copytree(SAMPLE, folder, ignore=shutil.ignore_patterns("expected.*"))


@pytest.mark.parametrize("is_own_format", [False, True])
def test_its_logits_are_the_equations_and_it_changes_no_token(tmp_path, is_own_format):
    model = target()
    twin = twin_of(model)
    twin.model.norm = torch.nn.Identity()  # a head reads the last layer's states before it
    weights = load_file(SAMPLE / "model.safetensors")
    folder, options, layer_ids = SAMPLE, NORMS, (1, 2, 4)
    if is_own_format:
        folder, options, layer_ids = in_own_format(tmp_path / "head"), {"norm_before_fc": True}, (2, 2, 1)
        weights["input_norm.weight"] = INPUT_NORM
        weights["embed_tokens.weight"] = twin.get_input_embeddings().weight

    def reference(text, drafted):
        hidden = twin(torch.tensor([text[:-1]]), output_hidden_states=True).hidden_states
        own = equations(weights, options, torch.cat([hidden[count][0] for count in layer_ids], -1), text[1:] + drafted)
        return torch.full((256,), -torch.inf).index_copy(0, torch.arange(96) + weights["d2t"], own)

    assert_logits_match(accelerate_awq(model, draft=folder), reference)
    assert f"and {folder} (" in explain(model)
    if not is_own_format:
        assert_lossless(model, str(folder), draft=folder)


def test_one_that_does_not_fit_is_refused_by_name(tmp_path):
    with pytest.raises(
        ValueError, match=r"eagle3 does not fit LlamaForCausalLM: it reads the states after \[1, 2, 4\]"
    ):
        accelerate_awq(tiny("llama"), draft=SAMPLE)
    with pytest.raises(ValueError, match=r"eagle3 does not fit .* has the shape \[64\], not \[128\]"):
        accelerate_awq(tiny("llama", num_hidden_layers=4), draft=SAMPLE)
    folder = copy_of_sample(tmp_path / "head")
    with edit_tensors(folder) as tensors:
        tensors["d2t"] += 200
    with pytest.raises(ValueError, match=r"head does not fit .* names tokens that the model does not have"):
        accelerate_awq(target(), draft=folder)
    with edit_config(folder) as config:
        config["speculators_model_type"] = "dflash"
    with pytest.raises(ValueError, match="head is of the kind 'dflash', which is not supported"):
        accelerate_awq(target(), draft=folder)
