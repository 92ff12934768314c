"""What kernel choices need to know about a processor."""

import platform
from dataclasses import dataclass
from functools import cache

import torch

_KB = 1024


@dataclass(frozen=True)
class Chip:
    target: str  # as a compiler names it
    name: str
    backend: str  # Triton's
    processors: int
    shared_bytes: int  # the most that one block may use
    lanes: int = 32  # threads in a warp or wave
    has_matrix_units: bool = True  # that `tl.dot` uses
    overlaps_launches: bool = False  # whether a kernel starts before the one before it has ended

    @property
    def can_overlap_launches(self) -> bool:
        return self.backend == "cuda" and int(self.target.removeprefix("sm_")) >= 90

    @property
    def emulates_bfloat16(self) -> bool:
        return self.backend == "cuda" and not self.has_matrix_units

    @property
    def is_cdna(self) -> bool:
        return self.backend == "hip" and self.lanes == 64

    @property
    def is_rdna(self) -> bool:
        return self.backend == "hip" and self.lanes == 32


TARGETS = {
    chip.target: chip
    for chip in (
        Chip("sm_75", "T4", "cuda", 40, 64 * _KB, has_matrix_units=False),
        Chip("sm_80", "A100", "cuda", 108, 163 * _KB),
        Chip("sm_86", "RTX 3090", "cuda", 82, 99 * _KB),
        Chip("sm_89", "RTX 4090", "cuda", 128, 99 * _KB),
        Chip("sm_90", "H100", "cuda", 132, 227 * _KB),
        Chip("sm_100", "B200", "cuda", 148, 227 * _KB),
        Chip("sm_120", "RTX 5090", "cuda", 170, 99 * _KB),
        Chip("gfx90a", "MI210", "hip", 104, 64 * _KB, lanes=64),
        Chip("gfx942", "MI300X", "hip", 304, 64 * _KB, lanes=64),
        Chip("gfx1100", "RX 7900 XTX", "hip", 96, 64 * _KB),
        Chip("gfx1201", "RX 9070 XT", "hip", 64, 64 * _KB),
    )
}
"""The chips that `doctor --target` compiles for, each with a typical card."""


def chip_named(target: str) -> Chip:
    if target not in TARGETS:
        raise ValueError(f"The target {target!r} is unknown. Choose from {', '.join(TARGETS)}.")
    return TARGETS[target]


def processor_name() -> str:
    return str(torch.cpu.get_capabilities().get("cpu_name") or platform.machine())


def has_bfloat16_matmul() -> bool:
    """Without instructions for them, a CPU's 16-bit matrix products are many times slower than float32's."""
    return any(torch.cpu.get_capabilities().get(flag) for flag in ("avx512_bf16", "bf16"))


@cache
def chip_of(device: torch.device) -> Chip:
    if device.type == "xpu":
        xpu = torch.xpu.get_device_properties(device)
        matrix = xpu.has_subgroup_matrix_multiply_accumulate
        return Chip("xpu", xpu.name, "xpu", xpu.gpu_subslice_count, 64 * _KB, has_matrix_units=matrix)
    if device.type != "cuda":  # such as Triton's interpreter
        return Chip(device.type, device.type, "none", 4, 64 * _KB)
    card = torch.cuda.get_device_properties(device)
    if torch.version.hip is None:
        target, backend, matrix = f"sm_{card.major}{card.minor}", "cuda", card.major >= 8
    else:
        target, backend = card.gcnArchName.partition(":")[0], "hip"
        matrix = not target.startswith(("gfx900", "gfx906", "gfx10"))
    shared = TARGETS[target].shared_bytes if target in TARGETS else 64 * _KB
    return Chip(target, card.name, backend, card.multi_processor_count, shared, card.warp_size, matrix)
