"""From what the scheduler has chosen to the tensors that a step reads."""

from itertools import accumulate
from math import prod
from typing import NamedTuple

import numpy as np
import torch

from accelerate_awq.custom_ops.packing import ceil_div, round_up
from accelerate_awq.engine.sequence import Scheduled
from accelerate_awq.model_patches.forward_batch import ForwardBatch
from accelerate_awq.model_patches.kv_cache import BLOCK_SIZE, NULL_BLOCK, KVCache

MAX_PADDED_TOKENS = 1024  # a step with more is not bound by its launches
_MIN_WIDTH = 2  # Dynamo may take a size of 1 for a constant


def bucket(count: int) -> int:
    """1, 2, 3, 4, 6, 8, 12, 16, 24, ...: few distinct sizes, and at most a third of each idle."""
    return round_up(count, 1 << max(count.bit_length() - 2, 0))


def coarse_bucket(count: int, least: int) -> int:
    """For sizes that cost next to nothing when they are too large."""
    return least if count <= least else coarse_bucket(count, 4 * least)


class BatchShape(NamedTuple):
    tokens: int
    seqs: int
    logits: int
    width: int  # of the block table

    @staticmethod
    def of(batch: list[Scheduled]) -> "BatchShape":
        tokens = logits = longest = 0
        for _, start, stop, num_logits in batch:
            tokens, logits, longest = tokens + stop - start, logits + num_logits, max(longest, stop)
        return BatchShape(tokens, len(batch), logits, max(ceil_div(longest, BLOCK_SIZE), _MIN_WIDTH))

    def padded(self, reads_whole_table: bool) -> "BatchShape":
        """The bucket whose recorded graph serves this shape."""
        width = bucket(max(self.width, 16)) if reads_whole_table else coarse_bucket(self.width, 64)
        if self.tokens == self.seqs:
            return BatchShape(rows := bucket(self.seqs), rows, rows, width)
        seqs = coarse_bucket(self.seqs + 1, 4)  # one more takes the tokens that pad
        tokens = bucket(max(self.tokens, seqs + 1, 16))
        return BatchShape(tokens, seqs, coarse_bucket(max(self.logits, self.seqs), 4), width)


class InputBuffers:
    """A `ForwardBatch` of one shape, at fixed addresses. All its tensors reach the device in one copy."""

    def __init__(self, shape: BatchShape, cache: KVCache) -> None:
        self.shape, table = shape, (shape.seqs, shape.width)
        wide = dict.fromkeys(("input_ids", "positions", "slot_mapping"), shape.tokens) | {
            "logits_indices": shape.logits
        }
        narrow = {"seq_lens": (shape.seqs,), "query_start_loc": (shape.seqs + 1,), "block_table": table}
        if cache.window.members:
            wide["window_slot_mapping"], narrow["window_block_table"] = shape.tokens, table
        if cache.states.members:
            narrow["state_indices"] = (shape.seqs, 2)
        parts: list[tuple[str, tuple[int, ...], torch.dtype]]
        parts = [(name, (count,), torch.int64) for name, count in wide.items()]
        parts += [(name, size, torch.int32) for name, size in narrow.items()]
        starts = list(accumulate((round_up(prod(size) * kind.itemsize, 16) for _, size, kind in parts), initial=0))
        self._host = torch.zeros(starts[-1], dtype=torch.uint8)
        self._device = self._host.to(cache.device)

        def carve(memory: torch.Tensor) -> dict[str, torch.Tensor]:
            return {  # without dlpack they would be traced as views, with varying offsets
                name: torch.from_dlpack(memory[at : at + prod(size) * kind.itemsize].view(kind).view(size))
                for at, (name, size, kind) in zip(starts, parts, strict=False)
            }

        self.batch = ForwardBatch(**(tensors := carve(self._device)))
        arrays = {name: x.numpy() for name, x in (tensors if self._device is self._host else carve(self._host)).items()}
        self._arrays = [arrays.pop(name) for name in ForwardBatch._fields[:7]]
        self._of_other_pools = arrays

    def fill(self, batch: list[Scheduled]) -> None:
        """What pads the shape is sequences of token 0 in the null block."""
        input_ids, positions, slot_mapping, logits_indices, seq_lens, query_start_loc, block_table = self._arrays
        tokens, places, slots, wanted, starts = [], [], [], [], [0]  # type: ignore[var-annotated]
        for row, (seq, start, stop, num_logits) in enumerate(batch):
            table = seq.block_table[: self.shape.width]
            block_table[row, : len(table)] = table
            tokens += seq.token_ids[start:stop]
            places += range(start + seq.position_offset, stop + seq.position_offset)
            slots += [table[at // BLOCK_SIZE] * BLOCK_SIZE + at % BLOCK_SIZE for at in range(start, stop)]
            wanted += range(len(tokens) - num_logits, len(tokens))
            starts.append(len(tokens))
        lengths = [item.stop for item in batch]
        spare_tokens, spare_seqs = self.shape.tokens - len(tokens), self.shape.seqs - len(batch)
        if spare_seqs:
            counts = (
                [1] * spare_seqs if self.shape.tokens == self.shape.seqs else [spare_tokens] + [0] * (spare_seqs - 1)
            )
            starts += list(accumulate(counts, initial=len(tokens)))[1:]
            lengths += counts
            block_table[len(batch) :] = NULL_BLOCK
        columns = (input_ids, tokens), (positions, places), (slot_mapping, slots), (logits_indices, wanted)
        for array, values in columns:
            array[:] = values + [0] * (len(array) - len(values))
        seq_lens[:], query_start_loc[:] = np.array(lengths), starts
        if self._of_other_pools:
            self._fill_other_pools(batch, self._of_other_pools)
        if self._device is not self._host:
            self._device.copy_(self._host)

    def _fill_other_pools(self, batch: list[Scheduled], arrays: dict[str, np.ndarray]) -> None:
        for array in arrays.values():
            array.fill(NULL_BLOCK)
        if "state_indices" in arrays:
            arrays["state_indices"][: len(batch)] = [item.seq.state_slots for item in batch]
        if "window_block_table" in arrays:
            slots = []
            for row, (seq, start, stop, _) in enumerate(batch):
                table = seq.window_table[: self.shape.width]
                arrays["window_block_table"][row, : len(table)] = table
                slots += [table[at // BLOCK_SIZE] * BLOCK_SIZE + at % BLOCK_SIZE for at in range(start, stop)]
            arrays["window_slot_mapping"][: len(slots)] = slots
