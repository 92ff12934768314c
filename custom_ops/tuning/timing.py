"""How long a call takes on its device."""

import statistics
import time
from collections.abc import Callable

import torch

_FLUSH_BYTES = 128 << 20  # more than a GPU's second-level cache
_FLUSHES = 8


def synchronize(device: torch.device) -> None:
    if device.type not in ("cpu", "meta"):
        torch.accelerator.synchronize(device)


def seconds(call: Callable[[], object], device: torch.device, repeats: int = 9) -> float:
    """The median. On a GPU it is taken as inside a graph of a large model: cold caches, and no wait for the host."""
    call()
    if device.type not in ("cuda", "xpu"):
        return statistics.median(_wall_time(call, device) for _ in range(repeats))
    gpu = torch.get_device_module(device)
    with gpu.device(device):
        flush = torch.empty(_FLUSH_BYTES // 4, dtype=torch.int32, device=device)
        marks = [(gpu.Event(enable_timing=True), gpu.Event(enable_timing=True)) for _ in range(repeats)]
        for start, end in marks:
            for _ in range(_FLUSHES):  # these also keep the GPU busy while the host queues the call
                flush.zero_()
            start.record()
            call()
            end.record()
        synchronize(device)
    return statistics.median(start.elapsed_time(end) for start, end in marks) / 1000


def _wall_time(call: Callable[[], object], device: torch.device) -> float:
    synchronize(device)
    start = time.perf_counter()
    call()
    synchronize(device)
    return time.perf_counter() - start
