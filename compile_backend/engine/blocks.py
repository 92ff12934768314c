"""Who holds which block of the KV cache. A full block stays findable by its text until its memory is needed."""

import hashlib
from collections import Counter, OrderedDict
from collections.abc import Callable

from accelerate_awq.custom_ops.packing import ceil_div
from accelerate_awq.engine.sequence import Sequence
from accelerate_awq.model_patches.kv_cache import BLOCK_SIZE, KVCache

_GROWTH = 1.5


class BlockManager:
    def __init__(self, cache: KVCache, max_blocks: Callable[[], int]) -> None:
        """The cache grows, up to `max_blocks()`, only when sequences hold all of it. It never grows for prefixes."""
        self.cache, self.max_blocks = cache, max_blocks
        self._free = OrderedDict.fromkeys(range(1, cache.num_blocks))  # the first is given out first
        self._ref_counts: Counter[int] = Counter()
        self._by_hash: dict[bytes, int] = {}
        self._hash_of: dict[int, tuple[bytes, bool]] = {}  # and whether the block is exact

    @property
    def num_blocks(self) -> int:
        return self.cache.num_blocks - 1

    @property
    def num_free(self) -> int:
        return len(self._free)

    @property
    def num_cached(self) -> int:
        return len(self._by_hash)

    def cached_prefix(self, seq: Sequence, piece: int) -> list[int]:
        """The blocks that hold the start of `seq`. One that is cut in pieces takes only whole, exact ones."""
        found = []
        for index in range(0 if seq.salt is None else (len(seq.token_ids) - seq.num_logits) // BLOCK_SIZE):
            block = self._by_hash.get(block_hash(seq, index))
            if block is None or not (seq.num_exact is None or self._hash_of[block][1]):
                break
            found.append(block)
        return found if seq.num_exact is None else found[: len(found) - len(found) % (piece // BLOCK_SIZE)]

    def admit(self, seq: Sequence, prefix: list[int], spare: int) -> bool:
        """Give `seq` its `prefix` and blocks for all its other tokens, if that leaves `spare` free."""
        if not self.make_room(_needed(seq) - sum(block not in self._free for block in prefix) + spare):
            return False
        self.share(seq, prefix, len(prefix) * BLOCK_SIZE)
        seq.num_exact = None if seq.num_exact is None else seq.num_computed
        return self.allocate(seq)

    def share(self, seq: Sequence, blocks: list[int], num_computed: int) -> None:
        for block in blocks:
            self._free.pop(block, None)
            self._ref_counts[block] += 1
        seq.block_table, seq.num_computed = list(blocks), num_computed

    def allocate(self, seq: Sequence) -> bool:
        """Make every token of `seq` that is not computed yet writable. A block that others may read is copied first."""
        table, index = seq.block_table, seq.num_computed // BLOCK_SIZE
        copies = index < len(table) and (self._ref_counts[table[index]] > 1 or table[index] in self._hash_of)
        if (missing := _needed(seq) - len(table)) <= 0 and not copies:
            return True
        if not self.make_room(missing + copies):
            return False
        table += [self._take() for _ in range(missing)]
        if copies:
            shared, table[index] = table[index], self._take()
            self.cache.copy_block(shared, table[index])
            self._release(shared)
        return True

    def advance(self, seq: Sequence, num_computed: int) -> None:
        """Note that the blocks now hold this many tokens of `seq`, and let others find the full ones."""
        for index in range(seq.num_computed // BLOCK_SIZE, 0 if seq.salt is None else num_computed // BLOCK_SIZE):
            key, is_exact = block_hash(seq, index), index * BLOCK_SIZE < (seq.num_exact or 0)
            if (other := self._by_hash.get(key)) is None or is_exact > self._hash_of[other][1]:
                self._forget(other)
                self._by_hash[key], self._hash_of[seq.block_table[index]] = seq.block_table[index], (key, is_exact)
        seq.num_computed = num_computed

    def truncate(self, seq: Sequence, length: int) -> None:
        """Free all but the first `length` computed tokens. The last go first, so that a text's start lasts longest."""
        while len(seq.block_table) > ceil_div(length, BLOCK_SIZE):
            self._release(seq.block_table.pop())
        del seq.block_hashes[length // BLOCK_SIZE :]
        seq.num_computed = length

    def settle(self, max_blocks: int) -> None:
        """With no sequence left: take back what an interrupted step has lost, and shrink to the latest prefixes."""
        if len(self._free) < self.num_blocks:
            self._free |= dict.fromkeys(range(1, self.cache.num_blocks))
            self._ref_counts.clear()
        if self.num_blocks > max_blocks:
            kept = [(block, self._hash_of[block]) for block in self._free if block in self._hash_of][-max_blocks:]
            self._by_hash, self._hash_of = {}, {}
            self._free = OrderedDict.fromkeys([*range(len(kept) + 1, max_blocks + 1), *range(1, len(kept) + 1)])
            self.cache.resize(max_blocks + 1, [block for block, _ in kept])
            self._hash_of = {block: entry for block, (_, entry) in enumerate(kept, 1)}
            self._by_hash = {key: block for block, (key, _) in self._hash_of.items()}

    def make_room(self, count: int) -> bool:
        """Grow until this many blocks are free, if the limit allows."""
        if count <= len(self._free):
            return True
        before = self.num_blocks
        if (needed := before + count - len(self._free)) > (most := self.max_blocks()):
            return False
        self.cache.resize(min(max(needed, int(before * _GROWTH)), most) + 1, range(1, before + 1))
        self._free = OrderedDict.fromkeys([*range(before + 1, self.cache.num_blocks), *self._free])
        return True

    def _take(self) -> int:
        block, _ = self._free.popitem(last=False)
        self._forget(block)
        self._ref_counts[block] = 1
        return block

    def _release(self, block: int) -> None:
        self._ref_counts[block] -= 1
        if not self._ref_counts[block]:
            self._free[block] = None
            self._free.move_to_end(block, last=block in self._hash_of)

    def _forget(self, block: int | None) -> None:
        if block in self._hash_of:
            self._by_hash.pop(self._hash_of.pop(block)[0], None)


def _needed(seq: Sequence) -> int:
    return ceil_div(len(seq.token_ids), BLOCK_SIZE)


def block_hash(seq: Sequence, index: int) -> bytes:
    """Stands for the salt and all the tokens up to the end of this block."""
    while (known := len(seq.block_hashes)) <= index:
        before = seq.block_hashes[-1] if known else seq.salt or b""
        tokens = seq.token_ids[known * BLOCK_SIZE : (known + 1) * BLOCK_SIZE]
        seq.block_hashes.append(hashlib.sha256(before + tokens.tobytes()).digest())
    return seq.block_hashes[index]
