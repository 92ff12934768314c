"""`x @ W.T` for the "rows" layout: one kernel for few rows, one for many. Sums are in float32, with no atomics."""

import math

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from accelerate_awq.custom_ops.layouts import ROWS
from accelerate_awq.custom_ops.packing import ceil_div, round_up
from accelerate_awq.custom_ops.triton.launching import on_device_of

FEW_ROWS = 4


@triton.jit
def few_rows_kernel(
    x: tl.tensor,
    words: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    inputs: int,
    outputs: int,
    GROUP: tl.constexpr,
    CHUNK: tl.constexpr,
    CHUNKS: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """One row and `BLOCK_N` outputs. Each step takes `CHUNKS` runs of `CHUNK` inputs, and a run has one scale."""
    row = tl.program_id(0)
    column = (tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N))[None, None, :]
    total = tl.zeros((CHUNKS, CHUNK // 8, BLOCK_N), tl.float32)
    for first in range(0, inputs, CHUNKS * CHUNK):
        start = (first + tl.arange(0, CHUNKS) * CHUNK)[:, None, None]
        k = start + tl.arange(0, CHUNK // 8)[None, :, None] * 8
        inside = (start < inputs) & (column < outputs)
        packed = tl.load(words + k // 8 * outputs + column, inside, other=0)
        dot = tl.zeros_like(total)
        x_sum = tl.zeros((CHUNKS, CHUNK // 8, 1), tl.float32)
        for nibble in tl.static_range(8):
            value = tl.load(x + row * inputs + k + nibble, start < inputs, other=0).to(tl.float32)
            dot += ((packed >> 4 * nibble) & 15).to(tl.float32) * value
            x_sum += value
        at = start // GROUP * outputs + column
        zero = tl.load(zeros + at, inside, other=0).to(tl.float32)
        total += (dot - zero * x_sum) * tl.load(scales + at, inside, other=0).to(tl.float32)
    result = tl.sum(tl.sum(total, 1, keep_dims=True), 0, keep_dims=True)
    if bias is not None:
        result += tl.load(bias + column, column < outputs).to(tl.float32)
    tl.store(out + row * outputs + column, result, column < outputs)


@triton.jit
def many_rows_kernel(
    x: tl.tensor,
    words: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    rows: int,
    inputs: int,
    outputs: int,
    GROUP: tl.constexpr,
    DOT_TYPE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """`code - zero` is exact in 16 bits, so the scale is applied after the dot and no weight is ever rounded."""
    row = (tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M))[:, None]
    column = (tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N))[None, :]
    inside = column < outputs
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for first in range(0, inputs, BLOCK_K):
        values = tl.load(x + row * inputs + first + tl.arange(0, BLOCK_K)[None, :], row < rows, other=0)
        packed = tl.load(words + (first // 8 + tl.arange(0, BLOCK_K // 8))[:, None] * outputs + column, inside, other=0)
        codes = (packed[:, None, :] >> (tl.arange(0, 8) * 4)[None, :, None]) & 15
        at = first // GROUP * outputs + column
        steps = tl.reshape(codes, (BLOCK_K, BLOCK_N)) - tl.load(zeros + at, inside, other=0).to(tl.int32)
        dot = tl.dot(values.to(DOT_TYPE), steps.to(DOT_TYPE), input_precision="ieee")
        total += dot * tl.load(scales + at, inside, other=0).to(tl.float32)
    if bias is not None:
        total += tl.load(bias + column, inside).to(tl.float32)
    tl.store(out + row * outputs + column, total, (row < rows) & inside)


def _dot_type(dtype: torch.dtype) -> tl.dtype:
    if dtype == torch.bfloat16 and not triton.knobs.runtime.interpret:  # the interpreter cannot compute in bfloat16
        return tl.bfloat16
    return tl.float16 if dtype == torch.float16 else tl.float32


def awq_matmul(
    x: Tensor,
    words: Tensor,
    scales: Tensor,
    zeros: Tensor,
    bias: Tensor | None,
    layout: str,
    group_size: int,
    out_features: int,
) -> Tensor:
    groups, group = len(scales), round_up(group_size, ROWS.group_multiple)
    if x.shape[-1] != groups * group_size:
        raise RuntimeError(f"an input of {x.shape[-1]} features does not fit a weight with {groups * group_size}")
    out = x.new_empty((*x.shape[:-1], out_features))
    if group != group_size:
        x = F.pad(x.unflatten(-1, (groups, group_size)), (0, group - group_size))
    inputs, rows = groups * group, out.numel() // out_features
    tensors = (x.contiguous(), words, scales, zeros, bias, out)
    chunk = math.gcd(group, 128)
    with on_device_of(x):
        if rows > FEW_ROWS:
            block_m = 16 if rows <= 16 else 64
            many_rows_kernel[ceil_div(rows, block_m), ceil_div(out_features, 64)](
                *tensors, rows, inputs, out_features, group, _dot_type(x.dtype), block_m, 64, min(chunk, 64)
            )
        elif rows:
            few_rows_kernel[rows, ceil_div(out_features, 32)](
                *tensors, inputs, out_features, group, chunk, 512 // chunk, 32
            )
    return out
