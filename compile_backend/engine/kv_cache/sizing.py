"""How large the cache is: at the start, while sequences need more, between calls, and in a server.

Sizes are given in text blocks, which are 16 tokens of any text. All ranks get the same answers.
"""

from bisect import bisect_right
from collections.abc import Callable

import torch

from accelerate_awq.custom_ops.runtime.memory import free_bytes
from accelerate_awq.custom_ops.weights.packing import ceil_div
from accelerate_awq.engine.kv_cache.manager import CacheManager
from accelerate_awq.model_patches.paged.cache_specs import BLOCK_SIZE
from accelerate_awq.model_patches.paged.kv_cache import CacheGroup, KVCache
from accelerate_awq.model_patches.parallel import ranks

_INITIAL_TOKENS = 4096
_INITIAL_BYTES = 256 << 20  # of their keys and values
# Shares of the memory that is free or in the cache:
_BUSY_SHARE = 0.85
_IDLE_SHARE = 0.1
_MAX_BLOCKS = 1 << 20  # for a model whose tokens take no room
_SMALL_BYTES = 64 << 20  # less is not worth asking the system about


class MemoryLimit:
    """How far a group may grow while sequences need it."""

    def __init__(self, cache: KVCache, is_tensor_parallel: bool) -> None:
        self.cache = cache
        self.fixed_text_blocks: int | None = None
        self._is_tensor_parallel = is_tensor_parallel

    def available_bytes(self) -> int:
        own = free_bytes(self.cache.device) + self.cache.nbytes
        return min(ranks.all_gather(own)) if self._is_tensor_parallel else own

    def max_blocks(self, group: CacheGroup) -> int:
        """Windows and recurrent states take what their sequences need, also beside a fixed number of tokens."""
        if self.fixed_text_blocks is not None and group is self.cache.groups[0]:
            return self.fixed_text_blocks
        other_bytes = self.cache.nbytes - group.nbytes
        return int(_BUSY_SHARE * self.available_bytes() - other_bytes) // max(group.block_bytes, 1)


class CacheSizer:
    """The methods that resize need all blocks to be free."""

    def __init__(self, managers: list[CacheManager], limit: MemoryLimit) -> None:
        self.limit = limit
        self._managers = managers
        self._cache = limit.cache
        budget = int(_IDLE_SHARE * limit.available_bytes())
        bytes_per_block = max(self.bytes_needed(1, 1) - self.bytes_needed(0, 1), 1)
        text_blocks = min(_INITIAL_TOKENS // BLOCK_SIZE, min(_INITIAL_BYTES, budget) // bytes_per_block)
        self._initial_sizes = self._sizes(max(text_blocks, 1), 1, budget)

    def bytes_needed(self, text_blocks: int, num_seqs: int) -> int:
        """To decode this many sequences, whose texts fill `text_blocks` together."""
        return sum(each.blocks_needed(text_blocks, num_seqs) * each.pool.group.block_bytes for each in self._managers)

    def check_room(self, rows: int, tokens: int, vocab_size: int) -> None:
        """Refuse at once what would only run out of memory after a long time."""
        logits_bytes = 2 * vocab_size * torch.float32.itemsize
        needed = rows * (self.bytes_needed(ceil_div(tokens, BLOCK_SIZE), 1) + logits_bytes)
        if needed <= _SMALL_BYTES:
            return
        available = self.limit.available_bytes()
        if needed > available:
            raise torch.OutOfMemoryError(
                f"{rows} x {tokens} tokens need {needed / 1e9:.1f} GB for their cache and logits, "
                f"and {self._cache.device} has {available / 1e9:.1f} GB free. "
                "Use a smaller batch, a shorter prompt or fewer new tokens."
            )

    def text_blocks_within(self, budget: int, num_seqs: int, drafter_bytes: Callable[[int], int]) -> int:
        """Leaving room for the windows and states of this many sequences, but no more than half of `budget`."""

        def fitting(size: int, count: int) -> int:
            def taken(blocks: int) -> int:
                return self.bytes_needed(blocks, count) + drafter_bytes(blocks)

            return bisect_right(range(1, _MAX_BLOCKS), size, key=taken)

        return max(fitting(budget, num_seqs), fitting(budget // 2, 1), 1)

    def start(self, cache_tokens: int | None, num_seqs: int) -> None:
        """Hold exactly `cache_tokens`. With None, have at least the initial size, and grow as sequences need it."""
        if cache_tokens is not None:
            text_blocks = ceil_div(cache_tokens, BLOCK_SIZE)
            if not self.limit.fixed_text_blocks == self._managers[0].pool.num_blocks == text_blocks:
                self.fix(text_blocks, num_seqs)
            return
        self.limit.fixed_text_blocks = None
        for manager, size in zip(self._managers, self._initial_sizes, strict=True):
            manager.pool.grow(size)

    def fix(self, text_blocks: int, num_seqs: int, budget: int | None = None, reserved: int = 0) -> None:
        """From now on the cache has exactly `text_blocks`. `reserved` bytes of the device are needed for other things.

        The other groups get what this many sequences would like, as far as `budget` goes.
        """
        available = self.limit.available_bytes() - reserved
        needed = self.bytes_needed(text_blocks, 1)
        if needed > available:
            raise torch.OutOfMemoryError(
                f"A cache of {text_blocks * BLOCK_SIZE} tokens needs {needed / 1e9:.1f} GB, and {self._cache.device} "
                f"has {max(available, 0) / 1e9:.1f} GB free. Ask for fewer tokens, or a smaller batch."
            )
        if budget is None:
            budget = needed + int(_IDLE_SHARE * (available - needed))
        sizes = self._sizes(text_blocks, num_seqs, budget)
        for manager, size in zip(self._managers, sizes, strict=True):
            manager.pool.shrink(size)
        for manager, size in zip(self._managers, sizes, strict=True):
            manager.pool.grow(size)
        self.limit.fixed_text_blocks = text_blocks

    def max_idle_bytes(self) -> int:
        if self.limit.fixed_text_blocks is not None:
            return self._cache.nbytes
        return max(int(_IDLE_SHARE * self.limit.available_bytes()), self._bytes_of(self._initial_sizes))

    def shrink_when_idle(self, keeps_prefixes: bool) -> None:
        """Between calls, each group gives up the same share of what it has grown by."""
        growths = [each.pool.num_blocks - size for each, size in zip(self._managers, self._initial_sizes, strict=True)]
        grown_bytes = self._bytes_of(growths, null_blocks=0)
        if self.limit.fixed_text_blocks is not None or grown_bytes <= 0:
            return
        room = self.max_idle_bytes() - self._bytes_of(self._initial_sizes) if keeps_prefixes else 0
        for manager, size, growth in zip(self._managers, self._initial_sizes, growths, strict=True):
            manager.pool.shrink(size + max(growth, 0) * room // grown_bytes)

    def release_memory(self) -> None:
        for manager in self._managers:
            manager.pool.shrink(1)

    def _sizes(self, text_blocks: int, num_seqs: int, budget: int) -> list[int]:
        """Of each group."""
        sizes = [text_blocks]
        budget -= text_blocks * self._cache.groups[0].block_bytes
        for manager in self._managers[1:]:
            block_bytes = manager.pool.group.block_bytes
            size = min(manager.blocks_wanted(text_blocks, num_seqs), budget // block_bytes)
            sizes.append(max(size, 1))
            budget -= sizes[-1] * block_bytes
        return sizes

    def _bytes_of(self, sizes: list[int], null_blocks: int = 1) -> int:
        groups = self._cache.groups
        return sum((size + null_blocks) * group.block_bytes for size, group in zip(sizes, groups, strict=True))
