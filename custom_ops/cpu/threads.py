"""Our pool of threads and torch's OpenMP team. Both spin while they wait for work, so only one is awake at a time."""

import ctypes
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any

import torch

from accelerate_awq.custom_ops.cpu.cores import binds_threads
from accelerate_awq.custom_ops.torch_compat import EXTENSION_FILE

_SOFT_PAUSE = 1
_PARALLEL_ELEMENTS = 1 << 16  # torch shares out a loop of so many


@contextmanager
def pooled(library: Any) -> Iterator[None]:
    """In this block and thread, the kernels of `library` run on its pool, and torch's own ops on one thread."""
    threads = torch.get_num_threads()
    if threads == 1:
        yield
        return
    release_team()
    # Not `torch.set_num_threads`, which also sets the count of threads that start meanwhile, and clears caches.
    _openmp().omp_set_num_threads(1)
    library.use_pool.default(threads)
    try:
        yield
    finally:
        library.use_pool.default(0)
        _openmp().omp_set_num_threads(threads)


@contextmanager
def sleeping_waits() -> Iterator[None]:
    """In this block, GNU OpenMP's threads sleep when they wait, so that one which has lost its core gets another's.

    Its setting for that is read only when it is loaded. But it also stops spinning while it has more threads than
    there are CPUs, so a further team is started, and left asleep.
    """
    threads = torch.get_num_threads()
    if threads == 1 or not _is_gnu():
        yield
        return
    with ThreadPoolExecutor(1) as owner:  # a team ends with its thread
        owner.submit(_start_team, max(len(os.sched_getaffinity(0)) - threads, 0) + 2).result()
        yield


def sleeping_waits_on(device: torch.device) -> AbstractContextManager[None]:
    """For work that another device would not give to the CPU's threads."""
    return sleeping_waits() if device.type == "cpu" else nullcontext()


def _start_team(size: int) -> None:
    torch.get_num_threads()  # a thread's first question sets its count
    _openmp().omp_set_num_threads(size)
    torch.ones(_PARALLEL_ELEMENTS, device="cpu")


def no_pool_reason() -> str | None:
    if binds_threads():
        return "OpenMP binds threads, so new ones would all share one core"
    return None if hasattr(_openmp(), "omp_set_num_threads") else "torch was built without OpenMP"


def release_team() -> None:
    """End the calling thread's team, if it has one of GNU OpenMP's. The next parallel op starts it again.

    That stops its spinning. And beside an idle team, libgomp would put another thread's to sleep between ops.
    """
    if _is_gnu():
        _openmp().omp_pause_resource_all(_SOFT_PAUSE)


@cache
def release_team_before_forks() -> None:
    """A child inherits the record of a team but not its threads, and would wait for them for ever."""
    if _is_gnu():
        os.register_at_fork(before=release_team)


@cache
def _is_gnu() -> bool:
    """conda gives LLVM's or Intel's library GNU's name. Their pause is for all threads, and they survive a fork."""
    return hasattr(_openmp(), "omp_pause_resource_all") and not hasattr(_openmp(), "kmp_get_blocktime")


@cache
def _openmp() -> Any:
    """A symbol is also looked for in the libraries that torch's extension needs, so this finds torch's own OpenMP."""
    return ctypes.CDLL(EXTENSION_FILE)
