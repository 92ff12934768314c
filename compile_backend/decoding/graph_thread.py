"""CUDA graphs belong to the thread that recorded them, so one long-lived thread runs them for every caller."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import cache

import torch
from torch import Tensor

from accelerate_awq import torch_compat


@cache
def _thread(process: int) -> ThreadPoolExecutor:
    """One for each process: a forked child has no threads."""
    return ThreadPoolExecutor(1, "accelerate_awq", initializer=torch_compat.prepare_thread_for_graphs)


def replay(step: Callable[[], Tensor], device: torch.device) -> Tensor:
    """Run `step` in the order of the caller's stream, and return a result that the next replay will not overwrite."""
    stream = torch.cuda.current_stream(device) if device.type == "cuda" else None

    def run() -> Tensor:
        with ExitStack() as contexts:
            contexts.enter_context(torch.no_grad())
            if stream is not None:
                contexts.enter_context(torch.cuda.device(device))
                contexts.enter_context(torch.cuda.stream(stream))
            torch.compiler.cudagraph_mark_step_begin()  # Dynamo would do this, but later steps bypass it
            return step().clone()

    return _thread(os.getpid()).submit(run).result()
