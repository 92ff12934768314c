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
    """By their paths. A bias, which an adapter may bring, would not be linear."""
    found = {}
    for path, module in model.named_modules():
        if hasattr(module, "expand_kv") and hasattr(module, EXPANDING_LAYER):
            parts = module.get_submodule(EXPANDING_LAYER).modules()
            if not any(isinstance(getattr(part, "bias", None), Tensor) for part in parts):
                found[path] = module
    return found


def with_head_weights(proxy: PreTrainedModel, weights: Mapping[str, HeadWeights]) -> PreTrainedModel:
    """The layers at these paths hand their latents to attention as they are."""
    for path, own in weights.items():
        layer = shallow_copy(proxy.get_submodule(path), {"expand_kv": _unexpanded, "head_weights": own})
        proxy = with_child(proxy, path, layer)
    return proxy


def _unexpanded(latents: States, rotary_keys: States) -> tuple[States, States]:
    return latents, rotary_keys
