"""The CPU: native kernels for every op."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from accelerate_awq.custom_ops.chips import has_bfloat16_matmul
from accelerate_awq.custom_ops.cpu.build import BuildError, chosen_isa, load_library
from accelerate_awq.custom_ops.layouts import DENSE, PANELS, PANELS_INT8
from accelerate_awq.custom_ops.registry import FLOAT_TYPES, Device, Kernel, Kernels, KernelsUnavailable

_MAX_DENSE_ROWS = 16  # above this torch's own matmul wins, in the types that it has instructions for


def _is_float(x: Tensor, *_: Any) -> bool:
    return x.dtype in FLOAT_TYPES


def _can_project(x: Tensor, weights: Sequence[Tensor], layout: str) -> bool:
    if layout != DENSE:
        return _is_float(x) and layout in (PANELS.name, PANELS_INT8.name)
    is_emulated = x.dtype == torch.float16 or (x.dtype == torch.bfloat16 and not has_bfloat16_matmul())
    pays = is_emulated or x.numel() <= _MAX_DENSE_ROWS * x.shape[-1]
    return bool(_is_float(x) and pays and all(weight.is_contiguous() for weight in weights))


def _can_gate(x: Tensor, weights: Sequence[Tensor], layout: str, widths: Sequence[int]) -> bool:
    up_starts_a_tile = len(widths) == 2 or widths[0] % (2 * PANELS.tile) == 0
    return up_starts_a_tile and _can_project(x, weights, layout)


def native_kernels(isa: str | None = None) -> Kernels:
    """The kernels for one instruction set; by default the best that this CPU has."""
    try:
        isa = isa or chosen_isa()
        library = load_library(isa)
    except BuildError as error:
        raise KernelsUnavailable(str(error)) from error
    accepts: dict[str, Any] = {
        "awq_matmul": lambda *a: _can_project(a[0], [a[1]], layout=a[5]),
        "expert_matmul": lambda *a: _can_project(a[0], [a[2]], layout=a[5]),
        "rotary": _is_float,
        "rms_norm": _is_float,
        "decode_attention": _is_float,
        "norm_linears": lambda *a: _can_project(a[0], a[4], layout=a[8]),
        "norm_gated": lambda *a: _can_gate(a[0], a[4], layout=a[8], widths=a[10]),
        "linear_residual": lambda *a: _can_project(a[0], [a[2]], layout=a[6]),
        "rotary_attention": _is_float,
        "screened_head": lambda *a: _can_project(a[0], [a[4]], layout=DENSE),
    }
    kernels = {op: Kernel(getattr(library, op).default, check) for op, check in accepts.items()}
    if isa == "portable":
        return Kernels("native portable, float32 arithmetic", kernels)
    description = f"native {isa}, float32 sums (of 16-bit integer products in 16-bit models)"
    return Kernels(description, kernels, int8_layout=PANELS_INT8.name)


def _builtin_kernels() -> Kernels:
    from accelerate_awq.custom_ops.builtin import builtin_kernels

    return builtin_kernels("cpu")


CPU = Device("CPU", lambda where: where.type == "cpu", PANELS, native_kernels, spare_kernels=_builtin_kernels)
