"""The four ops that multiply by 4-bit weights, in one form, and the launches that carry it out."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from accelerate_awq.custom_ops.arguments import Call
from accelerate_awq.custom_ops.chips import Chip
from accelerate_awq.custom_ops.layouts import ROWS
from accelerate_awq.custom_ops.packing import ceil_div, round_up
from accelerate_awq.custom_ops.triton.launching import aligned, dot_options, dot_type, launch
from accelerate_awq.custom_ops.triton.norm import rms_norm
from accelerate_awq.custom_ops.triton.projection_kernels import dequantize_kernel, finish_kernel, project_kernel

MAX_SPLITS = 8
_FINISH_COLUMNS = 512


class Projection(NamedTuple):
    """The arguments of `norm_gated`, and a residual."""

    x: Tensor
    norm_weight: Tensor | None
    eps: float
    offset: float
    words: Sequence[Tensor]
    scales: Sequence[Tensor]
    zeros: Sequence[Tensor]
    biases: Sequence[Tensor | None]
    layout: str
    group_size: int
    widths: Sequence[int]
    activation: str | None = None
    residual: Tensor | None = None

    @staticmethod
    def of(op: str, args: Sequence[Any]) -> "Projection":
        if op in ("norm_linears", "norm_gated"):
            return Projection(*args)
        call, adds = Call(op, args), op == "linear_residual"
        return Projection(
            *(call.x, None, 0.0, 0.0),
            *([call.weight if adds else call.words], [call.scales], [call.zeros], [call.bias]),
            *(call.layout, call.group_size, [call.out_features]),
            residual=call.residual if adds else None,
        )

    @property
    def rows(self) -> int:
        return math.prod(self.x.shape[:-1])

    @property
    def group(self) -> int:
        """The group size in the layout, with its padding."""
        return round_up(self.group_size, ROWS.group_multiple)

    @property
    def inputs(self) -> int:
        return len(self.scales[0]) * self.group

    @property
    def result_widths(self) -> Sequence[int]:
        return self.widths if self.activation is None else [sum(self.widths) // 2]


@dataclass(frozen=True)
class Tiling:
    kind: str  # "gemv", "dot", or "dequantize" for `torch.matmul` on a passing 16-bit copy
    rows: int
    outputs: int
    inputs: int
    splits: int = 1  # split-K
    warps: int = 4
    stages: int = 1

    def __str__(self) -> str:
        if self.kind == "dequantize":
            return self.kind
        splits = f", split {self.splits}" * (self.splits > 1)
        return f"{self.kind} {self.rows}x{self.outputs}x{self.inputs}, {self.warps} warps{splits}"


def check_shapes(call: Projection) -> None:
    """The kernels trust these, and a wrong one would read outside a tensor."""
    groups = len(call.scales[0])
    if call.x.shape[-1] != groups * call.group_size:
        raise RuntimeError(
            f"an input of {call.x.shape[-1]} features does not fit a weight with {groups * call.group_size}"
        )
    expected: list[tuple[Tensor | None, tuple[int, ...]]] = [
        (call.norm_weight, call.x.shape[-1:]),
        (call.residual, (*call.x.shape[:-1], call.widths[0])),
    ]
    for *tensors, width in zip(call.words, call.scales, call.zeros, call.biases, call.widths, strict=True):
        expected += zip(tensors, [(call.inputs // 8, width), (groups, width), (groups, width), (width,)], strict=True)
    for tensor, shape in expected:
        if tensor is not None and (tensor.shape != shape or tensor.device != call.x.device):
            found = f"a tensor of shape {list(tensor.shape)} on {tensor.device}"
            raise RuntimeError(f"{found} does not fit: expected {list(shape)} on {call.x.device}")


def project(call: Projection, tiling: Tiling, chip: Chip) -> list[Tensor]:
    check_shapes(call)
    x, norm_weight, rows = call.x, call.norm_weight, call.rows
    outs = tuple(x.new_empty((*x.shape[:-1], width)) for width in call.result_widths)
    if rows == 0:
        return list(outs)
    if norm_weight is not None and (tiling.kind != "gemv" or call.group != call.group_size):
        x, norm_weight = rms_norm(x, norm_weight, call.eps, call.offset, None), None
    if call.group != call.group_size:
        x = F.pad(x.unflatten(-1, (-1, call.group_size)), (0, call.group - call.group_size))
    x = aligned(x).view(rows, call.inputs)

    words, scales, zeros = (_by_layer(call, tensors) for tensors in (call.words, call.scales, call.zeros))
    biases = None if call.biases[0] is None else _by_layer(call, call.biases)
    widths = tuple(tensor.shape[1] for tensor in words)
    strides = tuple(call.widths) * (len(widths) // len(call.widths))
    starts = tuple(accumulate(widths, initial=0))
    ending = (biases, None if call.residual is None else aligned(call.residual), outs)

    if tiling.kind == "dequantize":
        dense = x.new_empty((starts[-1], call.inputs))
        launch(
            dequantize_kernel,
            (call.inputs // tiling.inputs, _tiles(widths, tiling.outputs)),
            *(dense, words, scales, zeros, call.inputs, call.group, strides, widths, starts),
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
        grid = (ceil_div(rows, tiling.rows), _tiles(call.result_widths, tiling.outputs), splits)
        launch(
            project_kernel,
            grid,
            *(x, None if norm_weight is None else aligned(norm_weight), words, scales, zeros),
            *(*ending, partials, rows, call.inputs, span, call.eps, call.offset, call.group, strides, widths, starts),
            *(call.activation, dot_type(x.dtype), chip.backend == "cuda", tiling.rows, tiling.outputs, tiling.inputs),
            **dot_options(chip, tiling.warps, tiling.stages),
        )
    if partials is not None:
        launch(
            finish_kernel,
            (rows, _tiles(call.result_widths, _FINISH_COLUMNS)),
            *(partials, *ending, rows, len(partials)),
            *(widths, starts, MAX_SPLITS if len(partials) > 1 else 1, call.activation, _FINISH_COLUMNS),
        )
    return list(outs)


def _by_layer(call: Projection, tensors: Sequence[Any]) -> tuple[Tensor, ...]:
    """A merged gate and up count as two layers."""
    whole = tuple(tensor.contiguous() for tensor in tensors)
    return whole[0].chunk(2, dim=-1) if call.activation is not None and len(whole) == 1 else whole


def _tiles(widths: Sequence[int], tile: int) -> int:
    return sum(ceil_div(width, tile) for width in widths)
