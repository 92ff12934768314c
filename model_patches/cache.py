"""The key/value cache that we own, and its face inside the traced decode step."""

from typing import Any

import torch
from torch import Tensor
from transformers import Cache, DynamicCache
from transformers.cache_utils import CacheLayerMixin, DynamicLayer, DynamicSlidingWindowLayer

from accelerate_awq.custom_ops.packing import round_up


def capacity_for(length: int) -> int:
    """256, 512, 768, 1024, 1536, 2048, 3072, ...: few distinct sizes, and at most a third of the memory idle."""
    return round_up(length, max(256, 1 << max(length.bit_length() - 2, 0)))


class SlotLayer(CacheLayerMixin):
    """Behaves as a `DynamicLayer`, but fills buffers `[B, heads, capacity, D]` that are kept between requests.

    Unused slots hold zeros, because a masked NaN would still poison attention that reads the whole buffer. Sliding
    windows are left to the mask.
    """

    is_sliding = False
    is_croppable = True

    def __init__(self) -> None:
        super().__init__()
        self.buffers: tuple[Tensor, ...] = ()
        self.length = 0

    # What `generate` and its helpers read: the used part only.
    keys = property(lambda self: self.buffers[0][:, :, : self.length] if self.buffers else None, lambda *_: None)
    values = property(lambda self: self.buffers[1][:, :, : self.length] if self.buffers else None, lambda *_: None)

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        self.buffers = tuple(states[:, :, :0] for states in (key_states, value_states))
        self.is_initialized = True

    def reserve(self, length: int) -> bool:
        """Make room for `length` tokens, and say whether the buffers moved."""
        if length <= self.buffers[0].shape[2]:
            return False
        with torch.inference_mode(False):  # they must stay writable in later requests, whatever the mode of this one
            grown = [old.new_zeros((*old.shape[:2], capacity_for(length), old.shape[3])) for old in self.buffers]
        for new, old in zip(grown, self.buffers, strict=True):
            new[:, :, : self.length] = old[:, :, : self.length]
        self.buffers = tuple(grown)
        return True

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        if self.length == 0 and not (self.buffers and _kind(self.buffers[0]) == _kind(key_states)):
            self.lazy_initialization(key_states, value_states)
        end = self.length + key_states.shape[2]
        self.reserve(end)
        for buffer, states in zip(self.buffers, (key_states, value_states), strict=True):
            buffer[:, :, self.length : end] = states
        self.length = end
        return self.keys, self.values

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.length + query_length, 0

    def get_seq_length(self) -> int:
        return self.length

    def get_max_length(self) -> int:
        return -1

    def crop(self, count: int) -> None:
        """Drop the last `-count` tokens. Older transformers also passes the positive length to keep."""
        kept = min(count, self.length) if count > 0 else max(self.length + count, 0)
        for buffer in self.buffers:
            buffer[:, :, kept : self.length] = 0
        self.length = kept

    def reset(self) -> None:
        self.crop(-self.length)

    def reorder_cache(self, beam_idx: torch.LongTensor) -> None:
        for buffer in self.buffers:
            buffer[:, :, : self.length] = buffer[beam_idx.to(buffer.device), :, : self.length]


def _kind(states: Tensor) -> tuple[Any, ...]:
    return states.shape[:2], states.shape[3], states.dtype, states.device


class SlotCache(Cache):
    def __init__(self, depth: int) -> None:
        self.slots = [SlotLayer() for _ in range(depth)]
        super().__init__(layers=list(self.slots))

    @staticmethod
    def can_replace(cache: Any) -> bool:
        """Whether `cache` holds nothing but the keys and values of ordinary attention layers."""
        if type(cache) is not DynamicCache or cache.offloading or not cache.layers:
            return False
        return all(type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) for layer in cache.layers)

    def copy_into(self, cache: DynamicCache) -> DynamicCache:
        for index, layer in enumerate(self.slots):
            if layer.length:
                cache.update(layer.keys, layer.values, index)
        return cache


class _StepLayer(CacheLayerMixin):
    is_compileable = True
    is_sliding = False

    def __init__(self, keys: Tensor, values: Tensor, position: Tensor) -> None:
        super().__init__()
        self.buffers = (keys, values)
        self.position = position
        self.is_initialized = True

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        """The buffers exist from the start."""

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        keys, values = self.buffers
        keys.index_copy_(2, self.position, key_states)
        values.index_copy_(2, self.position, value_states)
        return keys, values

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.get_max_length(), 0

    def get_seq_length(self) -> Any:
        return self.position[0]

    def get_max_length(self) -> int:
        return self.buffers[0].shape[2]


class StepCache(Cache):
    """A `SlotCache`'s buffers for one token, whose slot is the tensor `position` (int64 `[1]`), not a Python number."""

    def __init__(self, cache: SlotCache, position: Tensor) -> None:
        super().__init__(layers=[_StepLayer(layer.buffers[0], layer.buffers[1], position) for layer in cache.slots])
