"""The four ops that multiply by 4-bit weights, as one job, and the launches that carry it out."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from accelerate_awq.custom_ops.chips import Chip
from accelerate_awq.custom_ops.layouts import ROWS
from accelerate_awq.custom_ops.packing import ceil_div, round_up
from accelerate_awq.custom_ops.triton.launching import aligned, dot_options, dot_type, launch
from accelerate_awq.custom_ops.triton.norm import rms_norm
from accelerate_awq.custom_ops.triton.projection_kernels import dequantize_kernel, finish_kernel, project_kernel

_FINISH_COLUMNS = 512


class Job(NamedTuple):
    """The arguments of `norm_gated`, and a residual."""

    x: Tensor
    gain: Tensor | None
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
    def of(op: str, args: Sequence[Any]) -> "Job":
        if op in ("norm_linears", "norm_gated"):
            return Job(*args)
        words, scales, zeros, bias, layout, group_size, width = args[-7:]
        residual = args[1] if op == "linear_residual" else None
        layer = [words], [scales], [zeros], [bias]
        return Job(args[0], None, 0.0, 0.0, *layer, layout, group_size, [width], None, residual)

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
    splits: int = 1  # of the inputs, between blocks
    warps: int = 4
    stages: int = 1

    def __str__(self) -> str:
        if self.kind == "dequantize":
            return self.kind
        splits = f", split {self.splits}" * (self.splits > 1)
        return f"{self.kind} {self.rows}x{self.outputs}x{self.inputs}, {self.warps} warps{splits}"


def check_shapes(job: Job) -> None:
    """The kernels trust these, and a wrong one would read outside a tensor."""
    groups = len(job.scales[0])
    if job.x.shape[-1] != groups * job.group_size:
        raise RuntimeError(
            f"an input of {job.x.shape[-1]} features does not fit a weight with {groups * job.group_size}"
        )
    expected: list[tuple[Tensor | None, tuple[int, ...]]] = [
        (job.gain, job.x.shape[-1:]),
        (job.residual, (*job.x.shape[:-1], job.widths[0])),
    ]
    for *tensors, width in zip(job.words, job.scales, job.zeros, job.biases, job.widths, strict=True):
        expected += zip(tensors, [(job.inputs // 8, width), (groups, width), (groups, width), (width,)], strict=True)
    for tensor, shape in expected:
        if tensor is not None and (tensor.shape != shape or tensor.device != job.x.device):
            found = f"a tensor of shape {list(tensor.shape)} on {tensor.device}"
            raise RuntimeError(f"{found} does not fit: expected {list(shape)} on {job.x.device}")


def project(job: Job, tiling: Tiling, chip: Chip) -> list[Tensor]:
    check_shapes(job)
    x, gain, rows = job.x, job.gain, job.rows
    outs = tuple(x.new_empty((*x.shape[:-1], width)) for width in job.result_widths)
    if rows == 0:
        return list(outs)
    if gain is not None and (tiling.kind != "gemv" or job.group != job.group_size):
        x, gain = rms_norm(x, gain, job.eps, job.offset, None), None
    if job.group != job.group_size:
        x = F.pad(x.unflatten(-1, (-1, job.group_size)), (0, job.group - job.group_size))
    x = aligned(x).view(rows, job.inputs)

    words, scales, zeros = (_by_layer(job, tensors) for tensors in (job.words, job.scales, job.zeros))
    biases = None if job.biases[0] is None else _by_layer(job, job.biases)
    widths = tuple(tensor.shape[1] for tensor in words)
    strides = tuple(job.widths) * (len(widths) // len(job.widths))
    starts = tuple(accumulate(widths, initial=0))
    ending = (biases, None if job.residual is None else aligned(job.residual), outs)

    if tiling.kind == "dequantize":
        dense = x.new_empty((starts[-1], job.inputs))
        launch(
            dequantize_kernel,
            (job.inputs // tiling.inputs, _tiles(widths, tiling.outputs)),
            *(dense, words, scales, zeros, job.inputs, job.group, strides, widths, starts),
            *(dot_type(x.dtype), tiling.outputs, tiling.inputs),
            num_warps=tiling.warps,
        )
        if len(widths) == 1 and job.residual is None:
            bias = None if biases is None else biases[0].to(x.dtype)
            return [F.linear(x, dense, bias).view(outs[0].shape)]
        partials: Tensor | None = F.linear(x, dense)[None]
    else:
        span = round_up(ceil_div(job.inputs, tiling.splits), tiling.inputs)
        splits = ceil_div(job.inputs, span)
        partials = x.new_empty((splits, rows, starts[-1]), dtype=torch.float32) if splits > 1 else None
        grid = (ceil_div(rows, tiling.rows), _tiles(job.result_widths, tiling.outputs), splits)
        launch(
            project_kernel,
            grid,
            *(x, None if gain is None else aligned(gain), words, scales, zeros),
            *(*ending, partials, rows, job.eps, job.offset, job.inputs, job.group, span, strides, widths, starts),
            *(job.activation, dot_type(x.dtype), chip.backend == "cuda", tiling.rows, tiling.outputs, tiling.inputs),
            **dot_options(chip, tiling.warps, tiling.stages),
        )
    if partials is not None:
        launch(
            finish_kernel,
            (rows, _tiles(job.result_widths, _FINISH_COLUMNS)),
            *(partials, *ending, rows),
            *(widths, starts, len(partials), job.activation, _FINISH_COLUMNS),
        )
    return list(outs)


def _by_layer(job: Job, tensors: Sequence[Any]) -> tuple[Tensor, ...]:
    """A merged gate and up count as two layers."""
    whole = tuple(tensor.contiguous() for tensor in tensors)
    return whole[0].chunk(2, dim=-1) if job.activation is not None and len(whole) == 1 else whole


def _tiles(widths: Sequence[int], tile: int) -> int:
    return sum(ceil_div(width, tile) for width in widths)
