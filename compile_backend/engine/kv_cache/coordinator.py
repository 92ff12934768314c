"""All groups of the cache as one. Only this class moves `Sequence.num_computed`."""

from typing import cast

import torch

from accelerate_awq.custom_ops.weights.packing import ceil_div
from accelerate_awq.engine.kv_cache.block_pool import BlockPool
from accelerate_awq.engine.kv_cache.manager import Prefix
from accelerate_awq.engine.kv_cache.managers import MANAGERS, FullAttentionManager
from accelerate_awq.engine.kv_cache.sizing import CacheSizer, MemoryLimit
from accelerate_awq.engine.sequence import Sequence
from accelerate_awq.engine.step import Scheduled
from accelerate_awq.model_patches.paged.cache_specs import BLOCK_SIZE
from accelerate_awq.model_patches.paged.kv_cache import KVCache

NO_PREFIX = Prefix([], 0)


class CacheCoordinator:
    def __init__(self, cache: KVCache, is_tensor_parallel: bool) -> None:
        self.cache = cache
        limit = MemoryLimit(cache, is_tensor_parallel)
        pools = [BlockPool(group, limit.max_blocks, is_tensor_parallel) for group in cache.groups]
        self.managers = [MANAGERS[pool.group.kind](pool) for pool in pools]
        # Group 0 is always that of full attention, if need be with no layers. So it has blocks for every text.
        self.text_pool = self.managers[0].pool
        self.sizer = CacheSizer(self.managers, limit)
        self._attached: set[Sequence] = set()

    def find_prefix(self, seq: Sequence) -> Prefix:
        """The tokens that need logits are left out, since a cache has none."""
        if seq.block_hashes is None:
            return NO_PREFIX
        count = seq.block_hashes.count(len(seq.token_ids) - seq.request.num_logits)
        hashes = [seq.block_hashes.of(seq.token_ids, index) for index in range(count)]
        num_seen = self.managers[0].longest_prefix(seq, hashes)
        del hashes[num_seen:]
        while True:  # where one group shortens the prefix, another may no longer be able to go on from its end
            shortest = min(manager.longest_prefix(seq, hashes) for manager in self.managers)
            if shortest == len(hashes):
                return Prefix(hashes, num_seen)
            del hashes[shortest:]

    def has_room_for(self, seq: Sequence, prefix: Prefix, spare_blocks: int) -> bool:
        """Whether the text of a waiting sequence fits and leaves `spare_blocks`. The cache grows if that helps."""
        pool = self.text_pool
        blocks = (pool.find(block_hash) for block_hash in prefix.hashes)
        num_held_by_others = sum(block is not None and not pool.is_free(block) for block in blocks)
        return pool.ensure_free(ceil_div(len(seq.token_ids), BLOCK_SIZE) - num_held_by_others + spare_blocks)

    def attach(self, seq: Sequence, prefix: Prefix = NO_PREFIX) -> None:
        self.free(seq)
        for manager in self.managers:
            manager.attach(seq, prefix)
        self._attached.add(seq)
        seq.num_computed = len(prefix.hashes) * BLOCK_SIZE

    def allocate(self, item: Scheduled) -> bool:
        """After False, some groups may have more blocks than before. A share that was allocated earlier still is."""
        return all(manager.allocate(item) for manager in self.managers)

    def commit(self, seq: Sequence, num_computed: int) -> None:
        """Keep this many tokens of what the sequence's last step has written."""
        if num_computed == seq.num_computed:
            # An overlapped step is committed before the next is scheduled, and comes here again with its update.
            # By then the managers have allocated for that next step, which they must not give up.
            return
        filled = {}
        if seq.block_hashes is not None:
            for index in range(seq.num_computed // BLOCK_SIZE, seq.block_hashes.count(num_computed)):
                filled[index] = seq.block_hashes.of(seq.token_ids, index)
        for manager in self.managers:
            manager.commit(seq, num_computed, filled)
        seq.num_computed = num_computed

    def free(self, seq: Sequence) -> None:
        """Its cached blocks stay until their memory is needed, so it may find them again."""
        for manager in self.managers:
            manager.free(seq)
        self._attached.discard(seq)
        seq.num_computed = 0

    def free_all(self) -> None:
        """With no caller left: take back whatever an interrupted one has lost."""
        for seq in list(self._attached):
            self.free(seq)
        for manager in self.managers:
            manager.pool.release_all()

    def fork(self, parent: Sequence) -> Sequence:
        child = parent.fork()
        if parent in self._attached:
            for manager in self.managers:
                manager.fork(parent, child)
            self._attached.add(child)
        return child

    def can_truncate(self, seq: Sequence, length: int) -> bool:
        return length in (0, seq.num_computed) or all(manager.can_truncate(seq, length) for manager in self.managers)

    def truncate(self, seq: Sequence, length: int) -> None:
        if length == 0:
            self.free(seq)
        elif length < seq.num_computed:
            for manager in self.managers:
                manager.truncate(seq, length)
            seq.num_computed = length
        seq.truncate(length)

    def text_slots(self, seq: Sequence, start: int, stop: int) -> list[int]:
        """Where these of its tokens lie in group 0."""
        return cast(FullAttentionManager, self.managers[0]).slots_between(seq, start, stop)

    def max_draft_tokens(self) -> int:
        return min(manager.max_draft_tokens() for manager in self.managers)

    def out_of_memory(self, num_tokens: int) -> torch.OutOfMemoryError:
        size = f"{self.text_pool.num_blocks * BLOCK_SIZE} tokens ({self.cache.nbytes / 1e9:.1f} GB)"
        problem = f"The KV cache holds {size} and cannot grow on {self.cache.device}"
        hint = "Use a smaller batch, a shorter prompt or fewer new tokens."
        return torch.OutOfMemoryError(f"{problem}, so a text of {num_tokens} does not fit. {hint}")
