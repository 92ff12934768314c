"""A transformers `DynamicCache` whose keys and values lie in the engine's blocks until somebody asks for them."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.cache_utils import CacheLayerMixin, LinearAttentionCacheLayerMixin

from accelerate_awq.custom_ops.runtime import interrupts
from accelerate_awq.engine.engine import Engine
from accelerate_awq.engine.sequence import Sequence
from accelerate_awq.model_patches.paged import kv_cache
from accelerate_awq.model_patches.paged.kv_cache import (
    BLOCK_SIZE,
    LayerSpec,
    read_slots,
    stock_states,
    window_of,
    write_slots,
)


def fits(cache: DynamicCache, engine: Engine) -> bool:
    """Whether `cache` holds what the model's own would hold after some text."""
    layers: list[Any] = cache.layers
    pools, given = engine.runner.cache, list(filter(None, map(LayerSpec.of, layers)))
    if cache.offloading or not layers:
        return not cache.offloading and all(spec.shapes and not spec.states for spec in pools.specs)
    if not len(layers) == len(given) == len(pools.specs):
        return False
    length = int(cache.get_seq_length())
    for layer, held, spec in zip(layers, given, pools.specs, strict=True):
        if spec.states and not isinstance(layer, LinearAttentionCacheLayerMixin):
            return False
        if (held.shapes, len(held.states)) != ((spec.shapes, len(spec.states)) if length else ((), 0)):
            return False
        if spec.shapes and window_of(layer) not in (0, spec.sliding_window, spec.chunk_size):
            return False
        if held.shapes and (layer.get_seq_length(), held.dtype, layer.keys.device) != (
            length,
            spec.dtype,
            pools.device,
        ):
            return False
    return True


def num_rows(cache: DynamicCache) -> int:
    """Of a stock cache that is not empty."""
    tensors = (x for layer in cache.layers for x in (getattr(layer, "keys", None), *stock_states(layer, True).values()))
    return next(len(x) for x in tensors if x is not None and x.numel())


class PagedCache:
    """Each row is a sequence, which leaves out the columns that the attention mask hides."""

    def __init__(self, cache: DynamicCache, engine: Engine, mask: Tensor) -> None:
        """`mask` is bool `[rows, columns that the cache holds]`, on the CPU."""
        self.cache, self.mask, self._engine = cache, mask, engine
        self.seqs = [Sequence([0] * count) for count in mask.sum(1).tolist()]
        self._layers: list[Any] | None = cache.layers
        self._num_stock, self._order = mask.shape[1], torch.arange(len(mask))  # what those layers hold of our rows
        # Only a stock layer that forgets as ours do cannot be asked to go back.
        stock = [layer for layer, spec in zip(cache.layers, engine.runner.cache.specs, strict=False) if spec.reach]
        forgets = bool(stock) and all(window_of(layer) and not getattr(layer, "record_past", False) for layer in stock)
        for seq in self.seqs:
            seq.keeps_blocks, seq.keeps_windows = True, not forgets
        if self._num_stock:
            self._load()
        layers: list[Any] = [_Layer(self, index) for index in range(len(engine.runner.cache.specs))]
        cache.layers = layers

    @property
    def is_open(self) -> bool:
        return self._layers is not None

    @interrupts.deferred()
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
        lengths = self.mask[:, :length].sum(1).tolist()
        if not all(map(self._engine.blocks.can_truncate, self.seqs, lengths)):
            return False
        self.mask = self.mask[:, :length]
        with self._engine.turn():
            for seq, kept in zip(self.seqs, lengths, strict=True):
                self._engine.blocks.truncate(seq, kept)
                del seq.token_ids[kept:]
                seq.num_exact = seq.num_exact and 0
        return True

    @interrupts.deferred()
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
                self._engine.blocks.share(seq)
        self._engine.abort(before)

    def _load(self) -> None:
        engine, pools = self._engine, self._engine.runner.cache
        with engine.turn():
            if not all(engine.blocks.admit(seq, [], 0) for seq in self.seqs):
                raise engine.scheduler.out_of_memory(self.mask.numel())
            for seq in self.seqs:
                engine.blocks.advance(seq, len(seq.token_ids))
            slots, mask, state_slots = self._slots(), self.mask.to(pools.device)[:, None, :, None], self._state_slots()
            for layer, spec, own in zip(self._layers or (), pools.specs, pools.layers, strict=True):
                for pool, states in zip(own, (layer.keys, layer.values) if spec.shapes else (), strict=False):
                    whole = torch.nn.functional.pad(states, (0, 0, self._num_stock - states.shape[2], 0))  # of a window
                    write_slots(pool, slots[spec.reach > 0], whole.where(mask, 0))
                for pool, state in zip(own[len(spec.shapes) :], spec.states, strict=True):
                    kv_cache.write_states(pool, state_slots, state, stock_states(layer, state.is_conv)[state.index])

    def _hand_back(self) -> None:
        if self._num_stock and not torch.equal(self._order, torch.arange(len(self._order))):
            self.cache.reorder_cache(self._order)  # type: ignore[arg-type]
        if self.mask.shape[1] <= self._num_stock:
            return
        with self._engine.turn():
            pools, slots = self._engine.runner.cache, [x[:, self._num_stock :] for x in self._slots()]
            for index, (spec, own) in enumerate(zip(pools.specs, pools.layers, strict=True)):
                if spec.shapes:
                    keys, values = (read_slots(pool, slots[spec.reach > 0]) for pool in own[:2])
                    self.cache.update(keys, values, index)
                if spec.states:
                    self._hand_back_states(self.cache.layers[index], spec, own[len(spec.shapes) :])

    def _hand_back_states(self, layer: Any, spec: LayerSpec, pools: list[Tensor]) -> None:
        for pool, state in zip(pools, spec.states, strict=True):
            update = layer.update_conv_state if state.is_conv else layer.update_recurrent_state
            update(kv_cache.read_states(pool, self._state_slots(), state), state.index)
        if hasattr(layer, "cumulative_length_linear"):
            layer.cumulative_length_linear.fill_(self.mask.shape[1])

    def _slots(self) -> list[Tensor]:
        """For each row and column, in the full pool and in the windows'. Hidden columns lie in the null block."""
        index, pools = (self.mask.cumsum(1) - 1).clamp(min=0), self._engine.runner.cache
        kinds = [[seq.block_table for seq in self.seqs], [seq.window_table for seq in self.seqs]]
        found = []
        for kind in kinds if pools.window.members else kinds[:1]:
            tables = torch.nn.utils.rnn.pad_sequence([torch.tensor([*table, 0]) for table in kind], True)
            slots = tables.gather(1, index // BLOCK_SIZE) * BLOCK_SIZE + index % BLOCK_SIZE
            found.append((slots * self.mask).to(pools.device))
        return found

    def _state_slots(self) -> Tensor:
        return torch.tensor([seq.state_slots[0] for seq in self.seqs], device=self._engine.runner.cache.device)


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


CacheLayerMixin.register(_Layer)  # older transformers asks only such a layer for its length
