"""A "longrope" rotary, which has one set of frequencies for short texts and another for long ones.

transformers chooses a set for a whole call. A step computes both and chooses for each token, so that short and long
texts share one pass through the weights.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache, PreTrainedModel

from accelerate_awq.model_patches.hf_compat import CACHE_ARGUMENT
from accelerate_awq.model_patches.paged.dynamic_rope import fixed_attributes, frequencies_at
from accelerate_awq.model_patches.proxies import shallow_copy


@dataclass(frozen=True)
class LongRope:
    path: str
    rotary: nn.Module
    limit: int  # the most positions of a short text
    recomputes: bool  # whether a text that grows long is computed again. Otherwise its cached keys stay as they are

    @staticmethod
    def among(rotaries: Mapping[str, nn.Module], model: PreTrainedModel) -> "LongRope | None":
        """None unless the model has one such rotary, in which nothing but the frequencies depends on the length."""
        if len(rotaries) != 1:
            return None
        [(path, rotary)] = rotaries.items()
        if vars(rotary)["rope_type"] != "longrope":
            return None
        settings = vars(rotary)["config"].rope_parameters
        if settings.get("short_mscale") != settings.get("long_mscale") or "mrope_section" in settings:
            return None
        limit = settings["original_max_position_embeddings"]
        return LongRope(path, rotary, limit, _drops_its_cache(model, limit))

    def frequencies(self, device: torch.device) -> dict[str, Tensor]:
        """Both sets. The short one is asked for last, so that the model's rotary is left with that."""
        found: dict[str, Tensor] = {}
        for name, position in (("long", self.limit), ("short", 0)):
            buffers = frequencies_at({f"{self.path}.{name}": self.rotary}, position, device)
            found |= {key: x.clone() for key, x in buffers.items()}  # the rotary overwrites them
        return found

    def stand_in(self, frequencies: Mapping[str, Tensor]) -> "ChoosingRotary":
        short, long = (
            shallow_copy(self.rotary, fixed_attributes(self.rotary, f"{self.path}.{name}", frequencies))
            for name in ("short", "long")
        )
        return ChoosingRotary(short, long)


class ChoosingRotary(nn.Module):
    uses_long_rope: Tensor  # bool [tokens]

    def __init__(self, short: nn.Module, long: nn.Module) -> None:
        super().__init__()
        self.short_rotary = short
        self.long_rotary = long

    def forward(self, x: Tensor, position_ids: Tensor) -> tuple[Tensor, Tensor]:
        short_cos, short_sin = self.short_rotary(x, position_ids)
        long_cos, long_sin = self.long_rotary(x, position_ids)
        is_long = self.uses_long_rope.view(*position_ids.shape, 1)
        return torch.where(is_long, long_cos, short_cos), torch.where(is_long, long_sin, short_sin)


def _drops_its_cache(model: PreTrainedModel, limit: int) -> bool:
    """Ask the model what `generate` does with a short text's cache once the text is long. Phi-3 drops it."""
    cache = DynamicCache()
    keys = torch.zeros(1, 1, limit, 1)
    cache.update(keys, keys, 0)
    input_ids = torch.zeros(1, limit + 1, dtype=torch.long)
    stock: Any = type(model)
    return stock.prepare_inputs_for_generation(model, input_ids, **{CACHE_ARGUMENT: cache}).get(CACHE_ARGUMENT) is None
