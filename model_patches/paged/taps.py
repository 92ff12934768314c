"""Hidden states that a step keeps in the paged cache, for a drafter that reads them."""

from dataclasses import dataclass
from functools import cache
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers import Cache, PreTrainedModel

from accelerate_awq.model_patches.paged.cache_specs import BLOCK_SIZE, CacheSpec, Tensors, TensorSpec
from accelerate_awq.model_patches.proxies import shallow_copy, with_child


@dataclass(frozen=True)
class TappedStatesSpec(CacheSpec):
    """Each token's residual stream after some numbers of layers. It lies in the blocks of full attention."""

    block_dim: ClassVar[int] = 1

    layers: tuple[int, ...]
    width: int
    dtype: torch.dtype

    @staticmethod
    def of(model: PreTrainedModel, layers: tuple[int, ...]) -> "TappedStatesSpec | None":
        if not layers:
            return None
        return TappedStatesSpec(layers, model.config.get_text_config(decoder=True).hidden_size, model.dtype)

    def tensors(self) -> dict[str, TensorSpec]:
        return {_name(count): TensorSpec((1, BLOCK_SIZE, self.width), self.dtype) for count in self.layers}

    def read(self, tensors: Tensors, slots: Tensor) -> list[Tensor]:
        """`[slots, width]` for each of `layers`."""
        return [tensors[_name(count)].flatten(0, 2).index_select(0, slots) for count in self.layers]

    def fits(self, layer: Any, length: int, device: torch.device) -> bool:
        return True

    def load(self, tensors: Tensors, slots: Tensor, positions: Tensor, layer: Any) -> None:
        """transformers' cache has none. Zeros make poorer drafts, where stale memory could make none."""
        for tensor in tensors.values():
            tensor.flatten(0, 2).index_fill_(0, slots.flatten(), 0)

    def store(
        self, tensors: Tensors, slots: Tensor, positions: Tensor, cache: Cache, index: int, columns: range
    ) -> None:
        """transformers' cache has no place for them."""


class Taps:
    """They are written once the whole model has run, since a write between two layers would keep those from fusing."""

    slot_mapping: Tensor

    def __init__(self, layers: tuple[int, ...], tensors: Tensors) -> None:
        self.layers = layers
        self._tensors = tensors
        self.seen: dict[str, Tensor] = {}

    def write(self) -> None:
        blocks = self.slot_mapping // BLOCK_SIZE
        offsets = self.slot_mapping % BLOCK_SIZE
        for name, pool in self._tensors.items():
            pool[:, blocks, offsets] = self.seen.pop(name).reshape(1, -1, pool.shape[-1]).to(pool.dtype)


def with_taps(model: PreTrainedModel, taps: Taps) -> PreTrainedModel:
    """`model`, sharing its weights, whose `forward` also writes the tapped states."""
    stack: Any = model.get_decoder().layers
    prefix = next(path for path, module in model.named_modules() if module is stack)
    for count in taps.layers:
        layer = stack[count - 1]
        layer_class: type = type(layer)
        attributes = {"__class__": _tapped_layer(layer_class), "taps": taps, "tap_name": _name(count)}
        model = with_child(model, f"{prefix}.{count - 1}", shallow_copy(layer, attributes))
    model_class: type = type(model)
    return shallow_copy(model, {"__class__": _tapped_model(model_class), "taps": taps})


def _name(num_layers: int) -> str:
    return f"states after {num_layers}"


@cache
def _tapped_layer(base: type[nn.Module]) -> type:
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        output = base.forward(self, *args, **kwargs)
        self.taps.seen[self.tap_name] = output[0] if isinstance(output, tuple) else output
        return output

    return type(base.__name__, (base,), {"forward": forward, "__module__": base.__module__})


@cache
def _tapped_model(base: type[nn.Module]) -> type:
    def forward(self: Any, **kwargs: Any) -> Any:
        output = base.forward(self, **kwargs)
        self.taps.write()
        return output

    return type(base.__name__, (base,), {"forward": forward, "__module__": base.__module__})
