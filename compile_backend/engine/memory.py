"""How far the KV cache may grow before the system would kill the process for it."""

import contextlib
from bisect import bisect_right
from pathlib import Path

import psutil
import torch

from accelerate_awq.custom_ops.runtime.graph_capture import pool_bytes
from accelerate_awq.custom_ops.weights.packing import ceil_div
from accelerate_awq.model_patches.paged.kv_cache import BLOCK_SIZE, KVCache, Pool
from accelerate_awq.model_patches.parallel import ranks

_CGROUPS = (  # a container's limit, its use, and the statistic for the part of that which the kernel can drop
    ("/sys/fs/cgroup", "memory.max", "memory.current", "inactive_file"),
    ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)
_INITIAL_TOKENS, _INITIAL_BYTES = 4096, 256 << 20
_BUSY_SHARE, _IDLE_SHARE = 0.85, 0.1  # of the memory that is free or in the cache
_MAX_BLOCKS = 1 << 20  # for a model whose tokens take no room
_SMALL_BYTES = 64 << 20  # less is not worth asking the system about


class CacheLimits:
    """How many blocks the cache may have. All ranks get the same answers."""

    def __init__(self, cache: KVCache, is_split: bool) -> None:
        self._cache, self._is_split = cache, is_split
        self.fixed: int | None = None  # a server's
        most = min(_INITIAL_TOKENS // BLOCK_SIZE, _INITIAL_BYTES // cache.block_bytes)
        self.initial = max(min(most, self.share(_IDLE_SHARE)), 1)

    def busy(self, pool: Pool) -> int:
        """Windows and recurrent states take what their sequences need, also beside a fixed number of tokens."""
        if self.fixed and pool is self._cache.full:
            return self.fixed
        others = self._cache.nbytes - pool.num_blocks * pool.block_bytes
        return int(_BUSY_SHARE * self.available_bytes() - others) // max(pool.block_bytes, 1)

    def idle(self, keeps_prefixes: bool) -> int:
        has_grown = self._cache.num_blocks - 1 > self.initial
        return self.fixed or (self.max_idle() if keeps_prefixes and has_grown else self.initial)

    def max_idle(self) -> int:
        return max(self.share(_IDLE_SHARE), self.initial)

    def share(self, share: float) -> int:
        return min(int(share * self.available_bytes()) // self._cache.block_bytes, _MAX_BLOCKS)

    def for_serving(self, share: float, num_seqs: int) -> int:
        """As `share`, leaving room for the windows and states of this many sequences, but no more than half."""
        cache, budget = self._cache, int(share * self.available_bytes())
        fitting = bisect_right(range(1, _MAX_BLOCKS), budget, key=lambda count: cache.bytes_for(count, num_seqs))
        return max(fitting, self.share(share / 2))

    def available_bytes(self) -> int:
        own = free_bytes(self._cache.device) + self._cache.nbytes
        return min(ranks.from_all(own)) if self._is_split else own

    def check_room(self, rows: int, tokens: int, vocab_size: int) -> None:
        """Refuse at once what would only run out of memory after a long time."""
        needed = rows * (
            self._cache.bytes_for(ceil_div(tokens, BLOCK_SIZE), 1) + 2 * vocab_size * torch.float32.itemsize
        )
        if needed > _SMALL_BYTES and needed > (free := self.available_bytes()):
            raise torch.OutOfMemoryError(
                f"{rows} x {tokens} tokens need {needed / 1e9:.1f} GB for their cache and logits, "
                f"and {self._cache.device} has {free / 1e9:.1f} GB free. "
                "Use a smaller batch, a shorter prompt or fewer new tokens."
            )


def free_bytes(device: torch.device) -> int:
    if device.type in ("cuda", "xpu"):
        module = torch.get_device_module(device)
        reusable = module.memory_reserved(device) - module.memory_allocated(device) - pool_bytes(device)
        return int(module.mem_get_info(device)[0] + max(reusable, 0))
    free = psutil.virtual_memory().available
    for folder, limit, used, droppable in _CGROUPS:
        with contextlib.suppress(OSError, ValueError, KeyError):
            statistics = dict(line.split() for line in Path(folder, "memory.stat").read_text().splitlines())
            room = int(Path(folder, limit).read_text()) - int(Path(folder, used).read_text())
            free = min(free, room + int(statistics[droppable]))
    return int(free)
