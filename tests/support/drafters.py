"""Checkpoints with drafters, and a way to see the logits that the engine gets from one."""

import re
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, Gemma4AssistantConfig, Gemma4AssistantForCausalLM

from accelerate_awq import accelerate_awq
from accelerate_awq.custom_ops.device_registry import RowCost
from accelerate_awq.engine import SamplingParams
from accelerate_awq.engine.spec_decode.policy import DraftPolicy, Plan
from accelerate_awq.engine.spec_decode.speculator import Speculator
from support.architectures import tiny_architecture
from support.models import edit_tensors, open_engine, prompt, sequence, tiny

QWEN_NAMES = ("mtp.fc", "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.norm")


def on_grid(*shape):
    """Random weights that rounding to 4 bits does not change: every group has both ends of the range."""
    codes = torch.randint(-7, 8, shape)
    codes[..., 0::32] = -8
    codes[..., 1::32] = 7
    return codes / 64


def put_on_grid(module):
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.copy_(
                on_grid(*parameter.shape) if parameter.ndim > 1 else parameter + torch.randn_like(parameter) / 5
            )
    return module


def mtp_names(family, depth):
    """The prefixes of the block's layers, and the names of its projection and its three norms."""
    if family.startswith("qwen"):
        return ["mtp.layers.0."], QWEN_NAMES
    if family == "nemotron_h":
        around = [f"mtp.layers.0.{name}" for name in ("eh_proj", "enorm", "hnorm")]
        return ["mtp.layers.0.", "mtp.layers.1."], (*around, "mtp.layers.1.final_layernorm")
    prefix = f"model.layers.{depth}."
    return [prefix], tuple(prefix + name for name in ("eh_proj", "enorm", "hnorm", "shared_head.norm"))


def write_with_mtp(family, folder):
    """A tiny model with a random MTP layer. Returns the stock layers that the block is made of."""
    donor = put_on_grid(tiny_architecture(family))
    donor.save_pretrained(folder)
    theirs = {key: x.clone() for key, x in load_file(folder / "model.safetensors").items()}
    model = tiny_architecture(family)
    put_on_grid(model.get_output_embeddings())
    model.save_pretrained(folder)
    layers = donor.get_decoder().layers
    indices = [len(layers) - 1]
    if family == "nemotron_h":
        indices = [donor.config.layers_block_type.index(kind) for kind in ("full_attention", "moe")]
    prefixes, (projection, *norms) = mtp_names(family, len(layers))
    with edit_tensors(folder) as tensors:
        for index, prefix in zip(indices, prefixes, strict=True):
            own = {
                key: match for key in theirs if (match := re.fullmatch(rf"(?!.*visual).*layers\.{index}\.(.*)", key))
            }
            tensors |= {prefix + match[1]: theirs[key] for key, match in own.items()}
        tensors[f"{projection}.weight"] = on_grid(128, 256)
        tensors |= {f"{name}.weight": torch.rand(128) + 0.5 for name in norms}
    return [layers[index] for index in indices]


def write_counter(folder, is_miswired=False):
    """A model that counts from 0 to 239, and an MTP layer that can follow only if it gets both of its inputs right.

    A number is known by its remainders by 15 and by 16. The layer takes the first from the token, and the second from
    the state of the token before.
    """
    model = tiny("llama", num_hidden_layers=3, vocab_size=240, hidden_size=64, intermediate_size=64, head_dim=16)
    numbers = torch.arange(240)
    features = torch.eye(64)[numbers % 15] + torch.eye(64)[16 + numbers % 16]
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.mul_(0.01 if parameter.ndim > 1 else 0).add_("norm" in name)
        model.model.embed_tokens.weight.copy_(features)
        model.lm_head.weight.copy_(features.roll(1, 0))
    model.save_pretrained(folder)
    from_token, from_state = torch.zeros(2, 64, 64)
    from_token[:15, :15] = torch.eye(15)
    from_state[16:32, 16:32] = torch.eye(16).roll(1, 0)
    [prefix], (projection, *norms) = mtp_names("llama", 3)
    with edit_tensors(folder) as tensors:
        tensors |= {key.replace("model.layers.0.", prefix): x.clone() for key, x in tensors.items()}
        tensors[f"{projection}.weight"] = torch.cat((from_token, from_state)[:: -1 if is_miswired else 1], 1)
        tensors |= {f"{name}.weight": torch.ones(64) for name in norms}


def assistant_for(model, **changes):
    text = {name: getattr(model.config, name) for name in ("vocab_size", "sliding_window", "num_attention_heads")}
    text |= {
        "hidden_size": 64,
        "intermediate_size": 64,
        "num_key_value_heads": 2,
        "head_dim": 32,
        "global_head_dim": 64,
    }
    text |= {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"], "num_kv_shared_layers": 2}
    text |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0, "model_type": "gemma4_text"}
    settings = {"backbone_hidden_size": 128, "num_centroids": 16, "centroid_intermediate_top_k": 4} | changes
    torch.manual_seed(0)
    assistant = put_on_grid(Gemma4AssistantForCausalLM(Gemma4AssistantConfig(text_config=text, **settings)).eval())
    if assistant.masked_embedding is not None:
        assistant.masked_embedding.token_ordering.copy_(torch.randperm(256))
    return assistant


def stock(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


@contextmanager
def cheap_rows():
    """The same policy on any CPU, with a device whose host is quick beside its steps."""
    cost_of = Speculator._cost_of

    def cheap(*args):
        cost = cost_of(*args)
        return cost and replace(cost, row_cost=RowCost(0.03, 0.03), row_weight=1, write_cost=0, wait_cost=0)

    with mock.patch.object(Speculator, "_cost_of", cheap):
        yield


@contextmanager
def always_drafting(depth=3):
    """Every sequence gets a round of this depth in every step, whether that pays or not."""

    def plan(self, chances, cost):
        return Plan(list(chances), depth, 1e9)

    def another(self, chances, drafted, *_):
        return list(chances) if len(drafted) < depth * len(chances) else []

    with (
        cheap_rows(),
        mock.patch.multiple(DraftPolicy, plan=plan, worth_another_token=another),
        mock.patch("accelerate_awq.engine.spec_decode.speculator._GOOD_MATCH", 2),
    ):
        yield


def assert_logits_match(model, reference, length=21, tolerance=2e-3):
    """In the rounds of one answer, at depths 1 to 3. `reference(text, drafted)` gives the next draft token's logits."""
    seq = sequence(prompt(length)[0].tolist(), 9, prefix_cache=False)
    seen = []
    with always_drafting(), open_engine(model) as engine:
        runner = engine._speculator.trained._runner
        network = runner._network

        def logits(*args):
            seen.append((seq.token_ids.tolist(), network.logits(*args)[0].clone()))
            return seen[-1][1][None].clone()

        with mock.patch.object(runner, "_network", replace(network, logits=logits)):
            engine.add([seq])
            engine.complete([seq], 4)
            engine.abort([seq])
    assert len(seen) >= 6
    for index, (text, actual) in enumerate(seen):
        drafted = [int(before.argmax()) for _, before in seen[index - index % 3 : index]]
        with torch.no_grad():
            torch.testing.assert_close(actual, reference(text, drafted), atol=tolerance, rtol=0)


def answers(model, rows, sampling=SamplingParams(), new_tokens=24, drafts=True, **options):  # noqa: B008
    """To prompts of which some begin alike, and the engine's figures."""
    texts = [prompt(18)[0].tolist()[: row % 2 * 18] + prompt(5 + 6 * row, seed=row)[0].tolist() for row in range(rows)]
    seqs = [
        sequence([token % 240 for token in text], new_tokens, sampling, row, speculate=drafts)
        for row, text in enumerate(texts)
    ]
    with open_engine(model, **options) as engine:
        engine.add(seqs)
        engine.complete(seqs)
        assert all(seq.error is None for seq in seqs)
        return [seq.output_ids for seq in seqs], engine.stats()


def assert_lossless(model, name, **options):
    """In a batch, greedy and for seeds, with shared prefixes and with a cache so small that some are pre-empted."""
    for sampling in (SamplingParams(), SamplingParams(0.8, 20, repetition_penalty=1.2)):
        expected, _ = answers(accelerate_awq(model, **options), 4, sampling, drafts=False)
        with always_drafting():
            actual, stats = answers(accelerate_awq(model, **options), 4, sampling, cache_tokens=96)
        assert actual == expected
    assert stats.num_preemptions > 0
    assert stats.acceptance[name].num_drafted > 0
