"""From what the scheduler has chosen to the tensors that a step reads."""

from array import array
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch

from accelerate_awq.custom_ops.weights.packing import ceil_div, round_up
from accelerate_awq.engine.buffers import Buffers
from accelerate_awq.engine.sequence import Scheduled
from accelerate_awq.model_patches.paged.forward_batch import ForwardBatch
from accelerate_awq.model_patches.paged.kv_cache import BLOCK_SIZE, NULL_BLOCK, KVCache

MAX_PADDED_TOKENS = 1024  # of several sequences in a recorded step; with more, padding costs what a replay saves
_MAX_LONE_TOKENS, _LONE_STEP = 2048, 256  # a lone prompt has few shapes, so it can afford more and finer buckets
_DRAFT_TOKENS = (8, 16)  # up to 8 rows take the launches of one
_MIN_PROMPT_TOKENS = 32
_SPARE_SEQS = 2  # for prompts that a step does not finish, which have no logits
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

    @property
    def is_worth_recording(self) -> bool:
        return self.tokens <= (_MAX_LONE_TOKENS if self.seqs == 1 else MAX_PADDED_TOKENS)

    def padded(self, reads_whole_table: bool) -> "BatchShape":
        """The bucket whose recorded graph serves this shape.

        From 32 tokens on, it has at most 1.5 times the tokens and the logits. An empty sequence costs next to nothing,
        so the number of sequences follows from that of logits, and adds no graphs.
        """
        width = bucket(max(self.width, 16)) if reads_whole_table else coarse_bucket(self.width, 64)
        if self.tokens == self.seqs:
            return BatchShape(rows := bucket(self.seqs), rows, rows, width)
        tokens = _token_bucket(self.tokens)
        logits = bucket(max(self.logits, 1))
        if tokens in _DRAFT_TOKENS and logits > 1:  # so few rows cost the head what one does
            logits = tokens
        # One more takes the tokens that pad. The sum is never a bucket of tokens, which would mean a decoding step.
        seqs = bucket(max(logits, self.seqs - _SPARE_SEQS)) + _SPARE_SEQS + 1
        return BatchShape(tokens, seqs, logits, width)


def _token_bucket(count: int) -> int:
    """For a step with prompts or drafts."""
    for tokens in _DRAFT_TOKENS:
        if count <= tokens:
            return tokens
    if count > MAX_PADDED_TOKENS:
        return round_up(count, _LONE_STEP)
    return bucket(max(count, _MIN_PROMPT_TOKENS))


class InputBuffers(Buffers):
    """A `ForwardBatch` of one shape."""

    def __init__(self, shape: BatchShape, cache: KVCache) -> None:
        self.shape, table = shape, (shape.seqs, shape.width)
        wide = dict.fromkeys(("input_ids", "positions", "slot_mapping"), shape.tokens)
        wide |= dict.fromkeys(("logits_indices", "logits_seq_lens"), shape.logits)
        narrow = {"seq_lens": (shape.seqs,), "query_start_loc": (shape.seqs + 1,), "block_table": table}
        if cache.window.members:
            wide["window_slot_mapping"], narrow["window_block_table"] = shape.tokens, table
        if cache.states.members:
            narrow["read_slots"], narrow["write_slots"] = (shape.seqs,), (shape.tokens,)
        parts = {name: (size, torch.int32) for name, size in narrow.items()}
        super().__init__(parts | {name: ((count,), torch.int64) for name, count in wide.items()}, cache.device)
        self.logits_seq_lens = self.tensors.pop("logits_seq_lens")  # how many tokens each row of logits follows
        self.batch = ForwardBatch(**self.tensors)
        self._arrays = [self.arrays.pop(name) for name in (*ForwardBatch._fields[:7], "logits_seq_lens")]

    def fill(self, batch: list[Scheduled]) -> None:
        """What pads the shape is sequences of token 0 in the null block."""
        input_ids, positions, slot_mapping, logits_indices, seq_lens, starts_array, block_table, lens = self._arrays
        tokens, places, slots, wanted, before, starts = [], [], [], [], [], [0]  # type: ignore[var-annotated]
        width = self.shape.width
        tables, nulls = array("i"), array("i", [NULL_BLOCK]) * width
        for seq, start, stop, num_logits in batch:
            table, known = seq.block_table, seq.token_ids
            tables.fromlist(table[:width])
            tables += nulls[len(table) :]
            if stop - start == num_logits == 1:  # the same, in a fraction of the time
                wanted.append(len(tokens))
                tokens.append(known[start] if start < len(known) else seq.lookahead[0])
                places.append(start + seq.position_offset)
                slots.append(table[start // BLOCK_SIZE] * BLOCK_SIZE + start % BLOCK_SIZE)
                before.append(stop)
            else:
                tokens += [*known[start:stop], *seq.lookahead[: max(stop - len(known), 0)]]
                places += range(start + seq.position_offset, stop + seq.position_offset)
                slots += [table[at // BLOCK_SIZE] * BLOCK_SIZE + at % BLOCK_SIZE for at in range(start, stop)]
                wanted += range(len(tokens) - num_logits, len(tokens))
                before += range(stop - num_logits + 1, stop + 1)
            starts.append(len(tokens))
        block_table.reshape(-1)[: len(tables)] = tables
        lengths = [item.stop for item in batch]
        spare_tokens, spare_seqs = self.shape.tokens - len(tokens), self.shape.seqs - len(batch)
        if spare_seqs:
            block_table[len(batch) :] = NULL_BLOCK
            counts = (
                [1] * spare_seqs if self.shape.tokens == self.shape.seqs else [spare_tokens] + [0] * (spare_seqs - 1)
            )
            starts += list(accumulate(counts, initial=len(tokens)))[1:]
            lengths += counts
        columns = (input_ids, tokens), (positions, places), (slot_mapping, slots), (logits_indices, wanted)
        for target, values in (*columns, (lens, before)):
            target[:] = values + [0] * (len(target) - len(values))
        seq_lens[:], starts_array[:] = lengths, starts
        if self.arrays:
            self._fill_other_pools(batch, self.arrays)
        self.send()

    def _fill_other_pools(self, batch: list[Scheduled], arrays: dict[str, np.ndarray]) -> None:
        for target in arrays.values():
            target.fill(NULL_BLOCK)
        if "read_slots" in arrays:
            last_tokens = list(accumulate((item.stop - item.start for item in batch), initial=-1))[1:]
            arrays["read_slots"][: len(batch)] = [item.seq.state_slots[0] for item in batch]
            arrays["write_slots"][last_tokens] = [item.seq.state_slots[1] for item in batch]
        if "window_block_table" in arrays:
            slots = []
            for row, (seq, start, stop, _) in enumerate(batch):
                table = seq.window_table[: self.shape.width]
                arrays["window_block_table"][row, : len(table)] = table
                slots += [table[at // BLOCK_SIZE] * BLOCK_SIZE + at % BLOCK_SIZE for at in range(start, stop)]
            arrays["window_slot_mapping"][: len(slots)] = slots
