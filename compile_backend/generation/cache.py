"""A transformers `DynamicCache` whose keys and values lie in the engine's blocks until somebody asks for them."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from accelerate_awq.engine.engine import Engine
from accelerate_awq.engine.sequence import Sequence
from accelerate_awq.model_patches.kv_cache import BLOCK_SIZE, SPEC_OF_STOCK_LAYER, read_slots, write_slots


def fits(cache: DynamicCache, engine: Engine) -> bool:
    """Whether `cache` holds what the model's own would hold after some text."""
    if cache.offloading:
        return False
    layers: list[Any] = cache.layers
    pools = engine.runner.cache
    if layers and (len(layers) != len(pools.specs) or {*map(type, layers)} - {*SPEC_OF_STOCK_LAYER}):
        return False
    for layer, spec in zip(layers, pools.specs, strict=False):
        if getattr(layer, "sliding_window", 0) not in (0, spec.sliding_window, spec.chunk_size):
            return False
        if layer.get_seq_length() != cache.get_seq_length():
            return False
        if layer.get_seq_length() and (layer.keys.dtype, layer.keys.device) != (spec.dtype, pools.device):
            return False
    return True


class PagedCache:
    """Each row is a sequence, which leaves out the columns that the attention mask hides."""

    def __init__(self, cache: DynamicCache, engine: Engine, mask: Tensor) -> None:
        """`mask` is bool `[rows, columns that the cache holds]`, on the CPU."""
        self.cache, self.mask, self._engine = cache, mask, engine
        self.seqs = [Sequence([0] * count) for count in mask.sum(1).tolist()]
        self._layers: list[Any] | None = cache.layers
        self._num_stock, self._order = mask.shape[1], torch.arange(len(mask))  # what those layers hold of our rows
        for seq in self.seqs:
            seq.keeps_blocks = True
        if self._num_stock:
            self._load()
        layers: list[Any] = [_Layer(self, index) for index in range(len(engine.runner.cache.specs))]
        cache.layers = layers

    @property
    def is_open(self) -> bool:
        return self._layers is not None

    def close(self, hands_back: bool) -> None:
        """Free the blocks. Unless it `hands_back` their keys and values, the cache is left as it came."""
        if self._layers is None:
            return
        self.cache.layers, self._layers = self._layers, None
        try:
            if hands_back:
                self._hand_back()
        finally:
            self._engine.abort(self.seqs)

    def crop(self, count: int) -> bool:
        """Drop the last `count` columns, if that can be done here."""
        if count < 0 or (length := self.mask.shape[1] - count) < self._num_stock:
            return False
        self.mask = self.mask[:, :length]
        with self._engine.turn():
            for seq, kept in zip(self.seqs, self.mask.sum(1).tolist(), strict=True):
                self._engine.blocks.truncate(seq, kept)
                del seq.token_ids[kept:]
                seq.num_exact = seq.num_exact and 0
        return True

    def reorder(self, order: Tensor) -> None:
        """Beams share their blocks, so no key is moved."""
        before, order = self.seqs, order.cpu().long()
        self.seqs, self.mask, self._order = (
            [copy.copy(before[row]) for row in order.tolist()],
            self.mask[order],
            self._order[order],
        )
        with self._engine.turn():
            for seq in self.seqs:
                seq.token_ids, seq.block_hashes = seq.token_ids[:], seq.block_hashes[:]
                self._engine.blocks.share(seq, seq.block_table, seq.num_computed)
        self._engine.abort(before)

    def _load(self) -> None:
        engine, pools = self._engine, self._engine.runner.cache
        with engine.turn():
            if not all(engine.blocks.admit(seq, [], 0) for seq in self.seqs):
                raise engine.scheduler.out_of_memory(self.mask.numel())
            slots, mask = self._slots(), self.mask.to(pools.device)[:, None, :, None]
            for layer, own in zip(self._layers or (), pools.layers, strict=True):
                for pool, states in zip(own, (layer.keys, layer.values), strict=True):
                    whole = torch.nn.functional.pad(states, (0, 0, self._num_stock - states.shape[2], 0))  # of a window
                    write_slots(pool, slots, whole.where(mask, 0))
            for seq in self.seqs:
                seq.num_computed = len(seq.token_ids)

    def _hand_back(self) -> None:
        if self._num_stock and not torch.equal(self._order, torch.arange(len(self._order))):
            self.cache.reorder_cache(self._order)  # type: ignore[arg-type]
        if self.mask.shape[1] > self._num_stock:
            with self._engine.turn():
                slots = self._slots()[:, self._num_stock :]
                for index, (keys, values) in enumerate(self._engine.runner.cache.layers):
                    self.cache.update(read_slots(keys, slots), read_slots(values, slots), index)

    def _slots(self) -> Tensor:
        """For each row and column. Hidden columns lie in the null block."""
        index = (self.mask.cumsum(1) - 1).clamp(min=0)
        tables = torch.nn.utils.rnn.pad_sequence([torch.tensor([*seq.block_table, 0]) for seq in self.seqs], True)
        slots = tables.gather(1, index // BLOCK_SIZE) * BLOCK_SIZE + index % BLOCK_SIZE
        return (slots * self.mask).to(self._engine.runner.cache.device)


class _Layer:
    """Answers what transformers' loops ask between steps. Anything else brings the stock layers back first."""

    is_compileable, is_croppable = False, True

    def __init__(self, paged: PagedCache, index: int) -> None:
        self._paged, self._index = paged, index

    def get_seq_length(self) -> int:
        return self._paged.mask.shape[1] if self._paged.is_open else self._stock().get_seq_length()

    def crop(self, count: int) -> None:
        if not self._paged.is_open or (self._index == 0 and not self._paged.crop(-int(count))):
            self._stock().crop(count)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        if not self._paged.is_open:
            self._stock().reorder_cache(beam_idx)
        elif self._index == 0:
            self._paged.reorder(beam_idx)

    def __getattr__(self, name: str) -> object:
        return getattr(self._stock(), name)

    def __reduce_ex__(self, protocol: Any) -> tuple[Callable[..., object], tuple[object]]:
        return copy.copy, (self._stock(),)

    def _stock(self) -> Any:
        self._paged.close(hands_back=True)
        return self._paged.cache.layers[self._index]
