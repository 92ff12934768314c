"""Capturing a step's launches as a CUDA or HIP graph."""

import atexit
import gc
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Protocol
from weakref import WeakSet

import torch
import torch.distributed as dist

from accelerate_awq.custom_ops import torch_compat
from accelerate_awq.custom_ops.runtime.notices import first_line

exclusive = threading.RLock()
"""Held to capture, to tune or to wait for the whole device. Such a wait would break a capture or spoil a timing."""

_POOLED_STREAMS = 32  # torch hands out so many for each device, and then the same again

_capturers: WeakSet["CudaGraphCapturer"] = WeakSet()
_streams: dict[torch.device, list[torch.cuda.Stream]] = {}  # all that capturers have had


class BrokenCapture(RuntimeError):
    """The driver has invalidated a capture. torch may then go on as if it were still under way."""


class GraphCapturer(Protocol):
    def capture(self, step: Callable[[], object]) -> Callable[[], None]:
        """Returns a function that launches again what `step` launches. Capturing alone computes nothing."""


class CudaGraphCapturer:
    """Its graphs share their scratch memory, so only one may run at a time.

    They also share their stream's cuBLAS workspace, which newer torch frees with any graph of that stream. So a
    capturer has a stream to itself, and its graphs, failed ones too, live until the last of them is dropped.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.pool_bytes = 0
        self._pool = torch.cuda.graph_pool_handle()
        self._graphs: list[torch.cuda.CUDAGraph] = []
        with exclusive:
            self.stream = _unused_stream(device)
            _capturers.add(self)
        # The last handler to be registered runs first, so this precedes the one that destroys a process group.
        atexit.unregister(reset_graphs)
        atexit.register(reset_graphs)

    def capture(self, step: Callable[[], object]) -> Callable[[], None]:
        # A capture that fails does not itself go back to the caller's stream.
        with exclusive, _collector_paused(), torch.cuda.device(self.device), torch.cuda.stream(self.stream):
            _make_blas_handles(self.device)
            _let_watchdog_finish()
            graph = torch.cuda.CUDAGraph()
            self._graphs.append(graph)
            try:
                self._capture(graph, step)
            except torch.AcceleratorError as error:
                cause = first_line(error.__context__ or error)
                advice = f"Restart the process: torch's random numbers and allocator on {self.device} may now fail"
                raise BrokenCapture(f"{cause}. {advice}") from error
        return partial(self._replay, graph)

    def reset(self) -> None:
        """Destroy the graphs, whoever still refers to them."""
        while self._graphs:
            self._graphs.pop().reset()
        self.pool_bytes = 0

    def _capture(self, graph: torch.cuda.CUDAGraph, step: Callable[[], object]) -> None:
        # By default, another thread that allocates would break the capture. One that waits for the device still does.
        with torch.cuda.graph(graph, self._pool, self.stream, capture_error_mode="thread_local"):
            before = torch.cuda.memory_reserved(self.device)
            try:
                step()
            finally:
                self.pool_bytes += max(torch.cuda.memory_reserved(self.device) - before, 0)

    def _replay(self, graph: torch.cuda.CUDAGraph) -> None:
        """A method, so that whoever may replay keeps the capturer alive."""
        graph.replay()


def pool_bytes(device: torch.device) -> int:
    """The scratch memory of all graphs on `device`. torch counts it as reserved, but no other tensor can have it."""
    with exclusive:
        return sum(capturer.pool_bytes for capturer in _capturers if capturer.device == device)


def reset_graphs() -> None:
    """NCCL does not let go of a communicator while a graph holds work of it."""
    with exclusive:
        for capturer in list(_capturers):
            capturer.reset()


def _unused_stream(device: torch.device) -> torch.cuda.Stream:
    """A stream that no live capturer has, while torch has any. An earlier capturer's has its handles already."""
    taken = [capturer.stream for capturer in _capturers]
    known = _streams.setdefault(device, [])
    for stream in known:
        if stream not in taken:
            return stream
    for _ in range(_POOLED_STREAMS):
        stream = torch.cuda.Stream(device)
        if stream not in known:
            known.append(stream)
            return stream
    return torch.cuda.Stream(device)


@contextmanager
def _collector_paused() -> Iterator[None]:
    """A collection could destroy a dropped model's graphs or unload a kernel, which a capture does not allow."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _make_blas_handles(device: torch.device) -> None:
    """Each thread and stream makes its handles in its first matmul, which fails or hangs inside a capture."""
    x = torch.zeros((16, 16), dtype=torch.float16, device=device)
    torch.mm(x, x)
    torch.addmm(x[0], x, x)  # a bias takes cuBLASLt or hipBLASLt


def _let_watchdog_finish() -> None:
    """RCCL's watchdog polls the events of past collectives. HIP may refuse that during a capture, which aborts."""
    if torch.version.hip is not None and dist.is_initialized() and "nccl" in dist.get_backend():
        torch_compat.wait_for_collectives()
