"""Recording a step's launches as a CUDA or HIP graph."""

import atexit
import threading
from collections.abc import Callable
from typing import Protocol
from weakref import WeakSet

import torch

exclusive = threading.RLock()
"""Held to record or to tune. Both wait for the whole device, which would break a capture or spoil a timing."""

_graphs: WeakSet[torch.cuda.CUDAGraph] = WeakSet()


class Recorder(Protocol):
    def record(self, step: Callable[[], object]) -> Callable[[], None]:
        """Returns a function that launches again what `step` launches. Recording alone computes nothing."""


class CudaRecorder:
    """Its graphs share their scratch memory, so only one may run at a time."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._pool, self._stream = device, torch.cuda.graph_pool_handle(), torch.cuda.Stream(device)
        # The last handler to be registered runs first, so this precedes the one that destroys a process group.
        atexit.unregister(_release_graphs)
        atexit.register(_release_graphs)

    def record(self, step: Callable[[], object]) -> Callable[[], None]:
        _graphs.add(graph := torch.cuda.CUDAGraph())
        # By default, another thread that allocates or waits for the device would break the capture.
        capture = torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local")
        # A capture that fails does not itself go back to the caller's stream.
        with exclusive, torch.cuda.device(self._device), torch.cuda.stream(self._stream), capture:
            step()
        return graph.replay


def _release_graphs() -> None:
    """NCCL does not let go of a communicator while a graph holds work of it."""
    for graph in list(_graphs):
        graph.reset()
