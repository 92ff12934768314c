"""Which sequence holds which blocks of the cache: for its whole text, for its window, and for its recurrent state."""

import hashlib
from collections.abc import Callable

from accelerate_awq.custom_ops.weights.packing import ceil_div
from accelerate_awq.engine.allocator import Allocator
from accelerate_awq.engine.sequence import FOREVER, Sequence
from accelerate_awq.model_patches.paged.kv_cache import BLOCK_SIZE, MAX_ROLL_BACK, NULL_BLOCK, KVCache, Pool

_MIN_STATES = 8  # kept between calls


class BlockManager:
    """A step reads one slot of recurrent state and writes another, so it can be run twice or dropped."""

    def __init__(self, cache: KVCache, max_blocks: Callable[[Pool], int]) -> None:
        self.cache, self.full = cache, Allocator(cache.full, max_blocks)
        self.window, self.states = (
            Allocator(x, max_blocks) if x.members else None for x in (cache.window, cache.states)
        )

    @property
    def num_blocks(self) -> int:
        return self.full.num_blocks

    @property
    def num_free(self) -> int:
        return len(self.full.free)

    @property
    def num_cached(self) -> int:
        return len(self.full.by_hash)

    def cached_prefix(self, seq: Sequence, piece: int) -> list[int]:
        """The blocks that hold the start of `seq`. One that is cut in pieces takes only whole, exact ones."""
        found, is_cut = [], seq.num_exact is not None
        for index in range(0 if seq.salt is None else (len(seq.token_ids) - seq.num_logits) // BLOCK_SIZE):
            if (block := self.full.find(block_hash(seq, index), is_cut)) is None:
                break
            found.append(block)
        count, run, step = 0, 0, piece // BLOCK_SIZE if is_cut else 1
        for end in range(1, len(found) + 1):  # the longest whose window is there too
            run = run + 1 if self.window is None or self.window.find(seq.block_hashes[end - 1], is_cut) else 0
            if end % step == 0 and (run == end or end - run <= self._first_in_window(seq, end * BLOCK_SIZE)):
                count = end
        return found[:count]

    def admit(self, seq: Sequence, prefix: list[int], spare: int, count: int = FOREVER) -> bool:
        """Give `seq` its `prefix` and `allocate` for its other tokens, if that leaves `spare` blocks free."""
        if not self.full.make_room(_needed(seq) - sum(block not in self.full.free for block in prefix) + spare):
            return False
        seq.block_table, seq.num_computed = prefix, len(prefix) * BLOCK_SIZE
        if self.window is not None:
            first = self._first_in_window(seq, seq.num_computed)
            seq.window_table = [NULL_BLOCK] * first
            seq.window_table += [self.window.by_hash[key] for key in seq.block_hashes[first : len(prefix)]]
        self.share(seq)
        if not self.allocate(seq, count):
            self.truncate(seq, 0)
            return False
        seq.num_exact = None if seq.num_exact is None else seq.num_computed
        return True

    def share(self, seq: Sequence) -> None:
        """Let `seq`, which may be a copy of another, hold the blocks that it names."""
        seq.block_table, seq.window_table = list(seq.block_table), list(seq.window_table)
        self.full.hold(seq.block_table)
        if self.window is not None:
            self.window.hold(seq.window_table)
        if self.states is not None:
            self.states.hold(seq.state_slots)

    def allocate(self, seq: Sequence, count: int = FOREVER) -> bool:
        """Make the tokens of `seq` that are not computed yet writable, for a step that takes at most `count`."""
        return (
            self.full.extend(seq.block_table, _needed(seq), seq.num_computed // BLOCK_SIZE)
            and (self.window is None or self._move_window(self.window, seq, count))
            and (self.states is None or _own_next_state(self.states, seq))
        )

    def advance(self, seq: Sequence, num_computed: int) -> None:
        """Note that a step has computed this many tokens of `seq`, and let others find the full blocks."""
        for index in range(seq.num_computed // BLOCK_SIZE, 0 if seq.salt is None else num_computed // BLOCK_SIZE):
            key, is_exact = block_hash(seq, index), index * BLOCK_SIZE < (seq.num_exact or 0)
            self.full.publish(seq.block_table[index], key, is_exact)
            if self.window is not None and seq.window_table[index] != NULL_BLOCK:
                self.window.publish(seq.window_table[index], key, is_exact)
        if self.states is not None and num_computed != seq.num_computed:
            seq.state_slots = seq.state_slots[::-1]
        seq.num_computed = num_computed

    def can_truncate(self, seq: Sequence, length: int) -> bool:
        if length in (0, seq.num_computed):
            return True
        first = self._first_in_window(seq, length)
        return self.states is None and NULL_BLOCK not in seq.window_table[first : first + 1]

    def truncate(self, seq: Sequence, length: int) -> None:
        """Free all but the first `length` computed tokens. The last go first, so that a text's start lasts longest."""
        if not self.can_truncate(seq, length):
            raise RuntimeError(f"the cache cannot go back from {seq.num_computed} tokens to {length}")
        for allocator, table in ((self.full, seq.block_table), (self.window, seq.window_table)):
            while allocator is not None and len(table) > ceil_div(length, BLOCK_SIZE):
                allocator.release(table.pop())
        if self.states is not None and not length:
            slots, seq.state_slots = seq.state_slots, (NULL_BLOCK, NULL_BLOCK)
            for slot in slots:
                self.states.release(slot)
        del seq.block_hashes[length // BLOCK_SIZE :]
        seq.num_computed = length

    def settle(self, max_blocks: int) -> None:
        """With no sequence left, shrink. The states keep as much memory as the keys and values may."""
        for allocator in filter(None, (self.full, self.window)):
            allocator.settle(max_blocks)
        if self.states is not None:
            self.states.settle(max(max_blocks * self.cache.block_bytes // self.states.pool.block_bytes, _MIN_STATES))

    def make_room(self, count: int) -> bool:
        return self.full.make_room(count)

    def _first_in_window(self, seq: Sequence, position: int) -> int:
        """The first block that a token at `position` reads."""
        return 0 if seq.keeps_windows else max(position - self.cache.reach + 1, 0) // BLOCK_SIZE

    def _move_window(self, window: Allocator, seq: Sequence, count: int) -> bool:
        table, first = seq.window_table, self._first_in_window(seq, seq.num_computed - MAX_ROLL_BACK)
        while first and table[first - 1] != NULL_BLOCK:
            first -= 1
            window.release(table[first])
            table[first] = NULL_BLOCK
        length = min(_needed(seq), ceil_div(seq.num_computed + count, BLOCK_SIZE))
        return window.extend(table, length, seq.num_computed // BLOCK_SIZE)


def _own_next_state(states: Allocator, seq: Sequence) -> bool:
    current, following = seq.state_slots
    if following == NULL_BLOCK or states.is_shared(following):
        if not states.make_room(1 + (current == NULL_BLOCK)):  # a new sequence soon needs both
            return False
        seq.state_slots = current, states.take()
        states.release(following)
    return True


def _needed(seq: Sequence) -> int:
    return ceil_div(len(seq.token_ids) + len(seq.lookahead), BLOCK_SIZE)


def block_hash(seq: Sequence, index: int) -> bytes:
    """Stands for the weights, the owner, and all tokens and their positions up to the end of this block."""
    while (known := len(seq.block_hashes)) <= index:
        before = seq.block_hashes[-1] if known else repr((seq.salt, seq.cache_scope, seq.position_offset)).encode()
        tokens = seq.token_ids[known * BLOCK_SIZE : (known + 1) * BLOCK_SIZE]
        seq.block_hashes.append(hashlib.sha256(before + tokens.tobytes()).digest())
    return seq.block_hashes[index]
