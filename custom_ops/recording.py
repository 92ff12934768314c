"""Recording a step's launches as a CUDA or HIP graph."""

from collections.abc import Callable
from typing import Protocol

import torch


class Recorder(Protocol):
    def record(self, step: Callable[[], object]) -> Callable[[], None]:
        """Returns a function that launches again what `step` launches. Recording alone computes nothing."""


class CudaRecorder:
    """Its graphs share their scratch memory, so only one may run at a time."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._pool, self._stream = device, torch.cuda.graph_pool_handle(), torch.cuda.Stream(device)

    def record(self, step: Callable[[], object]) -> Callable[[], None]:
        graph = torch.cuda.CUDAGraph()
        # By default, another thread that allocates or waits for the device would break the capture.
        capture = torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local")
        with torch.cuda.device(self._device), capture:
            step()
        return graph.replay
