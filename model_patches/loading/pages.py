"""Giving back the pages of a mapped checkpoint once their tensors have been repacked."""

import ctypes
import mmap
import sys
from collections.abc import Iterable
from pathlib import Path

from torch import Tensor

Span = tuple[int, int]


def mapped_checkpoints() -> list[Span]:
    """The addresses at which safetensors files are mapped. Only Linux says."""
    try:
        lines = Path("/proc/self/maps").read_text(errors="replace").splitlines() if sys.platform == "linux" else []
    except OSError:
        return []
    rows = [line.split(maxsplit=5) for line in lines if line.endswith(".safetensors") or "/blobs/" in line]
    return [(int(start, 16), int(stop, 16)) for start, stop in (row[0].split("-") for row in rows)]


def release_pages(tensors: Iterable[Tensor], mapped: list[Span]) -> None:
    """For tensors that were only read, this loses nothing: a later access reads the file again."""
    for tensor in tensors:
        start = -(-tensor.data_ptr() // mmap.PAGESIZE) * mmap.PAGESIZE
        stop = (tensor.data_ptr() + tensor.nbytes) // mmap.PAGESIZE * mmap.PAGESIZE
        if tensor.is_cpu and any(low <= start < stop <= high for low, high in mapped):
            ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(stop - start), mmap.MADV_DONTNEED)
