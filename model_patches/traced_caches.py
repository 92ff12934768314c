"""A `SlotCache`'s faces inside traced graphs, where no length is a Python number, and as a pool of pages."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import Cache
from transformers.cache_utils import CacheLayerMixin

from accelerate_awq.model_patches.cache import SlotCache


class Paged(NamedTuple):
    """A step's keys or values, and the pool that attention itself is to write them to."""

    new: Tensor
    pool: Tensor


class _TracedLayer(CacheLayerMixin):
    is_compileable = True
    is_sliding = False

    def __init__(self, buffers: tuple[Tensor, ...], slots: Tensor) -> None:
        super().__init__()
        self.buffers = buffers
        self.slots = slots
        self.is_initialized = True

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        """The buffers exist from the start."""

    def get_max_length(self) -> int:
        return self.buffers[0].shape[2]

    def _write(self, slots: Tensor, key_states: Tensor, value_states: Tensor) -> None:
        self.buffers[0].index_copy_(2, slots, key_states)
        self.buffers[1].index_copy_(2, slots, value_states)


class _StepLayer(_TracedLayer):
    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        self._write(self.slots, key_states, value_states)
        return self.buffers[0], self.buffers[1]

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.get_max_length(), 0

    def get_seq_length(self) -> Any:
        return self.slots[0]


class _PromptLayer(_TracedLayer):
    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        self._write(torch.arange(key_states.shape[2], device=key_states.device), key_states, value_states)
        return key_states, value_states

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return query_length, 0

    def get_seq_length(self) -> int:
        return 0


class _PagedLayer(_StepLayer):
    def __init__(self, buffers: tuple[Tensor, ...], slots: Tensor, table: Tensor) -> None:
        super().__init__(buffers, slots)
        self.table = table

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        return Paged(key_states, self.buffers[0]), Paged(value_states, self.buffers[1])

    def get_max_length(self) -> int:
        return self.table.shape[1]


class PagedCache(Cache):
    """For one token of each row, where `cache` is a single row that they share as a pool."""

    def __init__(self, cache: SlotCache, slots: Tensor, table: Tensor) -> None:
        super().__init__(layers=[_PagedLayer(layer.buffers, slots, table) for layer in cache.slots])


class _PieceLayer(_TracedLayer):
    def __init__(self, buffers: tuple[Tensor, ...], places: Tensor, start: int) -> None:
        super().__init__(buffers, places)
        self.start = start

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        self._write(self.slots[self.start :], key_states, value_states)
        if not self.start:
            return key_states, value_states
        return self.buffers[0].index_select(2, self.slots), self.buffers[1].index_select(2, self.slots)

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return len(self.slots), 0

    def get_seq_length(self) -> int:
        return self.start


class PieceCache(Cache):
    """For one eager call with a text's tokens from `start` on. All of its tokens have these `places` in the pool."""

    def __init__(self, cache: SlotCache, places: Tensor, start: int) -> None:
        super().__init__(layers=[_PieceLayer(layer.buffers, places, start) for layer in cache.slots])

    @property
    def is_compileable(self) -> bool:
        return False


class StepCache(Cache):
    """For tokens that go into `slots` (int64 `[T]`). Attention gets the whole buffers."""

    def __init__(self, cache: SlotCache, slots: Tensor) -> None:
        super().__init__(layers=[_StepLayer(layer.buffers, slots) for layer in cache.slots])


class PromptCache(Cache):
    """For the first tokens. They are stored, and attention gets them alone."""

    def __init__(self, cache: SlotCache, slots: Tensor) -> None:
        super().__init__(layers=[_PromptLayer(layer.buffers, slots) for layer in cache.slots])
