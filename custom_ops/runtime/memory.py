"""How much memory a device can still give, before the system would kill the process for it."""

import contextlib
from pathlib import Path

import psutil
import torch

from accelerate_awq.custom_ops.runtime.graph_capture import pool_bytes

_CGROUPS = (  # a container's limit, its use, and the statistic for the part of that which the kernel can drop
    ("/sys/fs/cgroup", "memory.max", "memory.current", "inactive_file"),
    ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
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
