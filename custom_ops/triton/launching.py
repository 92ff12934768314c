"""The one place from which kernels are launched."""

import re
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from accelerate_awq.custom_ops.runtime.chips import Chip

Launcher = Callable[[Any, tuple[int, ...], tuple[Any, ...], dict[str, Any]], None]

_BUILDERS = 8  # more would only wait for the GIL
_diverted: ContextVar[Launcher | None] = ContextVar("diverted", default=None)


def launch(kernel: Any, grid: tuple[int, ...], /, *arguments: Any, **options: Any) -> None:
    if 0 in grid:
        return
    if (diverted := _diverted.get()) is not None:
        diverted(kernel, grid, arguments, options)
        return
    with _on_device_of(arguments[0]):
        kernel[grid](*arguments, **options)


def _on_device_of(tensor: Tensor) -> AbstractContextManager[None]:
    """Triton builds for the current GPU, and launches on it."""
    return nullcontext() if tensor.is_cpu else torch.get_device_module(tensor.device).device(tensor.device)


@contextmanager
def building_together() -> Iterator[None]:
    """Launches in this block only build their kernels, side by side. One that fails does so again when it is used."""

    def build(kernel: Any, grid: tuple[int, ...], arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        with _on_device_of(arguments[0]):
            kernel.warmup(*arguments, grid=grid, **options)

    if triton.knobs.runtime.interpret or _diverted.get() is not None:  # nothing would be built
        with diverting(lambda *_: None):
            yield
        return
    with ThreadPoolExecutor(_BUILDERS) as pool, triton.AsyncCompileMode(pool, ignore_errors=True), diverting(build):
        yield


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


def register_options(chip: Chip, warps: int, registers: int, stages: int = 1) -> dict[str, int]:
    """For a loop that keeps its loads in flight. Without a limit, NVIDIA's assembler sinks each load to its use."""
    return {"num_warps": warps, "num_stages": stages} | ({"maxnreg": registers} if chip.backend == "cuda" else {})


def dot_options(chip: Chip, warps: int, stages: int) -> dict[str, int]:
    """Launch options for a kernel with `tl.dot`. NVIDIA's compiler refuses AMD's."""
    if chip.backend != "hip":
        return warp_options(chip, warps) | {"num_stages": stages}
    return {"num_warps": warps, "num_stages": min(stages, 2)} | ({"matrix_instr_nonkdim": 16} if chip.is_cdna else {})


def overlapping_if(is_short: bool, chip: Chip) -> Chip:
    """Only short kernels gain. Blocks that start early crowd onto whichever processors are free just then."""
    return chip if is_short or not chip.overlaps_launches else replace(chip, overlaps_launches=False)


def overlap_options(chip: Chip) -> dict[str, Any]:
    """For a kernel that calls `await_inputs`."""
    return {"OVERLAPS": chip.overlaps_launches} | ({"launch_pdl": True} if chip.overlaps_launches else {})


def dot_type(dtype: torch.dtype) -> tl.dtype:
    if dtype == torch.bfloat16 and not triton.knobs.runtime.interpret:  # the interpreter cannot compute in bfloat16
        return tl.bfloat16
    return tl.float16 if dtype == torch.float16 else tl.float32


def aligned(tensor: Tensor) -> Tensor:
    """Contiguous from a 16-byte boundary. Triton builds another kernel for anything else, and wide loads need it."""
    if tensor.storage_offset() * tensor.element_size() % 16:
        return tensor.clone(memory_format=torch.contiguous_format)
    return tensor.contiguous()
