"""The paged cache. Each layer declares what it keeps, and layers of one kind share a pool of numbered blocks."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import cache_utils as stock

from accelerate_awq.custom_ops.weights.packing import ceil_div

BLOCK_SIZE = 16  # tokens
NULL_BLOCK = 0  # belongs to no sequence: padding writes to it, and masked columns read it
MAX_ROLL_BACK = 64  # tokens that a window keeps beyond its own, so that a draft can be taken back

Pools = list[list[Tensor]]  # for each layer: its keys and values if it has any, and then its states

_STOCK_LAYERS = {
    *(stock.DynamicLayer, stock.DynamicSlidingWindowLayer, stock.LinearAttentionLayer),
    *(stock.LinearAttentionAndFullAttentionLayer, stock.LinearAttentionAndSlidingWindowAttentionLayer),
    getattr(stock, "DummyLayer", None),  # not in older transformers
}


@dataclass(frozen=True)
class StateSpec:
    """A tensor of fixed size that stands for all of a sequence's tokens, or for its last few."""

    is_conv: bool
    index: int  # among the layer's states of its kind
    shape: tuple[int, ...]  # in transformers, as is `dtype`
    dtype: torch.dtype
    is_transposed: bool  # whether our ops have the last two dimensions the other way round


@dataclass(frozen=True)
class LayerSpec:
    """What a layer keeps. That is nothing if it reads another's keys, or attends only to pictures."""

    shapes: tuple[tuple[int, int], ...] = ()  # heads and channels, of the keys and of the values
    dtype: torch.dtype = torch.float32
    reach: int = 0  # how many tokens transformers' own cache keeps; 0 is all
    sliding_window: int = 0
    chunk_size: int = 0
    states: tuple[StateSpec, ...] = ()

    @staticmethod
    def of(layer: object) -> "LayerSpec | None":
        """From a layer of a `DynamicCache`. None if it is of an unknown kind."""
        if type(layer) not in _STOCK_LAYERS:
            return None
        states = tuple(
            StateSpec(is_conv, index, tuple(state.shape[1:]), state.dtype, is_transposed=is_conv)
            for is_conv in (True, False)
            for index, state in stock_states(layer, is_conv).items()
        )
        keys, values, window = getattr(layer, "keys", None), getattr(layer, "values", None), window_of(layer)
        if keys is None or values is None or not keys.numel():
            return LayerSpec(states=states)
        if keys.ndim != 4 or values.ndim != 4:
            return None
        return LayerSpec(tuple((x.shape[1], x.shape[3]) for x in (keys, values)), keys.dtype, window, window, 0, states)

    @property
    def block_bytes(self) -> int:
        return BLOCK_SIZE * sum(map(math.prod, self.shapes)) * self.dtype.itemsize


def stock_states(layer: object, is_conv: bool) -> dict[int, Tensor]:
    states = getattr(layer, "conv_states" if is_conv else "recurrent_states", {})
    return {index: state for index, state in states.items() if state is not None}


def window_of(layer: object) -> int:
    return getattr(layer, "sliding_window", 0)


class _Member(NamedTuple):
    tensors: list[Tensor]  # its layer's
    place: int
    shape: tuple[int, ...]  # of one block
    dtype: torch.dtype


class Pool:
    """Tensors whose blocks lie along `dim`. A CPU commits their memory only once they are written."""

    def __init__(self, dim: int, device: torch.device, before_moving: Callable[[], None]) -> None:
        self.dim, self.device, self._before_moving = dim, device, before_moving
        self.num_blocks = self.block_bytes = 0
        self.members: list[_Member] = []

    def add(self, tensors: list[Tensor], shape: tuple[int, ...], dtype: torch.dtype) -> None:
        self.members.append(member := _Member(tensors, len(tensors), shape, dtype))
        self.block_bytes += math.prod(shape) * dtype.itemsize
        tensors.append(self._allocate(member, 0))

    def resize(self, num_blocks: int, kept: Sequence[int]) -> None:
        """The `kept` blocks become blocks 1, 2 and so on. One tensor at a time, so that memory is not needed twice."""
        self._before_moving()
        self.num_blocks = min(self.num_blocks, num_blocks)  # what holds if memory runs out half-way
        with torch.inference_mode(False):
            sources = torch.tensor(kept, dtype=torch.long, device=self.device)
            for member in self.members:
                new, old = self._allocate(member, num_blocks), member.tensors[member.place]
                new.select(self.dim, NULL_BLOCK).zero_()
                if kept:
                    new.narrow(self.dim, 1, len(kept)).copy_(old.index_select(self.dim, sources))
                member.tensors[member.place] = new
        self.num_blocks = num_blocks

    def copy_block(self, source: int, target: int) -> None:
        for tensors, place, *_ in self.members:
            tensors[place].select(self.dim, target).copy_(tensors[place].select(self.dim, source))

    def _allocate(self, member: _Member, num_blocks: int) -> Tensor:
        size = (*member.shape[: self.dim], num_blocks, *member.shape[self.dim :])
        return torch.empty(size, dtype=member.dtype, device=self.device)


class KVCache:
    """`full` holds the layers that see a whole text, `window` those that see its end, and `states` recurrent states.

    A block of `full` is taken for every 16 tokens even if no layer lies there, so it always counts the tokens.
    """

    def __init__(
        self, specs: Sequence[LayerSpec], num_blocks: int, device: torch.device, before_moving: Callable[[], None]
    ) -> None:
        """`before_moving` must let go of the tensors."""
        self.specs, self.device = list(specs), device
        self.full, self.window, self.states = (Pool(dim, device, before_moving) for dim in (1, 1, 0))
        self.layers: Pools = [[] for _ in specs]
        for spec, tensors in zip(specs, self.layers, strict=True):
            for heads, channels in spec.shapes:
                (self.window if spec.reach else self.full).add(tensors, (heads, BLOCK_SIZE, channels), spec.dtype)
            for state in spec.states:
                if state.is_conv:
                    self.states.add(tensors, state.shape[::-1], state.dtype)
                else:
                    self.states.add(tensors, (math.prod(state.shape),), torch.float32)
        self.reach = max(spec.reach for spec in specs)
        self.block_bytes = max(self.full.block_bytes + self.window.block_bytes, 1)
        for more, pool in enumerate(self.pools):  # Dynamo takes sizes that are equal for one
            pool.resize(num_blocks + more, kept=[])

    @property
    def pools(self) -> list[Pool]:
        return [self.full, *(pool for pool in (self.window, self.states) if pool.members)]

    @property
    def num_blocks(self) -> int:
        return self.full.num_blocks

    @property
    def nbytes(self) -> int:
        return sum(pool.num_blocks * pool.block_bytes for pool in self.pools)

    @property
    def can_roll_back(self) -> bool:
        """Whether a sequence's last tokens, up to `MAX_ROLL_BACK`, can be dropped and the others kept."""
        return not self.states.members

    @property
    def counts_padding(self) -> bool:
        """Whether padding in the middle of a text would change what follows it in transformers."""
        return not self.can_roll_back or any(spec.sliding_window or spec.chunk_size for spec in self.specs)

    def bytes_for(self, num_blocks: int, num_seqs: int) -> int:
        """What it takes to decode this many sequences, whose texts would fill `num_blocks` together."""
        in_windows = min(num_blocks, num_seqs * (ceil_div(self.reach + MAX_ROLL_BACK, BLOCK_SIZE) + 1))
        in_states = 2 * num_seqs * self.states.block_bytes
        return num_blocks * self.full.block_bytes + in_windows * self.window.block_bytes + in_states

    def named_tensors(self) -> tuple[dict[str, Tensor], dict[str, tuple[int]]]:
        """With the dimension of each that grows."""
        tensors, dims = {}, {}
        for kind, pool in enumerate(self.pools):
            for index, member in enumerate(pool.members):
                name = f"cache {kind} {index}"
                tensors[name], dims[name] = member.tensors[member.place], (pool.dim,)
        return tensors, dims

    def resize(self, num_blocks: int, kept: Sequence[int]) -> None:
        """Of all the layers that keep keys."""
        for pool in self.pools:
            if pool is not self.states:
                pool.resize(num_blocks, kept)


def read_slots(pool: Tensor, slots: Tensor) -> Tensor:
    """From `slots` `[B, T]` to states as transformers has them, `[B, heads, T, D]`."""
    return pool.flatten(1, 2).index_select(1, slots.flatten()).unflatten(1, slots.shape).transpose(0, 1)


def write_slots(pool: Tensor, slots: Tensor, states: Tensor) -> None:
    pool.flatten(1, 2).index_copy_(1, slots.flatten(), states.transpose(0, 1).flatten(1, 2))


def read_states(pool: Tensor, slots: Tensor, spec: StateSpec) -> Tensor:
    """From `slots` `[B]` to states as transformers has them."""
    found, (*leading, rows, columns) = pool[slots].to(spec.dtype), spec.shape
    return found.view(-1, *leading, columns, rows).mT if spec.is_transposed else found.view(-1, *spec.shape)


def write_states(pool: Tensor, slots: Tensor, spec: StateSpec, states: Tensor) -> None:
    pool[slots] = (states.mT if spec.is_transposed else states).reshape(-1, *pool.shape[1:]).to(pool.dtype)
