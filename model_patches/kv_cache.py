"""The paged KV cache. Each layer declares what it keeps, and all layers share the numbering of blocks."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

BLOCK_SIZE = 16  # tokens
NULL_BLOCK = 0  # belongs to no sequence: padding writes to it, and masked columns read it


@dataclass(frozen=True)
class AttentionSpec:
    """A layer that keeps a key and a value for each token."""

    shapes: tuple[tuple[int, int], ...]  # heads and channels, of the keys and of the values
    dtype: torch.dtype
    sliding_window: int = 0
    chunk_size: int = 0

    @staticmethod
    def of(layer: DynamicLayer) -> "AttentionSpec | None":
        if layer.keys is None or layer.values is None or layer.keys.ndim != 4:
            return None
        shapes = tuple((states.shape[1], states.shape[3]) for states in (layer.keys, layer.values))
        return AttentionSpec(shapes, layer.keys.dtype, getattr(layer, "sliding_window", 0))

    @property
    def block_bytes(self) -> int:
        return BLOCK_SIZE * sum(map(math.prod, self.shapes)) * self.dtype.itemsize

    def allocate(self, num_blocks: int, device: torch.device) -> tuple[Tensor, ...]:
        """Blocks lie along dimension 1. A CPU commits their memory only once they are written."""
        sizes = ((heads, num_blocks, BLOCK_SIZE, channels) for heads, channels in self.shapes)
        return tuple(torch.empty(size, dtype=self.dtype, device=device) for size in sizes)


LayerSpec = AttentionSpec
"""Any kind of layer. Another kind, such as a recurrent state, needs `of`, `block_bytes` and `allocate`."""

SPEC_OF_STOCK_LAYER: dict[type, type[LayerSpec]] = {
    DynamicLayer: AttentionSpec,
    DynamicSlidingWindowLayer: AttentionSpec,
}


class KVCache:
    def __init__(
        self, specs: Sequence[LayerSpec], num_blocks: int, device: torch.device, before_moving: Callable[[], None]
    ) -> None:
        """`before_moving` must let go of the tensors."""
        self.specs, self.device, self.num_blocks, self._before_moving = list(specs), device, 0, before_moving
        self.block_bytes = sum(spec.block_bytes for spec in specs)
        self.layers: list[tuple[Tensor, ...]] = [() for _ in specs]
        self.resize(num_blocks, kept=[])

    def resize(self, num_blocks: int, kept: Sequence[int]) -> None:
        """The `kept` blocks become blocks 1, 2 and so on. One layer at a time, so that memory is not needed twice."""
        self._before_moving()
        self.num_blocks = min(self.num_blocks, num_blocks)  # what holds if memory runs out half-way
        with torch.inference_mode(False):
            sources = torch.tensor(kept, dtype=torch.long, device=self.device)
            for index, spec in enumerate(self.specs):
                tensors = spec.allocate(num_blocks, self.device)
                for new in tensors:
                    new[:, NULL_BLOCK] = 0
                for new, old in zip(tensors, self.layers[index], strict=False):
                    new[:, 1 : 1 + len(kept)] = old.index_select(1, sources)
                self.layers[index] = tensors
        self.num_blocks = num_blocks

    def copy_block(self, source: int, target: int) -> None:
        for tensors in self.layers:
            for tensor in tensors:
                tensor[:, target] = tensor[:, source]


def read_slots(pool: Tensor, slots: Tensor) -> Tensor:
    """From `slots` `[B, T]` to states as transformers has them, `[B, heads, T, D]`."""
    return pool.flatten(1, 2).index_select(1, slots.flatten()).unflatten(1, slots.shape).transpose(0, 1)


def write_slots(pool: Tensor, slots: Tensor, states: Tensor) -> None:
    pool.flatten(1, 2).index_copy_(1, slots.flatten(), states.transpose(0, 1).flatten(1, 2))
