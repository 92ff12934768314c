"""Layers with latent attention, as in DeepSeek-V3. They cache one latent for a token, and expand it into all heads.

transformers expands every cached latent again in each step. That is linear, so the op `latent_attention` applies the
same weights to the new token's query and result instead. It needs them as a matrix for each head.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from accelerate_awq.model_patches.proxies import shallow_copy, with_child

EXPANDING_LAYER = "kv_b_proj"
_KNOWN_PACKAGES = ("torch", "transformers", "peft", "accelerate_awq")  # whose layers keep all their state in modules

States = TypeVar("States")


class HeadWeights(NamedTuple):
    key: Tensor  # [heads, key channels without the rotary ones, latent channels]
    value: Tensor  # [heads, latent channels, value channels]

    @staticmethod
    def of(attention: Any, dtype: torch.dtype, device: torch.device) -> "HeadWeights":
        """What the layer makes of the identity matrix, whether it is rounded, split over ranks or adapted."""
        identity = torch.eye(attention.kv_lora_rank, dtype=dtype, device=device)[None, None]
        no_rotary_key = identity.new_zeros((1, 1, attention.kv_lora_rank, attention.qk_rope_head_dim))
        keys, values = attention.expand_kv(identity, no_rotary_key)
        return HeadWeights(keys[0, :, :, : attention.qk_nope_head_dim].mT.contiguous(), values[0].contiguous())


def latent_layers(model: nn.Module) -> dict[str, nn.Module]:
    """By their paths."""
    modules = model.named_modules()
    return {path: each for path, each in modules if hasattr(each, "expand_kv") and hasattr(each, EXPANDING_LAYER)}


def more_than_a_matrix(layer: nn.Module) -> str | None:
    """What the expanding layer has beside its weights, as an adapter or a wrapper may bring."""
    for part in layer.modules():
        if type(part).__module__.partition(".")[0] not in _KNOWN_PACKAGES:
            return f"the code of {type(part).__name__}"
        if isinstance(getattr(part, "bias", None), Tensor):
            return "the bias"
        if isinstance(part, nn.Dropout) and part.training and part.p:
            return "the dropout"
    return None


def with_head_weights(proxy: PreTrainedModel, weights: Mapping[str, HeadWeights]) -> PreTrainedModel:
    """The layers at these paths hand their latents to attention as they are."""
    for path, own in weights.items():
        layer = shallow_copy(proxy.get_submodule(path), {"expand_kv": _unexpanded, "head_weights": own})
        proxy = with_child(proxy, path, layer)
    return proxy


def _unexpanded(latents: States, rotary_keys: States) -> tuple[States, States]:
    return latents, rotary_keys
