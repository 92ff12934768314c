"""For sequences that keep their blocks: what transformers does with a `DynamicCache`, done on the paged cache."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from accelerate_awq.engine.kv_cache.coordinator import CacheCoordinator
from accelerate_awq.engine.sequence import Sequence
from accelerate_awq.engine.step import Scheduled
from accelerate_awq.model_patches.paged.cache_specs import SlidingWindowSpec, window_of


class DynamicCacheBridge:
    """Each row is a sequence. A `mask` is bool `[rows, columns]` on the CPU, and marks the columns that are tokens."""

    def __init__(self, coordinator: CacheCoordinator, exclusive: Callable[[], AbstractContextManager[None]]) -> None:
        self._coordinator = coordinator
        self._exclusive = exclusive
        self._layers = coordinator.cache.layers
        self.num_layers = len(self._layers)
        self.is_recurrent = coordinator.cache.is_recurrent
        self.counts_padding = coordinator.cache.counts_padding

    def fits(self, cache: DynamicCache) -> bool:
        """Whether `cache` holds what the model's own would hold after some text."""
        if cache.offloading:
            return False
        if not cache.layers:  # it makes layers for keys and values as they come
            return all(own.attention is not None and own.recurrent is None for own in self._layers)
        if len(cache.layers) != self.num_layers:
            return False
        length = int(cache.get_seq_length())
        device = self._coordinator.cache.device
        return all(own.spec.fits(layer, length, device) for own, layer in zip(self._layers, cache.layers, strict=True))

    def needs_whole_windows(self, cache: DynamicCache) -> bool:
        """Only a layer that forgets as ours do cannot be asked for what lies behind its window."""
        pairs = zip(self._layers, cache.layers, strict=False)
        windowed = [layer for own, layer in pairs if isinstance(own.spec.attention, SlidingWindowSpec)]
        return not windowed or any(not window_of(layer) or getattr(layer, "record_past", False) for layer in windowed)

    def load(self, seqs: list[Sequence], mask: Tensor, layers: list[Any]) -> None:
        """Let new sequences start with all their tokens computed, as transformers' `layers` hold them."""
        coordinator = self._coordinator
        with self._exclusive():
            for seq in seqs:
                if not seq.token_ids:
                    continue
                coordinator.attach(seq)
                if not coordinator.allocate(Scheduled(seq, 0, len(seq.token_ids), 0)):
                    for each in seqs:
                        coordinator.free(each)
                    raise coordinator.out_of_memory(mask.numel())
                coordinator.commit(seq, len(seq.token_ids))
            slots, positions = self._slots(seqs, mask), self._positions(mask)
            for own, layer in zip(self._layers, layers, strict=True):
                for entry in filter(None, own):
                    entry.spec.load(entry.tensors, slots[entry.group], positions, layer)
            tapped = coordinator.cache.tapped
            if tapped is not None:
                tapped.spec.load(tapped.tensors, slots[tapped.group], positions, None)

    def store(self, seqs: list[Sequence], mask: Tensor, cache: DynamicCache, first_column: int) -> None:
        """Add the columns from `first_column` on to `cache`."""
        with self._exclusive():
            slots, positions = self._slots(seqs, mask), self._positions(mask)
            columns = range(first_column, mask.shape[1])
            for index, own in enumerate(self._layers):
                for entry in filter(None, own):
                    entry.spec.store(entry.tensors, slots[entry.group], positions, cache, index, columns)

    def truncate(self, seqs: list[Sequence], lengths: list[int]) -> bool:
        """False, with nothing changed, if one of them cannot go back so far."""
        with self._exclusive():
            if not all(map(self._coordinator.can_truncate, seqs, lengths)):
                return False
            for seq, length in zip(seqs, lengths, strict=True):
                self._coordinator.truncate(seq, length)
        return True

    def fork(self, seqs: list[Sequence]) -> list[Sequence]:
        """Copies that share the blocks, so no key is moved."""
        with self._exclusive():
            return [self._coordinator.fork(seq) for seq in seqs]

    def _positions(self, mask: Tensor) -> Tensor:
        return (mask.cumsum(1) - 1).to(self._coordinator.cache.device)

    def _slots(self, seqs: list[Sequence], mask: Tensor) -> list[Tensor]:
        device: torch.device = self._coordinator.cache.device
        return [manager.slots(seqs, mask).to(device) for manager in self._coordinator.managers]
