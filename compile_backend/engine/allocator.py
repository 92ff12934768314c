"""Which blocks of one pool are in use. A full block stays findable by its text until its memory is needed."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable

from accelerate_awq.model_patches.paged.kv_cache import NULL_BLOCK, Pool

_GROWTH = 1.5


class Allocator:
    def __init__(self, pool: Pool, max_blocks: Callable[[Pool], int]) -> None:
        """The pool grows, up to `max_blocks`, only when sequences hold all of it. It never grows for prefixes."""
        self.pool, self._max_blocks = pool, max_blocks
        self.free = OrderedDict.fromkeys(range(1, pool.num_blocks))  # the first is given out first
        self.by_hash: dict[bytes, int] = {}
        self._hash_of: dict[int, tuple[bytes, bool]] = {}  # and whether the block is exact
        self._ref_counts: Counter[int] = Counter()

    @property
    def num_blocks(self) -> int:
        return self.pool.num_blocks - 1

    def find(self, key: bytes, needs_exact: bool) -> int | None:
        block = self.by_hash.get(key)
        return None if block is None or needs_exact > self._hash_of[block][1] else block

    def publish(self, block: int, key: bytes, is_exact: bool) -> None:
        if (other := self.by_hash.get(key)) is None or is_exact > self._hash_of[other][1]:
            self._forget(other)
            self.by_hash[key], self._hash_of[block] = block, (key, is_exact)

    def is_shared(self, block: int) -> bool:
        return self._ref_counts[block] > 1 or block in self._hash_of

    def extend(self, table: list[int], length: int, first_written: int) -> bool:
        """Make `table` this long. If others may read the block that is written first, it is copied."""
        copies = first_written < len(table) and self.is_shared(table[first_written])
        if (missing := length - len(table)) <= 0 and not copies:
            return True
        if not self.make_room(max(missing, 0) + copies):
            return False
        table += [self.take() for _ in range(missing)]
        if copies:
            shared, table[first_written] = table[first_written], self.take()
            self.pool.copy_block(shared, table[first_written])
            self.release(shared)
        return True

    def make_room(self, count: int) -> bool:
        """Grow until this many blocks are free, if the limit allows."""
        if count <= len(self.free):
            return True
        before = self.num_blocks
        if (needed := before + count - len(self.free)) > (most := self._max_blocks(self.pool)):
            return False
        self.pool.resize(min(max(needed, int(before * _GROWTH)), most) + 1, range(1, before + 1))
        self.free = OrderedDict.fromkeys([*range(before + 1, self.pool.num_blocks), *self.free])
        return True

    def take(self) -> int:
        block, _ = self.free.popitem(last=False)
        self._forget(block)
        self._ref_counts[block] = 1
        return block

    def hold(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self.free.pop(block, None)
            self._ref_counts[block] += block != NULL_BLOCK

    def release(self, block: int) -> None:
        if block == NULL_BLOCK:
            return
        self._ref_counts[block] -= 1
        if not self._ref_counts[block]:
            self.free[block] = None
            self.free.move_to_end(block, last=block in self._hash_of)

    def settle(self, max_blocks: int) -> None:
        """With no sequence left: take back what an interrupted step has lost, and shrink to the latest prefixes."""
        if len(self.free) < self.num_blocks:
            self.free |= dict.fromkeys(range(1, self.pool.num_blocks))
            self._ref_counts.clear()
        if self.num_blocks > max_blocks:
            kept = [(block, self._hash_of[block]) for block in self.free if block in self._hash_of][-max_blocks:]
            self.by_hash, self._hash_of = {}, {}
            self.free = OrderedDict.fromkeys([*range(len(kept) + 1, max_blocks + 1), *range(1, len(kept) + 1)])
            self.pool.resize(max_blocks + 1, [block for block, _ in kept])
            self._hash_of = {block: entry for block, (_, entry) in enumerate(kept, 1)}
            self.by_hash = {key: block for block, (key, _) in self._hash_of.items()}

    def _forget(self, block: int | None) -> None:
        if block in self._hash_of:
            self.by_hash.pop(self._hash_of.pop(block)[0], None)
