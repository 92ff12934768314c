"""The one place from which kernels are launched."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from accelerate_awq.custom_ops.chips import Chip

Launcher = Callable[[Any, tuple[int, ...], tuple[Any, ...], dict[str, Any]], None]

_diverted: ContextVar[Launcher | None] = ContextVar("diverted", default=None)


def launch(kernel: Any, grid: tuple[int, ...], /, *arguments: Any, **options: Any) -> None:
    """Triton would launch on the current GPU, so the one that holds the first argument is made current."""
    if 0 in grid:
        return
    if (diverted := _diverted.get()) is not None:
        diverted(kernel, grid, arguments, options)
        return
    first = arguments[0]
    with nullcontext() if first.is_cpu else torch.get_device_module(first.device).device(first.device):
        kernel[grid](*arguments, **options)


@contextmanager
def diverting(launcher: Launcher) -> Iterator[None]:
    """Hand each launch to `launcher(kernel, grid, arguments, options)` instead, to count or compile it."""
    token = _diverted.set(launcher)
    try:
        yield
    finally:
        _diverted.reset(token)


def warp_options(chip: Chip, warps: int) -> dict[str, int]:
    """Unless it is told the limit, NVIDIA's assembler spills to save registers: with 8 warps, and from sm_100 on."""
    spills = chip.backend == "cuda" and (warps == 8 or re.match(r"sm_\d{3}", chip.target))
    return {"num_warps": warps} | ({"maxnreg": 255} if spills else {})


def dot_options(chip: Chip, warps: int, stages: int) -> dict[str, int]:
    """Launch options for a kernel with `tl.dot`. NVIDIA's compiler refuses AMD's."""
    if chip.backend != "hip":
        return warp_options(chip, warps) | {"num_stages": stages}
    return {"num_warps": warps, "num_stages": min(stages, 2)} | ({"matrix_instr_nonkdim": 16} if chip.is_cdna else {})


def dot_type(dtype: torch.dtype) -> tl.dtype:
    if dtype == torch.bfloat16 and not triton.knobs.runtime.interpret:  # the interpreter cannot compute in bfloat16
        return tl.bfloat16
    return tl.float16 if dtype == torch.float16 else tl.float32


def aligned(tensor: Tensor) -> Tensor:
    """Contiguous from a 16-byte boundary. Triton builds another kernel for anything else, and wide loads need it."""
    if tensor.storage_offset() * tensor.element_size() % 16:
        return tensor.clone(memory_format=torch.contiguous_format)
    return tensor.contiguous()
