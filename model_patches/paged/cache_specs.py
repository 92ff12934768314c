"""The kinds of cache. Each names the tensors that a layer keeps, and converts them to and from transformers' layer."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import cache_utils as upstream

from accelerate_awq.custom_ops.ops.rounded_cache import KeyStatistics, RoundedCache, slot_words

BLOCK_SIZE = 16  # tokens
NULL_BLOCK = 0  # belongs to no sequence: padding writes to it, and masked columns read it

Tensors = dict[str, Tensor]

_KNOWN_LAYERS = {
    upstream.DynamicLayer,
    upstream.DynamicSlidingWindowLayer,
    upstream.LinearAttentionLayer,
    upstream.LinearAttentionAndFullAttentionLayer,
    upstream.LinearAttentionAndSlidingWindowAttentionLayer,
    getattr(upstream, "DummyLayer", None),  # not in older transformers
}


class TensorSpec(NamedTuple):
    block_shape: tuple[int, ...]
    dtype: torch.dtype


class CacheSpec(ABC):
    """What one layer keeps of one kind. `slots` is what that kind's manager gives for the rows of a batch.

    `positions`, `[rows, columns]`, counts the tokens of each row.
    """

    block_dim: ClassVar[int]  # along which the blocks of each tensor lie

    @abstractmethod
    def tensors(self) -> dict[str, TensorSpec]: ...

    @abstractmethod
    def fits(self, layer: Any, length: int, device: torch.device) -> bool:
        """Whether transformers' `layer` holds what the model's own would hold after `length` tokens."""

    @abstractmethod
    def load(self, tensors: Tensors, slots: Tensor, positions: Tensor, layer: Any) -> None:
        """Copy the contents of transformers' `layer` into `tensors`."""

    @abstractmethod
    def store(
        self, tensors: Tensors, slots: Tensor, positions: Tensor, cache: upstream.Cache, index: int, columns: range
    ) -> None:
        """Bring layer `index` of transformers' `cache`, which lacks these `columns`, up to date."""

    @property
    def block_bytes(self) -> int:
        return sum(math.prod(shape) * dtype.itemsize for shape, dtype in self.tensors().values())


@dataclass(frozen=True)
class FullAttentionSpec(CacheSpec):
    """A key and a value for every token. `slots` is `[rows, columns]`."""

    block_dim: ClassVar[int] = 1

    key_shape: tuple[int, int]  # heads and channels
    value_shape: tuple[int, int]
    dtype: torch.dtype
    # The layer's mask, which the first eager step finds out:
    sliding_window: int = 0
    chunk_size: int = 0
    # If keys and values are rounded:
    bits: int = 0
    statistics: KeyStatistics | None = field(default=None, compare=False)

    def rounded(self, bits: int, spans: int, device: torch.device) -> "FullAttentionSpec":
        """With neutral statistics for this many spans of positions."""
        heads, size = self.key_shape
        means = torch.zeros((heads, spans, size), dtype=self.dtype, device=device)
        gains = torch.ones((heads, size), dtype=torch.float32, device=device)
        return replace(self, bits=bits, statistics=KeyStatistics(gains, means))

    def unrounded(self) -> "FullAttentionSpec":
        return replace(self, bits=0, statistics=None)

    def tensors(self) -> dict[str, TensorSpec]:
        if self.bits:
            heads, size = self.key_shape
            words = TensorSpec((heads, BLOCK_SIZE, slot_words(size, self.bits)), torch.int32)
            return {"keys": words, "values": words}
        shapes = {"keys": self.key_shape, "values": self.value_shape}
        return {name: TensorSpec((heads, BLOCK_SIZE, size), self.dtype) for name, (heads, size) in shapes.items()}

    def fits(self, layer: Any, length: int, device: torch.device) -> bool:
        if window_of(layer) not in (0, self.sliding_window, self.chunk_size):
            return False
        held = _attention_spec_of(layer)
        if held is None or not length:
            return held is None and not length
        is_alike = held.tensors() == self.unrounded().tensors()
        return is_alike and layer.get_seq_length() == length and layer.keys.device == device

    def load(self, tensors: Tensors, slots: Tensor, positions: Tensor, layer: Any) -> None:
        is_kept = (slots // BLOCK_SIZE != NULL_BLOCK)[:, None, :, None]
        forgotten = slots.shape[1] - layer.keys.shape[2]  # by a window
        keys, values = (F.pad(states, (0, 0, forgotten, 0)).where(is_kept, 0) for states in (layer.keys, layer.values))
        if self.statistics is None:
            write_slots(tensors["keys"], slots, keys)
            write_slots(tensors["values"], slots, values)
        else:
            keys, values = (states.transpose(0, 1).flatten(1, 2) for states in (keys, values))
            rounded = RoundedCache(tensors["keys"], tensors["values"], self.statistics)
            rounded.write(slots.flatten(), positions.flatten(), keys, values)

    def store(
        self, tensors: Tensors, slots: Tensor, positions: Tensor, cache: upstream.Cache, index: int, columns: range
    ) -> None:
        new = slots[:, columns.start : columns.stop]
        if self.statistics is None:
            keys, values = read_slots(tensors["keys"], new), read_slots(tensors["values"], new)
        else:
            rounded = RoundedCache(tensors["keys"], tensors["values"], self.statistics)
            held = rounded.read(new.flatten(), positions[:, columns.start : columns.stop].flatten())
            keys, values = (states.to(self.dtype).unflatten(1, new.shape).transpose(0, 1) for states in held)
        cache.update(keys, values, index)


@dataclass(frozen=True)
class SlidingWindowSpec(FullAttentionSpec):
    """Keys and values for only the last `window_size` tokens."""

    window_size: int = 0


@dataclass(frozen=True)
class StateSpec:
    """A tensor of fixed size that stands for all of a sequence's tokens, or for its last few."""

    is_conv: bool
    index: int  # among the layer's states of its kind
    shape: tuple[int, ...]  # in transformers, as is `dtype`
    dtype: torch.dtype

    @property
    def name(self) -> str:
        return f"{'conv' if self.is_conv else 'recurrent'} state {self.index}"


@dataclass(frozen=True)
class RecurrentSpec(CacheSpec):
    """The states of a convolution, a delta rule or Mamba. A block is one slot, and `slots` is `[rows]`."""

    block_dim: ClassVar[int] = 0

    states: tuple[StateSpec, ...]
    # The first eager step finds these out:
    is_mamba: bool = False
    prefill_differs: bool = False  # the model computes a token of a prompt in another way than one of an answer

    def tensors(self) -> dict[str, TensorSpec]:
        found = {}
        for state in self.states:
            if state.is_conv:
                found[state.name] = TensorSpec(state.shape[::-1], state.dtype)
            else:
                found[state.name] = TensorSpec((math.prod(state.shape),), torch.float32)
        return found

    def fits(self, layer: Any, length: int, device: torch.device) -> bool:
        if not isinstance(layer, upstream.LinearAttentionCacheLayerMixin):
            return False
        return len(_state_specs_of(layer)) == (len(self.states) if length else 0)

    def load(self, tensors: Tensors, slots: Tensor, positions: Tensor, layer: Any) -> None:
        for state in self.states:
            values = states_of(layer, state.is_conv)[state.index]
            if self._is_transposed(state):
                values = values.mT
            pool = tensors[state.name]
            pool[slots] = values.reshape(-1, *pool.shape[1:]).to(pool.dtype)

    def store(
        self, tensors: Tensors, slots: Tensor, positions: Tensor, cache: upstream.Cache, index: int, columns: range
    ) -> None:
        layer: Any = cache.layers[index]
        for state in self.states:
            values = tensors[state.name][slots].to(state.dtype)
            if self._is_transposed(state):
                *leading, height, width = state.shape
                values = values.view(-1, *leading, width, height).mT
            else:
                values = values.view(-1, *state.shape)
            update = layer.update_conv_state if state.is_conv else layer.update_recurrent_state
            update(values, state.index)
        if hasattr(layer, "cumulative_length_linear"):
            layer.cumulative_length_linear.fill_(columns.stop)

    def _is_transposed(self, state: StateSpec) -> bool:
        """Whether our ops have its last two dimensions the other way round than transformers."""
        return state.is_conv or self.is_mamba


class LayerSpec(NamedTuple):
    """What a layer keeps. That is nothing if it reads another's keys, or attends only to pictures."""

    attention: FullAttentionSpec | None = None
    recurrent: RecurrentSpec | None = None

    @staticmethod
    def of(layer: object) -> "LayerSpec | None":
        """From a layer of a `DynamicCache`. None if it is of an unknown kind."""
        if type(layer) not in _KNOWN_LAYERS or any(x.ndim != 4 for x in _keys_and_values_of(layer)):
            return None
        states = _state_specs_of(layer)
        return LayerSpec(_attention_spec_of(layer), RecurrentSpec(states) if states else None)

    def within(self, context_length: int) -> "LayerSpec":
        """A window as long as the context leaves nothing behind, and a group of its own would only cost time."""
        spec = self.attention
        if not isinstance(spec, SlidingWindowSpec) or spec.window_size < context_length:
            return self
        full = FullAttentionSpec(spec.key_shape, spec.value_shape, spec.dtype, spec.sliding_window)
        return LayerSpec(full, self.recurrent)

    def fits(self, layer: object, length: int, device: torch.device) -> bool:
        held = LayerSpec.of(layer)
        if held is None:
            return False
        return all(
            found is None if spec is None else spec.fits(layer, length, device)
            for spec, found in zip(self, held, strict=True)
        )


def states_of(layer: object, is_conv: bool) -> dict[int, Tensor]:
    states = getattr(layer, "conv_states" if is_conv else "recurrent_states", {})
    return {index: state for index, state in states.items() if state is not None}


def window_of(layer: object) -> int:
    return getattr(layer, "sliding_window", 0)


def read_slots(pool: Tensor, slots: Tensor) -> Tensor:
    """From `slots` `[B, T]` to keys or values as transformers has them, `[B, heads, T, D]`."""
    return pool.flatten(1, 2).index_select(1, slots.flatten()).unflatten(1, slots.shape).transpose(0, 1)


def write_slots(pool: Tensor, slots: Tensor, states: Tensor) -> None:
    pool.flatten(1, 2).index_copy_(1, slots.flatten(), states.transpose(0, 1).flatten(1, 2))


def _keys_and_values_of(layer: object) -> list[Tensor]:
    keys = getattr(layer, "keys", None)
    values = getattr(layer, "values", None)
    return [] if keys is None or values is None or not keys.numel() else [keys, values]


def _attention_spec_of(layer: object) -> FullAttentionSpec | None:
    held = _keys_and_values_of(layer)
    if not held:
        return None
    key_shape, value_shape = ((x.shape[1], x.shape[3]) for x in held)
    window = window_of(layer)
    if window:
        return SlidingWindowSpec(key_shape, value_shape, held[0].dtype, sliding_window=window, window_size=window)
    return FullAttentionSpec(key_shape, value_shape, held[0].dtype)


def _state_specs_of(layer: object) -> tuple[StateSpec, ...]:
    return tuple(
        StateSpec(is_conv, index, tuple(state.shape[1:]), state.dtype)
        for is_conv in (True, False)
        for index, state in states_of(layer, is_conv).items()
    )
