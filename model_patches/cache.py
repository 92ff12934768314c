"""The key/value cache that we own."""

import math
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, DynamicCache
from transformers.cache_utils import CacheLayerMixin, DynamicLayer, DynamicSlidingWindowLayer

from accelerate_awq.custom_ops.packing import round_up


def capacity_for(length: int) -> int:
    """256, 512, 768, 1024, 1536, 2048, 3072, ...: few distinct sizes, and at most a third of the memory idle."""
    return round_up(length, max(256, 1 << max(length.bit_length() - 2, 0)))


def batch_bucket(rows: int) -> int:
    """1, 2, 3, 4, 6, 8, 12, 16, 24, ...: likewise."""
    return round_up(rows, 1 << max(rows.bit_length() - 2, 0))


class SlotLayer(CacheLayerMixin):
    """Behaves as a `DynamicLayer`, but fills buffers `[B, heads, capacity, D]` that are kept between requests.

    Buffers of every shape start at the same address until they outgrow the memory, so recorded graphs stay valid.
    Unused slots hold zeros, because a masked NaN would still poison attention that reads the whole buffer. Sliding
    windows are left to the mask.
    """

    is_sliding = False
    is_croppable = True

    def __init__(self, pads_batch: bool = False) -> None:
        super().__init__()
        self.pads_batch = pads_batch
        self.buffers: tuple[Tensor, ...] = ()
        self.rows = self.length = 0
        self.touched = 0  # slots that may be non-zero, if more than `length`
        self._memory: tuple[Tensor, ...] = ()
        self._capacities: dict[int, int] = {}  # the last for each size of batch

    # What `generate` and its helpers read: the used part only.
    keys = property(lambda self: self._used(0), lambda *_: None)
    values = property(lambda self: self._used(1), lambda *_: None)

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        """Take the heads, width, dtype and device from these."""
        self.buffers = tuple(
            states.new_empty((0, states.shape[1], 0, states.shape[3])) for states in (key_states, value_states)
        )
        self._memory, self._capacities = tuple(buffer.flatten() for buffer in self.buffers), {}
        self.length = self.touched = 0
        self.is_initialized = True

    def begin(self, rows: int, capacity: int | None = None) -> None:
        """Shape the empty buffers for a batch."""
        self.reset()
        self.rows, batch = rows, batch_bucket(rows) if self.pads_batch else rows
        self._arrange(batch, self._capacities.get(batch, 0) if capacity is None else capacity)

    def reserve(self, length: int) -> None:
        if length > self.buffers[0].shape[2]:
            kept = [buffer[:, :, : self.length].clone() for buffer in self.buffers]
            self._clear(0)
            self._arrange(len(self.buffers[0]), capacity_for(length))
            for buffer, states in zip(self.buffers, kept, strict=True):
                buffer[:, :, : self.length] = states

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        if self.length == 0:
            if not self.buffers or _kind(self.buffers[0]) != _kind(key_states):
                self.lazy_initialization(key_states, value_states)
            self.begin(len(key_states))
        if len(key_states) != self.rows:
            raise RuntimeError(f"The cache holds {self.rows} rows and the input {len(key_states)}. Make them agree.")
        end = self.length + key_states.shape[2]
        self.reserve(end)
        start, self.length = self.length, end
        for buffer, states in zip(self.buffers, (key_states, value_states), strict=True):
            buffer[: self.rows, :, start:end] = states
        return self.keys, self.values

    def fill(self, keys: Tensor, values: Tensor, length: int) -> None:
        """Hold a text of `length` tokens, of which these are the last. A sliding window never looks at the others."""
        if not self.buffers or _kind(self.buffers[0]) != _kind(keys):
            self.lazy_initialization(keys, values)
        self.begin(len(keys))
        self.reserve(length)
        self.length = length
        for buffer, states in zip(self.buffers, (keys, values), strict=True):
            buffer[: self.rows, :, length - keys.shape[2] : length] = states.detach()

    @property
    def nbytes(self) -> int:
        return sum(memory.nbytes for memory in self._memory)

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.length + query_length, 0

    def get_seq_length(self) -> int:
        return self.length

    def get_max_length(self) -> int:
        return -1

    def crop(self, count: int) -> None:
        """Drop the last `-count` tokens. Older transformers also passes the positive length to keep."""
        count = int(count)  # it may come as a tensor
        kept = min(count, self.length) if count > 0 else max(self.length + count, 0)
        self._clear(kept)
        self.length = kept

    def reset(self) -> None:
        self.crop(-self.length)

    def reorder_cache(self, beam_idx: torch.LongTensor) -> None:
        for states in (self.keys, self.values):
            states.copy_(states[beam_idx.to(states.device)])

    def _used(self, index: int) -> Tensor | None:
        return self.buffers[index][: self.rows, :, : self.length] if self.buffers else None

    def _clear(self, start: int) -> None:
        if start < (stop := max(self.length, self.touched)):
            for buffer in self.buffers:
                buffer[:, :, start:stop] = 0
        self.touched = 0

    def _arrange(self, batch: int, capacity: int) -> None:
        shapes = [(batch, buffer.shape[1], capacity, buffer.shape[3]) for buffer in self.buffers]
        if shapes[0] == self.buffers[0].shape:
            return
        with torch.inference_mode(False):  # they must stay writable in later requests, whatever the mode of this one
            if math.prod(shapes[0]) > len(self._memory[0]):
                self._memory = tuple(old.new_zeros(math.prod(n)) for old, n in zip(self._memory, shapes, strict=True))
            # Detached, so that the compiler does not trace them as views.
            self.buffers = tuple(m[: math.prod(n)].view(n).detach() for m, n in zip(self._memory, shapes, strict=True))
        self._capacities[batch] = capacity


def _kind(states: Tensor) -> tuple[Any, ...]:
    return states.shape[1], states.shape[3], states.dtype, states.device


class SlotCache(Cache):
    def __init__(self, depth: int, pads_batch: bool = False) -> None:
        self.slots = [SlotLayer(pads_batch) for _ in range(depth)]
        super().__init__(layers=list(self.slots))

    @staticmethod
    def can_replace(cache: Any) -> bool:
        """Whether `cache` holds nothing but the keys and values of ordinary attention layers."""
        if type(cache) is not DynamicCache or cache.offloading or not cache.layers:
            return False
        return all(type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) for layer in cache.layers)

    @staticmethod
    def can_continue(cache: Any, stock: DynamicCache, dtype: torch.dtype, device: torch.device) -> bool:
        """Whether a caller's `cache` holds what `stock`, the model's own kind, would hold after some text."""
        if type(cache) is not DynamicCache or cache.offloading or not SlotCache.can_replace(stock):
            return False
        if not cache.layers:  # made without a config, and still empty
            return True
        layers: list[Any] = cache.layers
        if not SlotCache.can_replace(cache) or len(layers) != len(stock.layers):
            return False
        windows = zip(*([getattr(x, "sliding_window", 0) for x in each.layers] for each in (cache, stock)), strict=True)
        if any(given not in (0, own) for given, own in windows) or len({x.get_seq_length() for x in layers}) > 1:
            return False
        return not cache.get_seq_length() or all((x.keys.dtype, x.keys.device) == (dtype, device) for x in layers)

    @property
    def nbytes(self) -> int:
        return sum(layer.nbytes for layer in self.slots)

    def fill_from(self, cache: Any) -> None:
        if length := cache.get_seq_length():
            for layer, given in zip(self.slots, cache.layers, strict=True):
                layer.fill(given.keys, given.values, length)

    def copy_into(self, cache: DynamicCache) -> DynamicCache:
        """Append the tokens that `cache` does not have yet."""
        known = cache.get_seq_length()
        for index, layer in enumerate(self.slots):
            if layer.length > known:
                cache.update(layer.keys[:, :, known:], layer.values[:, :, known:], index)
        return cache
