"""Which blocks of one group are in use. A cached block can be found by its hash until its memory is needed."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable

import torch

from accelerate_awq.engine.request import FOREVER
from accelerate_awq.model_patches.paged.cache_specs import NULL_BLOCK
from accelerate_awq.model_patches.paged.kv_cache import CacheGroup

_GROWTH = 1.5


class BlockPool:
    """A block is free when no sequence refers to it. A free block may still be cached."""

    def __init__(
        self, group: CacheGroup, max_blocks: Callable[[CacheGroup], int], is_tensor_parallel: bool = False
    ) -> None:
        """The pool grows, up to `max_blocks`, only when sequences hold all of it. It never grows for prefixes."""
        self.group = group
        self._max_blocks = max_blocks
        self._is_tensor_parallel = is_tensor_parallel
        self._ceiling = FOREVER  # lowered when memory runs out, until no call is left
        # In the order in which they are given out: those that are not cached, and then the least recently used.
        self._free = OrderedDict.fromkeys(range(1, group.num_blocks))
        self._ref_counts: Counter[int] = Counter()
        self._by_hash: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    @property
    def num_blocks(self) -> int:
        return self.group.num_blocks - 1

    @property
    def num_free(self) -> int:
        return len(self._free)

    @property
    def num_cached(self) -> int:
        return len(self._by_hash)

    def is_free(self, block: int) -> bool:
        return block in self._free

    def is_shared(self, block: int) -> bool:
        """Whether another sequence reads this block, or a later one may."""
        return self._ref_counts[block] > 1 or block in self._hash_of

    def take(self) -> int:
        block, _ = self._free.popitem(last=False)
        if block in self._hash_of:
            del self._by_hash[self._hash_of.pop(block)]
        self._ref_counts[block] = 1
        return block

    def add_references(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            if block != NULL_BLOCK:
                self._free.pop(block, None)
                self._ref_counts[block] += 1

    def release(self, block: int) -> None:
        if block == NULL_BLOCK:
            return
        self._ref_counts[block] -= 1
        if not self._ref_counts[block]:
            self._free[block] = None
            self._free.move_to_end(block, last=block in self._hash_of)

    def find(self, block_hash: bytes) -> int | None:
        return self._by_hash.get(block_hash)

    def cache(self, block: int, block_hash: bytes) -> None:
        """Let `block` be found. It takes the place of an older copy, which would be given out sooner."""
        self.evict(block_hash)
        self._by_hash[block_hash] = block
        self._hash_of[block] = block_hash

    def evict(self, block_hash: bytes) -> None:
        block = self._by_hash.pop(block_hash, None)
        if block is None:
            return
        del self._hash_of[block]
        if block in self._free:
            self._free.move_to_end(block, last=False)

    def evict_all(self) -> None:
        for block_hash in list(self._by_hash):
            self.evict(block_hash)

    def ensure_free(self, count: int) -> bool:
        """Grow until this many blocks are free. False if the limit or the device's memory does not allow that."""
        if count <= self.num_free:
            return True
        needed = self.num_blocks + count - self.num_free
        most = self._max_blocks(self.group)
        while needed <= min(most, self._ceiling):
            size = min(max(needed, int(self.num_blocks * _GROWTH)), most, self._ceiling)
            try:
                self.grow(size)
                return True
            except RuntimeError as error:
                if self._is_tensor_parallel or not _is_out_of_memory(error):  # the other ranks may have grown
                    raise
                self._ceiling = (self.num_blocks + size) // 2  # each try copies the cache, so there must be few
        return False

    def grow(self, num_blocks: int) -> None:
        before = self.num_blocks
        if num_blocks > before:
            try:
                self.group.resize(num_blocks + 1, kept=range(1, before + 1))
            except RuntimeError:
                self.group.trim()
                raise
            self._free = OrderedDict.fromkeys([*range(before + 1, num_blocks + 1), *self._free])

    def shrink(self, num_blocks: int) -> None:
        """Keep the latest of the cached blocks. All blocks must be free."""
        if num_blocks >= self.num_blocks:
            return
        kept = [block for block in self._free if block in self._hash_of][-num_blocks:]
        hashes = [self._hash_of[block] for block in kept]
        self._by_hash = {}  # nothing is found if the copy fails half-way
        self._hash_of = {}
        self._free = OrderedDict.fromkeys([*range(len(kept) + 1, num_blocks + 1), *range(1, len(kept) + 1)])
        self.group.resize(num_blocks + 1, kept)
        for block, block_hash in enumerate(hashes, 1):
            self._by_hash[block_hash] = block
            self._hash_of[block] = block_hash

    def release_all(self) -> None:
        self._ceiling = FOREVER
        if self.num_free < self.num_blocks:
            self._free |= dict.fromkeys(range(1, self.num_blocks + 1))
            self._ref_counts.clear()


def _is_out_of_memory(error: RuntimeError) -> bool:
    """A CPU's allocator raises a plain `RuntimeError`."""
    return isinstance(error, torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error)
