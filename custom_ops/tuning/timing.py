"""How long a call takes on its device."""

import statistics
import time
from collections.abc import Callable
from functools import partial

import torch

from accelerate_awq.custom_ops.device_registry import device_for
from accelerate_awq.custom_ops.ops.samples import Arguments
from accelerate_awq.custom_ops.runtime.graph_capture import exclusive
from accelerate_awq.custom_ops.runtime.tensor_trees import map_tensors, tensors_in

_CACHE_BYTES = 256 << 20  # the largest last-level cache, an MI300X's
_MAX_CALLS = 32


def synchronize(device: torch.device) -> None:
    if device.type not in ("cpu", "meta"):
        with exclusive:  # during another thread's capture the wait would fail, and break that capture
            torch.accelerator.synchronize(device)


def seconds(call: Callable[..., object], args: Arguments, repeats: int = 9) -> float:
    """The median time of `call(*args)`. The first argument is the activations."""
    call(*args)
    if args[0].device.type in ("cuda", "xpu"):
        return device_seconds(call, args, repeats)
    return statistics.median(_wall_time(partial(call, *args), args[0].device) for _ in range(repeats))


def device_seconds(call: Callable[..., object], args: Arguments, repeats: int) -> float:
    """As in the graph of a large model: calls follow one another without the host, each on weights that no cache holds.

    An event's clock ticks about once a microsecond, which is much of a small kernel, so many calls share two events.
    """
    (x, *rest), device = args, args[0].device
    count = min(_CACHE_BYTES // sum(tensor.nbytes for tensor in tensors_in(args)), _MAX_CALLS)
    copies = [rest, *(map_tensors(torch.clone, rest) for _ in range(count - 1))]

    def calls() -> None:
        for own in copies:
            call(x, *own)

    gpu, replay = torch.get_device_module(device), captured(calls, device)
    other = torch.empty(_CACHE_BYTES // 4, device=device)
    with gpu.device(device):
        marks = [(gpu.Event(enable_timing=True), gpu.Event(enable_timing=True)) for _ in range(repeats)]
        for start, end in marks:
            other.sum()  # writing would flush too, but the timed calls would then pay for writing the cache back
            start.record()
            replay()
            end.record()
        synchronize(device)
    return statistics.median(start.elapsed_time(end) for start, end in marks) / 1000 / len(copies)


def captured(calls: Callable[[], object], device: torch.device) -> Callable[[], object]:
    """A replay of `calls`, on a device that has graphs."""
    kind = device_for(device)
    return kind.graph_capturer(device).capture(calls) if kind.captures_graphs else calls


def _wall_time(call: Callable[[], object], device: torch.device) -> float:
    synchronize(device)
    start = time.perf_counter()
    call()
    synchronize(device)
    return time.perf_counter() - start
