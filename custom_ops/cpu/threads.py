"""Keeping GNU OpenMP fast when `generate` runs in a second thread, as it does under `TextIteratorStreamer`.

Each thread that has used torch keeps an OpenMP thread pool. Once there are more workers than cores, libgomp puts them
to sleep between kernels, and a token takes a third longer. So idle pools are released; one is started again, in a
fraction of a millisecond, when its thread next needs it.
"""

import ctypes
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

_SOFT_PAUSE = 1


@cache
def _pause() -> Any:
    """libgomp's function that releases the calling thread's pool, if torch uses libgomp."""
    try:
        library = ctypes.CDLL("libgomp.so.1", mode=os.RTLD_NOLOAD)
        # conda links that name to LLVM's or Intel's library. Its pause is for all threads, and fails if it is repeated,
        # which as a pending call would raise an error somewhere in the main thread.
        return None if hasattr(library, "kmp_get_blocktime") else library.omp_pause_resource_all
    except (OSError, AttributeError):
        return None


def release_thread_pool() -> None:
    if (pause := _pause()) is not None:
        pause(_SOFT_PAUSE)


@cache
def release_thread_pool_before_forks() -> None:
    """A child inherits the record of a pool but not its threads, and would wait for them for ever."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=release_thread_pool)


@contextmanager
def sole_thread_pool() -> Iterator[None]:
    if (pause := _pause()) is not None and threading.current_thread() is not threading.main_thread():
        # Only the main thread can release its pool. It does when it next runs Python, so never inside a kernel.
        ctypes.pythonapi.Py_AddPendingCall(pause, ctypes.c_void_p(_SOFT_PAUSE))
    try:
        yield
    finally:
        release_thread_pool()
