"""The ops that multiply by 4-bit weights, in one form, and the launches that carry it out."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import triton
from torch import Tensor

from accelerate_awq.custom_ops.ops.arguments import OpCall
from accelerate_awq.custom_ops.runtime.chips import Chip
from accelerate_awq.custom_ops.triton.experts import group_by_expert
from accelerate_awq.custom_ops.triton.int8_products import round_inputs, run_words
from accelerate_awq.custom_ops.triton.launching import (
    aligned,
    dot_options,
    dot_type,
    launch,
    overlap_options,
    overlapping_if,
    register_options,
)
from accelerate_awq.custom_ops.triton.norm import rms_norm
from accelerate_awq.custom_ops.triton.projection_kernels import dequantize_kernel, finish_kernel, project_kernel
from accelerate_awq.custom_ops.weights.layouts import ROWS, ROWS_INT8
from accelerate_awq.custom_ops.weights.packing import ceil_div, round_up

MAX_SPLITS = 8
MIN_INT8_ROWS = 17  # fewer are bound by memory
_FINISH_COLUMNS = 512
_MOST_OVERLAPPED_WEIGHTS = 12_000_000


class Projection(NamedTuple):
    """The arguments of `norm_gated`, and a residual. With `chosen` experts, each weight is a stack of them."""

    x: Tensor
    norm_weight: Tensor | None
    eps: float
    offset: float
    qweight: Sequence[Tensor]
    scales: Sequence[Tensor]
    zeros: Sequence[Tensor]
    biases: Sequence[Tensor | None]
    layout: str
    group_size: int
    widths: Sequence[int]
    activation: str | None = None
    residual: Tensor | None = None
    chosen: Tensor | None = None

    @staticmethod
    def of(op: str, args: Sequence[Any]) -> "Projection":
        if op in ("norm_linears", "norm_gated"):
            return Projection(*args)
        if op in ("expert_matmul", "expert_gated"):
            x, chosen, qweight, scales, zeros, layout, group_size, width, *activation = args
            layer = [qweight], [scales], [zeros], [None], layout, group_size, [width]
            return Projection(x, None, 0.0, 0.0, *layer, activation[0] if activation else None, chosen=chosen)
        call, adds = OpCall(op, args), op == "linear_residual"
        return Projection(
            *(call.x, None, 0.0, 0.0),
            *([call.weight if adds else call.qweight], [call.scales], [call.zeros], [call.bias]),
            *(call.layout, call.group_size, [call.out_features]),
            residual=call.residual if adds else None,
        )

    @property
    def row_shape(self) -> torch.Size:
        return self.x.shape[:-1] if self.chosen is None else self.chosen.shape

    @property
    def rows(self) -> int:
        return math.prod(self.row_shape)

    @property
    def experts(self) -> int:
        return 1 if self.chosen is None else len(self.qweight[0])

    @property
    def group(self) -> int:
        """The group size in the layout, with its padding."""
        return round_up(self.group_size, ROWS.group_multiple)

    @property
    def inputs(self) -> int:
        return self.scales[0].shape[-2] * self.group

    @property
    def sides(self) -> int:
        """Two for a gate and its up."""
        return 1 if self.activation is None else 2

    @property
    def may_round(self) -> bool:
        """Whether the caller allows 8-bit inputs, in a call that could gain from them."""
        return self.layout == ROWS_INT8.name and self.chosen is None and self.rows >= MIN_INT8_ROWS

    @property
    def result_widths(self) -> Sequence[int]:
        return self.widths if self.activation is None else [sum(self.widths) // 2]


@dataclass(frozen=True)
class Tiling:
    kind: str  # "gemv", "warp", "dot", "warp group" or "int8"; or "dequantize", for `torch.matmul` on a 16-bit copy
    rows: int
    outputs: int
    inputs: int
    splits: int = 1  # split-K
    warps: int = 4
    stages: int = 1  # above one, weights are fetched ahead
    registers: int = 128  # the most for a thread, on NVIDIA

    def __str__(self) -> str:
        if self.kind == "dequantize":
            return self.kind
        splits = f", split {self.splits}" * (self.splits > 1)
        stages = f", {self.stages} stages" * (self.stages > 1)
        return f"{self.kind} {self.rows}x{self.outputs}x{self.inputs}, {self.warps} warps{stages}{splits}"

    def weights_in_turn(self, call: Projection, chip: Chip) -> float:
        """Of one thread in one turn of the inner loop. Some kinds take a gate and its up in the same loop."""
        sides = call.sides if self.kind in ("warp", "warp group", "int8") else 1
        return self.outputs * self.inputs * sides / (self.warps * chip.lanes)


def check_shapes(call: Projection) -> None:
    """The kernels trust these, and a wrong one would read outside a tensor."""
    groups, stack = call.scales[0].shape[-2], () if call.chosen is None else (call.experts,)
    if call.x.shape[-1] != groups * call.group_size:
        raise RuntimeError(
            f"an input of {call.x.shape[-1]} features does not fit a weight with {groups * call.group_size}"
        )
    expected: list[tuple[Tensor | None, tuple[int, ...]]] = [
        (call.norm_weight, call.x.shape[-1:]),
        (call.residual, (*call.x.shape[:-1], call.widths[0])),
    ]
    if call.chosen is not None:
        tokens, inputs_each, _ = call.x.shape
        expected.append((call.chosen, (tokens, call.chosen.shape[-1] if inputs_each == 1 else inputs_each)))
    for *tensors, width in zip(call.qweight, call.scales, call.zeros, call.biases, call.widths, strict=True):
        shapes = (*stack, call.inputs // 8, width), (*stack, groups, width), (*stack, groups, width), (width,)
        expected += zip(tensors, shapes, strict=True)
    for tensor, shape in expected:
        if tensor is not None and (tensor.shape != shape or tensor.device != call.x.device):
            found = f"a tensor of shape {list(tensor.shape)} on {tensor.device}"
            raise RuntimeError(f"{found} does not fit: expected {list(shape)} on {call.x.device}")


def project(call: Projection, tiling: Tiling, chip: Chip) -> list[Tensor]:
    check_shapes(call)
    x, norm_weight, rows = call.x, call.norm_weight, call.rows
    outs = tuple(x.new_empty((*call.row_shape, width)) for width in call.result_widths)
    if rows == 0:
        return list(outs)
    chip = overlapping_if(_is_short(call, tiling), chip)
    x_scales = None
    if tiling.kind == "int8":
        x = aligned(x).view(rows, call.inputs)
        x, x_scales = round_inputs(x, norm_weight, call.eps, call.offset, tiling.inputs, tiling.rows, chip)
        norm_weight = None
    elif norm_weight is not None and not _holds_norm(call, tiling):
        x, norm_weight = rms_norm(x, norm_weight, call.eps, call.offset, None, chip), None
    if call.group != call.group_size:
        x = F.pad(x.unflatten(-1, (-1, call.group_size)), (0, call.group - call.group_size))
    x = aligned(x).view(-1, call.inputs)

    qweight, scales, zeros = (_by_layer(call, tensors) for tensors in (call.qweight, call.scales, call.zeros))
    biases = None if call.biases[0] is None else _by_layer(call, call.biases)
    widths = tuple(tensor.shape[-1] for tensor in qweight)
    strides = tuple(call.widths) * (len(widths) // len(call.widths))
    starts = tuple(accumulate(widths, initial=0))
    ending = (biases, None if call.residual is None else aligned(call.residual), outs)

    if tiling.kind == "dequantize":
        dense = x.new_empty((starts[-1], call.inputs))
        launch(
            dequantize_kernel,
            (call.inputs // tiling.inputs, _tiles(widths, tiling.outputs)),
            *(dense, qweight, scales, zeros, call.inputs, call.group, strides, widths, starts),
            *(dot_type(x.dtype), tiling.outputs, tiling.inputs),
            num_warps=tiling.warps,
        )
        if len(widths) == 1 and call.residual is None:
            bias = None if biases is None else biases[0].to(x.dtype)
            return [F.linear(x, dense, bias).view(outs[0].shape)]
        partials: Tensor | None = F.linear(x, dense)[None]
    else:
        span = round_up(ceil_div(call.inputs, tiling.splits), tiling.inputs)
        splits = ceil_div(call.inputs, span)
        partials = x.new_empty((splits, rows, starts[-1]), dtype=torch.float32) if splits > 1 else None
        chosen, grouped = _routes(call, tiling, chip)
        blocks = ceil_div(rows, tiling.rows) if grouped is None else len(grouped)
        sharing = 1 if chosen is None else rows // len(x)
        launch(
            project_kernel,
            (blocks, _tiles(call.result_widths, tiling.outputs), splits),
            *(x, x_scales, None if norm_weight is None else aligned(norm_weight), qweight, scales, zeros),
            *(*ending, partials, chosen, grouped, rows, call.experts, call.inputs, span, call.eps, call.offset),
            *(sharing, call.group, strides, widths, starts, call.activation, dot_type(call.x.dtype)),
            *(chip.backend == "cuda", tiling.kind, tiling.rows, tiling.outputs, tiling.inputs, tiling.warps),
            **_options(call, tiling, chip),
            **overlap_options(chip),
        )
    if partials is not None:
        launch(
            finish_kernel,
            (rows, _tiles(call.result_widths, _FINISH_COLUMNS)),
            *(partials, *ending, rows, len(partials)),
            *(widths, starts, MAX_SPLITS if len(partials) > 1 else 1, call.activation, _FINISH_COLUMNS),
            **overlap_options(chip),
        )
    return list(outs)


def _is_short(call: Projection, tiling: Tiling) -> bool:
    most_rows = 16 if call.chosen is None else 1
    return 0 < tiling.rows <= most_rows and call.inputs * sum(call.widths) <= _MOST_OVERLAPPED_WEIGHTS


def _routes(call: Projection, tiling: Tiling, chip: Chip) -> tuple[Tensor | None, Tensor | None]:
    """Each row's expert, and each block's rows if it has several."""
    if call.chosen is None:
        return None, None
    chosen = aligned(call.chosen)
    return chosen, None if tiling.rows == 1 else group_by_expert(chosen, call.experts, tiling.rows, chip)


def _holds_norm(call: Projection, tiling: Tiling) -> bool:
    return tiling.rows == 1 and call.group == call.group_size


def _options(call: Projection, tiling: Tiling, chip: Chip) -> dict[str, Any]:
    has_norm = call.norm_weight is not None and _holds_norm(call, tiling)
    options = {
        "NORM_BLOCK": min(triton.next_power_of_2(call.inputs), 1024 * tiling.warps) if has_norm else 0,
        "RUN_WORDS": run_words(chip),
        "STAGES": tiling.stages,
    }
    if tiling.kind in ("dot", "int8"):
        return options | dot_options(chip, tiling.warps, tiling.stages)
    stages = tiling.stages if tiling.kind == "warp group" else 1
    return options | register_options(chip, tiling.warps, tiling.registers, stages)


def _by_layer(call: Projection, tensors: Sequence[Any]) -> tuple[Tensor, ...]:
    """A merged gate and up count as two layers."""
    whole = tuple(map(aligned, tensors))
    return whole[0].chunk(2, dim=-1) if call.activation is not None and len(whole) == 1 else whole


def _tiles(widths: Sequence[int], tile: int) -> int:
    return sum(ceil_div(width, tile) for width in widths)
