"""The CPU: native kernels for every op."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from accelerate_awq.custom_ops.arguments import Call
from accelerate_awq.custom_ops.chips import has_bfloat16_matmul
from accelerate_awq.custom_ops.cpu.build import BuildError, chosen_isa, load_library
from accelerate_awq.custom_ops.layouts import DENSE, PANELS, PANELS_INT8
from accelerate_awq.custom_ops.registry import (
    ANY_ROWS,
    FLOAT_TYPES,
    Device,
    Kernel,
    Kernels,
    KernelsUnavailable,
    RowCost,
)

_MAX_DENSE_ROWS = 16  # above this torch's own matmul wins, in the types that it has instructions for
_MIN_INT8_ROWS = 8
_ROW_COSTS = {"amx": RowCost(0.08, 0.1, 3), "avx512vnni": RowCost(0.08, 0.17, 3), "portable": RowCost(0.7, 0.7)}
_ROW_COST = RowCost(0.27, 0.33, 2)


def _is_float(x: Tensor) -> bool:
    return x.dtype in FLOAT_TYPES


def _is_emulated(x: Tensor) -> bool:
    return x.dtype == torch.float16 or (x.dtype == torch.bfloat16 and not has_bfloat16_matmul())


def _invariant_rows(call: Call) -> int:
    """Many rows take other arithmetic in the 8-bit mode, and where they are left to torch."""
    if (layout := getattr(call, "layout", PANELS.name)) == PANELS_INT8.name:
        return _MIN_INT8_ROWS - 1
    return _MAX_DENSE_ROWS if layout == DENSE and not _is_emulated(call.x) else ANY_ROWS


def _can_project(x: Tensor, weights: Sequence[Tensor], layout: str) -> bool:
    if layout != DENSE:
        return _is_float(x) and layout in (PANELS.name, PANELS_INT8.name)
    pays = _is_emulated(x) or x.numel() <= _MAX_DENSE_ROWS * x.shape[-1]
    return bool(_is_float(x) and pays and all(weight.is_contiguous() for weight in weights))


def _can_gate(x: Tensor, weights: Sequence[Tensor], layout: str, widths: Sequence[int]) -> bool:
    up_starts_a_tile = len(widths) == 2 or widths[0] % (2 * PANELS.tile) == 0
    return up_starts_a_tile and _can_project(x, weights, layout)


_ACCEPTS: dict[str, Callable[[Call], bool]] = {
    "awq_matmul": lambda a: _can_project(a.x, [a.words], a.layout),
    "expert_matmul": lambda a: _can_project(a.x, [a.words], a.layout),
    "rotary": lambda a: _is_float(a.query),
    "rms_norm": lambda a: _is_float(a.x),
    "norm_linears": lambda a: _can_project(a.x, a.weights, a.layout),
    "norm_gated": lambda a: _can_gate(a.x, a.weights, a.layout, a.out_features),
    "linear_residual": lambda a: _can_project(a.x, [a.weight], a.layout),
    "add_lora": lambda a: all(map(_is_float, (a.x, *a.bases, *a.lora_a, *a.lora_b))),
    "paged_attention": lambda a: _is_float(a.query),
    "causal_conv": lambda a: _is_float(a.x) and a.states.is_contiguous(),
    "gated_delta_rule": lambda a: _is_float(a.query) and a.states.is_contiguous(),
    "screened_head": lambda a: _can_project(a.x, [a.weight], DENSE),
    "penalize": lambda a: a.logits.dtype == torch.float32 and a.logits.is_contiguous(),
    "sample": lambda a: a.logits.dtype == torch.float32,
}


def native_kernels(isa: str | None = None) -> Kernels:
    """The kernels for one instruction set; by default the best that this CPU has."""
    try:
        isa = isa or chosen_isa()
        library = load_library(isa)
    except BuildError as error:
        raise KernelsUnavailable(str(error)) from error

    def kernel(op: str) -> Kernel:
        run = getattr(library, op).default
        return Kernel(run, lambda *a: _ACCEPTS[op](Call(op, a)), lambda *a: _invariant_rows(Call(op, a)))

    has_integers = isa != "portable"
    arithmetic = "float32 sums (of 16-bit integer products in 16-bit models)" if has_integers else "float32 arithmetic"
    return Kernels(
        f"native {isa}, {arithmetic}",
        {op: kernel(op) for op in _ACCEPTS},
        int8_layout=PANELS_INT8.name if has_integers and isa != "amx" else None,  # 16 bits on AMX are faster
        checksums=library.checksums,
        rotary_angles=library.rotary_angles.default,
        row_cost=_ROW_COSTS.get(isa, _ROW_COST),
    )


def _builtin_kernels() -> Kernels:
    from accelerate_awq.custom_ops.builtin import builtin_kernels

    return builtin_kernels("cpu")


CPU = Device("CPU", lambda where: where.type == "cpu", PANELS, native_kernels, spare_kernels=_builtin_kernels)
