"""Compiling the kernels for a chip that is not here, and reading what the compiler made of them."""

import os
import re
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import triton
from triton.backends.compiler import GPUTarget

from accelerate_awq.custom_ops import torch_compat
from accelerate_awq.custom_ops.runtime.chips import Chip
from accelerate_awq.custom_ops.triton.launching import diverting
from accelerate_awq.custom_ops.triton.loops import Loop, amd_loop, nvidia_loop

_INTEGER_MATRIX_INSTRUCTION = r"\b(wg)?mma\S*\.s8\.s8\S*|tcgen05\.mma\S*kind::i8|v_(mfma|wmma)_i32_\w+"


@dataclass(frozen=True)
class Binary:
    kernel: str
    registers: int
    spilled_bytes: int
    shared_bytes: int
    weight_load_bits: int | None  # None in a kernel that reads no packed weights
    has_matrix_instructions: bool
    has_atomics: bool
    leaves_products_running: bool = False  # on operands in registers, which the compiler may then overwrite
    integer_matrix_instruction: str | None = None


def offline_driver(chip: Chip) -> Any:
    """All that Triton asks of a driver in order to compile. The "device" is its cache key, so it is the target."""
    architecture = int(chip.target.removeprefix("sm_")) if chip.backend == "cuda" else chip.target
    target = GPUTarget(chip.backend, architecture, chip.lanes)
    return SimpleNamespace(
        get_current_target=lambda: target, get_current_device=lambda: target, get_current_stream=lambda _: 0
    )


@contextmanager
def compiling_for(chip: Chip) -> Iterator[list[Any]]:
    """Launches in this block are only compiled, so their tensors may be on "meta". Yields Triton's kernels."""
    if triton.knobs.runtime.interpret:
        raise ValueError("Triton is in its interpreter, where it compiles nothing. Unset TRITON_INTERPRET.")
    compiled: list[Any] = []
    before = torch_compat.active_triton_driver()
    triton.runtime.driver.set_active(offline_driver(chip))
    try:
        with diverting(lambda kernel, grid, args, options: compiled.append(kernel.warmup(*args, grid=grid, **options))):
            yield compiled
    finally:
        triton.runtime.driver.set_active(before)


def inspect(kernel: Any) -> Binary:
    if "amdgcn" in kernel.asm:
        code = kernel.asm["amdgcn"]
        registers, spilled = (_number(rf"\.{name}:\s+(\d+)", code) for name in ("vgpr_count", "vgpr_spill_count"))
        spilled = max(4 * spilled, _number(r"\.private_segment_fixed_size:\s+(\d+)", code))
        wide = r"(buffer|global)_load_(dwordx4|b128)"
        patterns = wide, r"v_mfma|v_wmma", r"(buffer|global|flat)_atomic"
    else:
        code, usage = kernel.asm["ptx"], _cuobjdump(kernel, "-res-usage")
        registers, spilled = _number(r"REG:(\d+)", usage), _number(r"STACK:(\d+)", usage)
        wide = r"ld\.global[.\w:]*\.(v4\.b32|v2\.b64)|cp\.async\.c[ag].*0x10,"
        patterns = wide, r"\bmma\.sync|wgmma\.mma|tcgen05\.mma", r"\b(atom|red)\.global"
    has_wide, has_matrix, has_atomics = (re.search(pattern, code) is not None for pattern in patterns)
    bits = _weight_load_bits(kernel)
    bits = bits if bits is None or has_wide else min(bits, 64)
    leaves_running = kernel.name == "project_kernel" and re.search(r"wgmma\.wait_group\S* [1-9]", code) is not None
    integer = re.search(_INTEGER_MATRIX_INSTRUCTION, code)
    return Binary(
        kernel.name,
        registers,
        spilled,
        kernel.metadata.shared,
        bits,
        has_matrix,
        has_atomics,
        leaves_running,
        None if integer is None else integer[0],
    )


def inner_loop(kernel: Any) -> Loop | None:
    return amd_loop(kernel.asm["amdgcn"]) if "amdgcn" in kernel.asm else nvidia_loop(_cuobjdump(kernel, "-sass"))


def _weight_load_bits(kernel: Any) -> int | None:
    """The words are the only int32 tensors. Their layout in Triton's GPU dialect gives each thread's run."""
    code = kernel.asm["ttgir"]
    loads = re.findall(r"(?:tt\.load|async_copy_global_to_local|buffer_load\w*) .*", code)
    layouts = {
        name for load in loads for name in re.findall(r"(?::|->) tensor<[\dx]+x(?:!tt\.ptr<i32>|i32), (#\w+)>", load)
    }
    runs = [re.search(rf"{name} = .*sizePerThread = \[([\d, ]+)\].*order = \[(\d)", code) for name in layouts]
    return min((32 * int(run[1].split(",")[int(run[2])]) for run in runs if run), default=None)


def _number(pattern: str, text: str) -> int:
    if (found := re.search(pattern, text)) is None:
        raise RuntimeError(f"The compiler's output has no {pattern}. This version of Triton cannot be inspected.")
    return int(found[1])


def _cuobjdump(kernel: Any, option: str) -> str:
    tool = Path(triton.knobs.nvidia.cuobjdump.path)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.cubin").write_bytes(kernel.asm["cubin"])
        environment = os.environ | {"PATH": f"{tool.parent}{os.pathsep}{os.environ.get('PATH', '')}"}
        command = [str(tool), option, f"{folder}/kernel.cubin"]
        return subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stdout
