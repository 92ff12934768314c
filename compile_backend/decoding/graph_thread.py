"""CUDA graphs belong to the thread that recorded them, so one thread runs them for every caller and every model."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from accelerate_awq.custom_ops import torch_compat

_threads: WeakValueDictionary[int, "GraphThread"] = WeakValueDictionary()  # by process: a forked child has none
_finding = threading.Lock()


class GraphThread:
    """The thread ends when the last model that holds this is freed."""

    def __init__(self) -> None:
        self._executor = ThreadPoolExecutor(1, "accelerate_awq", initializer=torch_compat.prepare_thread_for_graphs)

    @staticmethod
    def shared() -> "GraphThread":
        with _finding:
            return _threads.get(os.getpid()) or _threads.setdefault(os.getpid(), GraphThread())

    def replay(self, step: Callable[[], Tensor], device: torch.device) -> Tensor:
        """Run `step` in the order of the caller's stream. The next replay will not overwrite the result."""
        stream = torch.cuda.current_stream(device) if device.type == "cuda" else None

        def run() -> Tensor:
            with ExitStack() as contexts:
                contexts.enter_context(torch.no_grad())
                if stream is not None:
                    contexts.enter_context(torch.cuda.device(device))
                    contexts.enter_context(torch.cuda.stream(stream))
                torch.compiler.cudagraph_mark_step_begin()  # Dynamo would do this, but later steps bypass it
                return step().clone()

        return self._executor.submit(run).result()
