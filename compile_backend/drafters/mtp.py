"""A checkpoint's own layer for multi-token prediction, built from the model's own classes.

    u = projection [embedding_norm(E x(t+1)); state_norm(h(t))]
    z = norm(layers(u))

`h` is the target's last state after its norm, or `z` for a deeper draft. The target's head gives the logits of `z`.
"""

import copy
import re
from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel

from accelerate_awq.drafters import step_time
from accelerate_awq.drafters.draft_model import vocab_size
from accelerate_awq.drafters.head import HeadInput, fill, final_norm, take_out_ends
from accelerate_awq.drafters.rounding import RoundedHead, over_vocabulary, round_layers
from accelerate_awq.engine import Drafter, DraftNetwork, StateInput
from accelerate_awq.model_patches import hf_compat
from accelerate_awq.model_patches.errors import CheckpointError
from accelerate_awq.model_patches.layers.experts import separate_experts
from accelerate_awq.model_patches.layers.stock_experts import stock_experts
from accelerate_awq.model_patches.loading.mtp_tensors import MtpTensors
from accelerate_awq.model_patches.loading.unused_tensors import CACHE_SCALE
from accelerate_awq.model_patches.proxies import with_child

_KEY = re.compile(r"(?:.*?\bmtp\.|.*?\.(?=layers\.))(?:layers\.(?P<layer>\d+)\.)?(?P<rest>.+)")
# What checkpoints call the parts around the block. They lie beside it, or among its tensors.
_BESIDE = {
    "fc": "join.projection",
    "pre_fc_norm_embedding": "join.embedding_norm",
    "pre_fc_norm_hidden": "join.state_norm",
    "norm": "norm",
}
_AMONG = {
    "eh_proj": "join.projection",
    "enorm": "join.embedding_norm",
    "hnorm": "join.state_norm",
    "shared_head.norm": "norm",
    "final_layernorm": "norm",
}
_COPIES = ("embed_tokens.", "embeddings.", "shared_head.head.", "lm_head.")  # of the target's


class _Join(nn.Module):
    def __init__(self, norm: nn.Module, width: int) -> None:
        super().__init__()
        self.embedding_norm = copy.deepcopy(norm)
        self.state_norm = copy.deepcopy(norm)
        self.projection = nn.Linear(2 * width, width, bias=False, device="meta")

    def forward(self, embeddings: Tensor, states: Tensor) -> Tensor:
        joined: Tensor = self.projection(torch.cat((self.embedding_norm(embeddings), self.state_norm(states)), dim=-1))
        return joined


class MtpLayer(Drafter):
    name = "the model's MTP layer"
    is_required = False

    def __init__(self, stored: MtpTensors, target: PreTrainedModel) -> None:
        """Raises `CheckpointError` if the tensors are not those of a whole layer for this model."""
        floats, packed = stored.layers()
        names = _own_names([*floats, *(f"{path}.weight" for path in packed)])
        config = _config_for(names.values(), target)
        with torch.device("meta"):
            attention = hf_compat.attention_name(target)
            model = AutoModelForCausalLM.from_config(config, dtype=target.dtype, attn_implementation=attention)
        self._input_path = take_out_ends(model)
        decoder = model.get_decoder()
        if hasattr(decoder, "rotary_emb"):
            decoder.rotary_emb = copy.deepcopy(target.get_decoder().rotary_emb)
        parts = nn.ModuleDict({"layers": decoder.layers, "norm": final_norm(model)})
        parts["join"] = _Join(parts["norm"], config.hidden_size)

        if any(re.search(r"\.experts\.\d+\.", name) for name in names.values()):
            separate_experts(model, stock_experts(model))
        own_floats = {names[key]: tensor for key, tensor in floats.items() if key in names}
        own_packed = {
            names[f"{path}.weight"].removesuffix(".weight"): layer
            for path, layer in packed.items()
            if f"{path}.weight" in names
        }
        fill(parts, own_floats, own_packed, target)
        separate_experts(model, stock_experts(model))
        round_layers(parts)

        self._model = model
        self._join = parts["join"]
        self._head = RoundedHead(target.get_output_embeddings())
        self.weights = nn.ModuleList([model, self._join, self._head]).eval()
        self.tapped_layers = (target.config.get_text_config(decoder=True).num_hidden_layers,)

    def network(self, target: PreTrainedModel) -> DraftNetwork:
        own_input = HeadInput(target.get_input_embeddings(), self._join, self._model.config.hidden_size, target)
        model = with_child(self._model, self._input_path, own_input)
        head = self._head
        target_norm = final_norm(target)
        num_tokens = vocab_size(target)
        return DraftNetwork(
            model,
            logits=lambda output, expects_rare: over_vocabulary(head(output, expects_rare), num_tokens),
            relative_cost=step_time.relative_cost(model, [head.common], target),
            states=StateInput(own_input.states, lambda tapped: target_norm(tapped[0]), lambda output: output),
        )


def is_known_kind(keys: Iterable[str]) -> bool:
    """Whether any tensor is named as the start of such a layer is."""
    return any(name.startswith("join.") for name in _own_names(keys).values())


def _own_names(keys: Iterable[str]) -> dict[str, str]:
    """For the tensors of the first MTP layer, which may be several of the model's: our names for them."""
    matches = [match for match in map(_KEY.fullmatch, keys) if match and not CACHE_SCALE.search(match[0])]
    first = min((int(match["layer"]) for match in matches if match["layer"]), default=0)
    last = min((int(x["layer"]) for x in matches if x["layer"] and "final_layernorm." in x["rest"]), default=first)
    names = {}
    for match in matches:
        index = None if match["layer"] is None else int(match["layer"]) - first
        if match["rest"].startswith(_COPIES) or (index or 0) > last - first:
            continue
        owner, _, leaf = match["rest"].rpartition(".")
        part = (_BESIDE if index is None else _AMONG).get(owner)
        if part is not None:
            names[match[0]] = f"{part}.{leaf}"
        else:
            names[match[0]] = match["rest"] if index is None else f"layers.{index}.{match['rest']}"
    return names


def _config_for(names: Collection[str], target: PreTrainedModel) -> PreTrainedConfig:
    """That of a model with only the block's layers. Each is set up like the model's layer that it resembles."""
    config = copy.deepcopy(target.config.get_text_config(decoder=True))
    vars(config).pop("quantization_config", None)
    depth = config.num_hidden_layers
    count = len({name.split(".")[1] for name in names if name.startswith("layers.")})
    if not count:
        raise CheckpointError("it lacks a decoder layer")
    models = [_most_alike(names, f"layers.{index}.", target) for index in range(count)]
    for name, value in list(vars(config).items()):
        if isinstance(value, list) and len(value) == depth and "mtp" not in name and "layer" in name:
            vars(config)[name] = [value[index] for index in models]
    has_experts = any(".experts." in name for name in names)
    by_index = {"first_k_dense_replace": 0 if has_experts else count, "decoder_sparse_step": 1}
    by_index_lists = {"mlp_only_layers": [] if has_experts else list(range(count))}
    vars(config).update({name: x for name, x in (by_index | by_index_lists).items() if name in vars(config)})
    config.num_hidden_layers = count
    config.tie_word_embeddings = False
    config.use_cache = True
    return config


def _most_alike(names: Collection[str], prefix: str, target: PreTrainedModel) -> int:
    """The last of the model's layers that have the most of these parts, such as `self_attn.q_proj`."""
    wanted = {".".join(name.removeprefix(prefix).split(".")[:2]) for name in names if name.startswith(prefix)}
    layers: Any = target.get_decoder().layers
    shared = [len(wanted & dict(layer.named_modules()).keys()) for layer in layers]
    return max(range(len(shared)), key=lambda index: (shared[index], index))
