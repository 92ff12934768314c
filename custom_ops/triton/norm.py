"""The RMS norm, alone and as a part of other kernels."""

import triton
import triton.language as tl
from torch import Tensor

from accelerate_awq.custom_ops.runtime.chips import Chip
from accelerate_awq.custom_ops.triton.launching import aligned, launch, overlap_options
from accelerate_awq.custom_ops.triton.overlap import await_inputs
from accelerate_awq.custom_ops.triton.row_wise import Rowwise


@triton.jit
def inverse_rms(x: tl.tensor, eps: float, width: int, BLOCK: tl.constexpr) -> tl.tensor:
    squares = tl.zeros((BLOCK,), tl.float32)
    for first in range(0, width, BLOCK):
        channel = first + tl.arange(0, BLOCK)
        values = tl.load(x + channel, channel < width, other=0).to(tl.float32)
        squares += values * values
    return tl.rsqrt(tl.sum(squares) / width + eps)


@triton.jit
def norm_kernel(
    x: tl.tensor,
    norm_weight: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    eps: float,
    offset: float,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    await_inputs(OVERLAPS)
    channel = tl.arange(0, BLOCK)
    at, inside = tl.program_id(0).to(tl.int64) * WIDTH + channel, channel < WIDTH
    values = tl.load(x + at, inside, other=0).to(tl.float32)
    values *= tl.rsqrt(tl.sum(values * values) / WIDTH + eps)
    values *= tl.load(norm_weight + channel, inside, other=0).to(tl.float32) + offset
    if residual is not None:
        values += tl.load(residual + at, inside, other=0).to(tl.float32)
    tl.store(out + at, values, inside)


def rms_norm(x: Tensor, weight: Tensor, eps: float, offset: float, residual: Tensor | None, chip: Chip) -> Tensor:
    width, out = x.shape[-1], x.new_empty(x.shape)
    if weight.shape != (width,) or (residual is not None and residual.shape != x.shape):
        raise RuntimeError(f"an input of shape {list(x.shape)} does not fit the norm's weight or the residual")
    block = triton.next_power_of_2(width)
    tensors = aligned(x), aligned(weight), None if residual is None else aligned(residual), out
    options = {"num_warps": min(8, block // 512 or 1)} | overlap_options(chip)
    launch(norm_kernel, (x.numel() // width,), *tensors, eps, offset, width, block, **options)
    return out


KERNELS = [Rowwise(rms_norm, "width {}", lambda x, *_: (x.shape[-1],))]
