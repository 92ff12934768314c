"""A manager for each kind of cache in `model_patches/paged/cache_specs.py`."""

from array import array
from collections import deque
from dataclasses import dataclass, field
from typing import cast

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from accelerate_awq.custom_ops.weights.packing import ceil_div
from accelerate_awq.engine.kv_cache.block_pool import BlockPool
from accelerate_awq.engine.kv_cache.manager import CacheManager, InputSpecs, Prefix
from accelerate_awq.engine.request import FOREVER
from accelerate_awq.engine.sequence import Sequence
from accelerate_awq.engine.step import Scheduled
from accelerate_awq.model_patches.paged.cache_specs import (
    BLOCK_SIZE,
    NULL_BLOCK,
    CacheSpec,
    FullAttentionSpec,
    RecurrentSpec,
    SlidingWindowSpec,
)

_WINDOW_SLACK = 64  # tokens that a window keeps beyond its own, so that a caller can take a draft back
_MIN_WINDOW_BLOCKS = 256  # that are wanted for prefixes
_MIN_STATE_SLOTS = 32  # the same: a long draft, and the snapshots of a few chats
# A chat template may write the last few tokens of a prompt or an answer differently in the next turn. So each of the
# two has snapshots at this many of its last block boundaries.
_SNAPSHOTS_AT_AN_END = 2


class FullAttentionManager(CacheManager):
    """Each sequence has a table with a block for every 16 tokens.

    A rejected draft needs no undoing: nothing reads past the committed tokens, and later ones overwrite it.
    """

    def __init__(self, pool: BlockPool) -> None:
        super().__init__(pool)
        self._tables: dict[Sequence, list[int]] = {}

    def longest_prefix(self, seq: Sequence, hashes: list[bytes]) -> int:
        for index, block_hash in enumerate(hashes):
            if self.pool.find(block_hash) is None:
                return index
        return len(hashes)

    def attach(self, seq: Sequence, prefix: Prefix) -> None:
        first = self._first_block_read(seq, len(prefix.hashes) * BLOCK_SIZE)
        blocks = [cast(int, self.pool.find(block_hash)) for block_hash in prefix.hashes[first:]]
        self.pool.add_references(blocks)
        self._tables[seq] = [NULL_BLOCK] * first + blocks

    def allocate(self, item: Scheduled) -> bool:
        """A prompt gets all its blocks with its first chunk, so that it cannot run out half-way."""
        return self._extend(item, max(item.stop, len(item.seq.token_ids)))

    def commit(self, seq: Sequence, num_computed: int, filled: dict[int, bytes]) -> None:
        for index, block_hash in filled.items():
            self.pool.cache(self._tables[seq][index], block_hash)

    def free(self, seq: Sequence) -> None:
        if seq in self._tables:
            self.truncate(seq, 0)
            del self._tables[seq]

    def fork(self, parent: Sequence, child: Sequence) -> None:
        self._tables[child] = self._tables[parent][: ceil_div(parent.num_computed, BLOCK_SIZE)]
        self.pool.add_references(self._tables[child])

    def can_truncate(self, seq: Sequence, length: int) -> bool:
        first = self._first_block_read(seq, length)
        return NULL_BLOCK not in self._tables[seq][first : first + 1]

    def truncate(self, seq: Sequence, length: int) -> None:
        """The last blocks are released first, so that a text's start stays cached longest."""
        table = self._tables[seq]
        while len(table) > ceil_div(length, BLOCK_SIZE):
            self.pool.release(table.pop())

    def input_specs(self, num_tokens: int, num_seqs: int, table_width: int) -> InputSpecs:
        return {"slot_mapping": ((num_tokens,), torch.int64), "block_table": ((num_seqs, table_width), torch.int32)}

    def fill_inputs(self, batch: list[Scheduled], arrays: dict[str, np.ndarray]) -> None:
        slot_mapping = arrays["slot_mapping"]
        block_table = arrays["block_table"]
        num_seqs, width = block_table.shape
        empty_row = array("i", [NULL_BLOCK]) * width
        rows = array("i")
        slots = []
        for item in batch:
            table = self._tables[item.seq]
            rows.fromlist(table[:width])
            rows += empty_row[len(table) :]
            for index in range(item.start, item.stop):
                slots.append(table[index // BLOCK_SIZE] * BLOCK_SIZE + index % BLOCK_SIZE)
        block_table.reshape(-1)[:] = rows + empty_row * (num_seqs - len(batch))
        slot_mapping[:] = slots + [0] * (len(slot_mapping) - len(slots))

    def slots_between(self, seq: Sequence, start: int, stop: int) -> list[int]:
        table = self._tables[seq]
        return [table[index // BLOCK_SIZE] * BLOCK_SIZE + index % BLOCK_SIZE for index in range(start, stop)]

    def slots(self, seqs: list[Sequence], mask: Tensor) -> Tensor:
        tables = [torch.tensor([*self._tables.get(seq, ()), NULL_BLOCK]) for seq in seqs]
        index = (mask.cumsum(1) - 1).clamp(min=0)
        blocks = pad_sequence(tables, batch_first=True).gather(1, index // BLOCK_SIZE)
        return (blocks * BLOCK_SIZE + index % BLOCK_SIZE) * mask

    def blocks_needed(self, text_blocks: int, num_seqs: int) -> int:
        return text_blocks

    def blocks_wanted(self, text_blocks: int, num_seqs: int) -> int:
        return text_blocks

    def max_draft_tokens(self) -> int:
        return FOREVER

    @property
    def bytes_per_draft_token(self) -> int:
        return 0

    def _first_block_read(self, seq: Sequence, position: int) -> int:
        """By a token at `position`."""
        return 0

    def _extend(self, item: Scheduled, num_tokens: int) -> bool:
        """Make the table hold `num_tokens`. If others may read the block that is written first, it is copied."""
        table = self._tables[item.seq]
        first_written = item.start // BLOCK_SIZE
        must_copy = first_written < len(table) and self.pool.is_shared(table[first_written])
        num_missing = max(ceil_div(num_tokens, BLOCK_SIZE) - len(table), 0)
        if not self.pool.ensure_free(num_missing + must_copy):
            return False
        for _ in range(num_missing):
            table.append(self.pool.take())
        if must_copy:
            shared = table[first_written]
            table[first_written] = self.pool.take()
            self.pool.group.copy_block(shared, table[first_written])
            self.pool.release(shared)
        return True


class SlidingWindowManager(FullAttentionManager):
    """The same tables, in which the blocks that the window has left behind become the null block."""

    def __init__(self, pool: BlockPool) -> None:
        super().__init__(pool)
        self._window_size = max(cast(SlidingWindowSpec, entry.spec).window_size for entry in pool.group.entries)

    def longest_prefix(self, seq: Sequence, hashes: list[bytes]) -> int:
        longest = 0
        run_start = 0  # of the cached blocks that end here
        for end, block_hash in enumerate(hashes, 1):
            if self.pool.find(block_hash) is None:
                run_start = end
            elif run_start <= self._first_block_read(seq, end * BLOCK_SIZE):
                longest = end
        return longest

    def allocate(self, item: Scheduled) -> bool:
        table = self._tables[item.seq]
        behind = self._first_block_read(item.seq, item.start - _WINDOW_SLACK)
        while behind and table[behind - 1] != NULL_BLOCK:
            behind -= 1
            self.pool.release(table[behind])
            table[behind] = NULL_BLOCK
        return self._extend(item, item.stop)

    def blocks_needed(self, text_blocks: int, num_seqs: int) -> int:
        return min(text_blocks, num_seqs * (ceil_div(self._window_size + _WINDOW_SLACK, BLOCK_SIZE) + 1))

    def blocks_wanted(self, text_blocks: int, num_seqs: int) -> int:
        return max(self.blocks_needed(text_blocks, num_seqs), min(text_blocks, _MIN_WINDOW_BLOCKS))

    def _first_block_read(self, seq: Sequence, position: int) -> int:
        if seq.request.keeps_windows:
            return 0
        return max(position - self._window_size + 1, 0) // BLOCK_SIZE


@dataclass
class _States:
    """One sequence's slots. A state is known by the number of tokens that it has read."""

    current: int  # after the committed tokens. The null block reads as zeros
    planned: dict[int, int] = field(default_factory=dict)  # those that the scheduled step writes, by their lengths
    snapshot_lengths: frozenset[int] = frozenset()  # of the prompt's snapshots, which are known from the start
    rolling_snapshots: deque[bytes] = field(default_factory=deque)  # the answer's, of which the latest stay


class RecurrentManager(CacheManager):
    """A state cannot go back, so a step writes one for every length from which anybody may want to go on.

    Those are its own end, the length before each draft token, and some block boundaries. A state at a boundary is a
    snapshot: it is cached under the hash of the block that ends there.
    """

    def __init__(self, pool: BlockPool) -> None:
        super().__init__(pool)
        self._states: dict[Sequence, _States] = {}

    def longest_prefix(self, seq: Sequence, hashes: list[bytes]) -> int:
        for count in range(len(hashes), 0, -1):
            if self.pool.find(hashes[count - 1]) is not None:
                return count
        return 0

    def attach(self, seq: Sequence, prefix: Prefix) -> None:
        """Snapshots are planned at the prompt's last boundaries, and where it parts from an earlier text."""
        states = _States(cast(int, self.pool.find(prefix.hashes[-1])) if prefix.hashes else NULL_BLOCK)
        self.pool.add_references([states.current])
        if seq.block_hashes is not None:
            last = seq.block_hashes.count(len(seq.token_ids) - seq.request.num_logits)
            boundaries = [prefix.num_seen, *range(last, last - _SNAPSHOTS_AT_AN_END, -1)]
            states.snapshot_lengths = frozenset(count * BLOCK_SIZE for count in boundaries)
        self._states[seq] = states

    def allocate(self, item: Scheduled) -> bool:
        states = self._states[item.seq]
        needed = range(item.stop - len(item.draft), item.stop + 1)
        # Checked and not taken: from its second step on, a sequence reads one slot while it writes another.
        headroom = 1 if states.current == NULL_BLOCK else 0
        if not self.pool.ensure_free(len(needed) + headroom - len(states.planned)):
            return False
        self._drop_planned(states)
        for length in needed:
            states.planned[length] = self.pool.take()
        for length in sorted(states.snapshot_lengths, reverse=True):
            if item.start < length < needed.start and self.pool.num_free:
                states.planned[length] = self.pool.take()
        return True

    def commit(self, seq: Sequence, num_computed: int, filled: dict[int, bytes]) -> None:
        states = self._states[seq]
        for index, block_hash in filled.items():
            length = (index + 1) * BLOCK_SIZE
            if length in states.snapshot_lengths and length in states.planned:
                self.pool.cache(states.planned[length], block_hash)
            elif length in states.planned:
                self._roll_snapshots(states, states.planned[length], block_hash)
        self.pool.release(states.current)
        states.current = states.planned.pop(num_computed)
        self._drop_planned(states)  # among them the states after rejected draft tokens

    def free(self, seq: Sequence) -> None:
        states = self._states.pop(seq, None)
        if states is not None:
            self._drop_planned(states)
            self.pool.release(states.current)

    def fork(self, parent: Sequence, child: Sequence) -> None:
        self._states[child] = _States(self._states[parent].current)
        self.pool.add_references([self._states[child].current])

    def can_truncate(self, seq: Sequence, length: int) -> bool:
        return False

    def truncate(self, seq: Sequence, length: int) -> None:
        raise RuntimeError("a recurrent state cannot go back")

    def input_specs(self, num_tokens: int, num_seqs: int, table_width: int) -> InputSpecs:
        for_each_token = ((num_tokens,), torch.int32)
        return {"read_slots": ((num_seqs,), torch.int32), "write_slots": for_each_token, "is_prefill": for_each_token}

    def fill_inputs(self, batch: list[Scheduled], arrays: dict[str, np.ndarray]) -> None:
        for target in arrays.values():
            target.fill(0)
        first_token = 0
        for row, item in enumerate(batch):
            states = self._states[item.seq]
            arrays["read_slots"][row] = states.current
            for length, slot in states.planned.items():
                if length <= item.stop:  # a step may be tried again without its draft
                    arrays["write_slots"][first_token + length - item.start - 1] = slot
            num_prefill = min(item.stop, item.seq.prefill_len) - item.start
            if num_prefill > 0:
                arrays["is_prefill"][first_token : first_token + num_prefill] = 1
            first_token += item.num_tokens

    def slots(self, seqs: list[Sequence], mask: Tensor) -> Tensor:
        return torch.tensor([self._states[seq].current if seq in self._states else NULL_BLOCK for seq in seqs])

    def blocks_needed(self, text_blocks: int, num_seqs: int) -> int:
        return 2 * num_seqs

    def blocks_wanted(self, text_blocks: int, num_seqs: int) -> int:
        return max(self.blocks_needed(text_blocks, num_seqs) + _SNAPSHOTS_AT_AN_END * num_seqs, _MIN_STATE_SLOTS)

    def max_draft_tokens(self) -> int:
        """Snapshots count as free, and the oldest are taken first. So drafts leave the more recent half alone."""
        return self.pool.num_free // 2

    @property
    def bytes_per_draft_token(self) -> int:
        return self.pool.group.block_bytes

    def _roll_snapshots(self, states: _States, slot: int, block_hash: bytes) -> None:
        """Nobody knows where an answer will end. So each boundary's state is cached, in the place of an earlier one."""
        if self.pool.find(block_hash) is not None:
            return
        self.pool.cache(slot, block_hash)
        states.rolling_snapshots.append(block_hash)
        if len(states.rolling_snapshots) > _SNAPSHOTS_AT_AN_END:
            self.pool.evict(states.rolling_snapshots.popleft())

    def _drop_planned(self, states: _States) -> None:
        for slot in states.planned.values():
            self.pool.release(slot)
        states.planned.clear()


MANAGERS: dict[type[CacheSpec], type[CacheManager]] = {
    FullAttentionSpec: FullAttentionManager,
    SlidingWindowSpec: SlidingWindowManager,
    RecurrentSpec: RecurrentManager,
}
