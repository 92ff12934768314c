"""The CPU: a native kernel for every op that the C++ library defines."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from accelerate_awq.custom_ops.cpu.build import BuildError, chosen_isa, load_library
from accelerate_awq.custom_ops.cpu.threads import no_pool_reason, pooled
from accelerate_awq.custom_ops.device_registry import (
    ANY_ROWS,
    FLOAT_TYPES,
    Device,
    Kernel,
    Kernels,
    KernelsUnavailable,
    RowCost,
)
from accelerate_awq.custom_ops.ops.arguments import OpCall
from accelerate_awq.custom_ops.ops.registry import OPS, Op
from accelerate_awq.custom_ops.runtime.chips import has_bfloat16_matmul
from accelerate_awq.custom_ops.weights.layouts import DENSE, PANELS, PANELS_INT8

INT8_ISAS = ("avx512vnni", "avx512", "avxvnni", "avx2")
"""Those with a mode for 8-bit activations. On AMX, 16 bits are faster."""

_MAX_DENSE_ROWS = 16  # above this torch's own matmul wins, in the types that it has instructions for
_MAX_NARROW_OUTPUTS = 512
_MIN_INT8_ROWS = 8
_LAYOUTS = (PANELS.name, PANELS_INT8.name)
_ROW_COSTS = {"amx": RowCost(0.08, 0.1, 3), "avx512vnni": RowCost(0.08, 0.17, 3), "portable": RowCost(0.7, 0.7)}
_ROW_COST = RowCost(0.27, 0.33, 2)


def _is_float(x: Tensor) -> bool:
    return x.dtype in FLOAT_TYPES


def _is_emulated(x: Tensor) -> bool:
    return x.dtype == torch.float16 or (x.dtype == torch.bfloat16 and not has_bfloat16_matmul())


def _is_narrow(weight: Tensor) -> bool:
    """As a router or a gate is. It is so small a part of a step that equal bits are worth more than its speed."""
    outputs = weight.shape[0]
    return bool(outputs <= _MAX_NARROW_OUTPUTS and 4 * outputs <= weight.shape[-1])


def _takes_any_dense_rows(x: Tensor, weights: Sequence[Tensor]) -> bool:
    return _is_emulated(x) or all(map(_is_narrow, weights))


def _invariant_rows(call: OpCall) -> int:
    """Many rows take other arithmetic in the 8-bit mode, and where they are left to torch."""
    layout = getattr(call, "layout", None)
    if layout == PANELS_INT8.name:
        return _MIN_INT8_ROWS - 1
    if layout == DENSE:
        weights = [call.weight] if call.op == "linear_residual" else call.weights
        return ANY_ROWS if _takes_any_dense_rows(call.x, weights) else _MAX_DENSE_ROWS
    if call.op == "causal_conv" and call.states.dtype not in (call.x.dtype, torch.float32):
        return 0  # an input is rounded only if it comes from an earlier step
    return ANY_ROWS


def _can_project(x: Tensor, weights: Sequence[Tensor], layout: str) -> bool:
    if layout != DENSE:
        return x.dtype in FLOAT_TYPES and layout in _LAYOUTS
    pays = _takes_any_dense_rows(x, weights) or x.numel() <= _MAX_DENSE_ROWS * x.shape[-1]
    return bool(_is_float(x) and pays and all(weight.is_contiguous() for weight in weights))


def _can_gate(x: Tensor, weights: Sequence[Tensor], layout: str, out_features: Sequence[int]) -> bool:
    up_starts_a_tile = len(out_features) == 2 or out_features[0] % (2 * PANELS.tile) == 0
    return up_starts_a_tile and _can_project(x, weights, layout)


# For the kernels that `_accepts_floats` does not describe.
_ACCEPTS: dict[str, Callable[..., bool]] = {
    "awq_matmul": lambda x, qweight, layout: _can_project(x, [qweight], layout),
    "expert_matmul": lambda x, qweight, layout: _can_project(x, [qweight], layout),
    "expert_gated": lambda x, qweight, layout, out_features: _can_gate(x, [qweight], layout, [out_features]),
    "mix_experts": lambda x, shares: _is_float(x) and _is_float(shares),
    "norm_linears": _can_project,
    "norm_gated": _can_gate,
    "linear_residual": lambda x, weight, layout: _can_project(x, [weight], layout),
    "add_lora": lambda x, bases, lora_a, lora_b: all(map(_is_float, (x, *bases, *lora_a, *lora_b))),
    "paged_attention": lambda query: query.dtype in FLOAT_TYPES,
    "screened_head": lambda x, weight: _can_project(x, [weight], DENSE),
    "rotary_angles": lambda dtype: dtype in FLOAT_TYPES,
    "penalize": lambda logits: logits.dtype == torch.float32 and logits.is_contiguous(),
    "sample": lambda logits: logits.dtype == torch.float32,
}


def _accepts_floats(op: Op) -> Callable[..., bool]:
    """Most kernels take any call whose first argument has a float type, and whose written arguments are contiguous."""

    def can_write(*args: Any) -> bool:
        return _is_float(args[0]) and all(tensor.is_contiguous() for tensor in op.written(args))

    return can_write if op.mutates else lambda x, *_: x.dtype in FLOAT_TYPES


def native_kernels(isa: str | None = None) -> Kernels:
    """The kernels for one instruction set; by default the best that this CPU has."""
    try:
        isa = isa or chosen_isa()
        library = load_library(isa)
    except BuildError as error:
        raise KernelsUnavailable(str(error)) from error

    def kernel(op: Op) -> Kernel:
        run = getattr(library, op.name).default
        accepts = op.by_name(_ACCEPTS[op.name]) if op.name in _ACCEPTS else _accepts_floats(op)
        return Kernel(run, accepts, lambda *args: _invariant_rows(OpCall(op.name, args)))

    has_integers = isa != "portable"
    arithmetic = "float32 sums (of 16-bit integer products in 16-bit models)" if has_integers else "float32 arithmetic"
    return Kernels(
        f"native {isa}, {arithmetic}",
        {name: kernel(OPS[name]) for name in sorted(OPS) if hasattr(library, name)},
        int8_layout=PANELS_INT8.name if isa in INT8_ISAS else None,
        checksums=library.checksums,
        own_threads=None if no_pool_reason() else partial(pooled, library),
        row_cost=_ROW_COSTS.get(isa, _ROW_COST),
    )


def _builtin_kernels() -> Kernels:
    from accelerate_awq.custom_ops.fallback.torch_int4 import builtin_kernels

    return builtin_kernels("cpu")


CPU = Device("CPU", lambda where: where.type == "cpu", PANELS, native_kernels, fallback_kernels=_builtin_kernels)
