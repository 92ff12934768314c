"""The rotary embedding of queries and keys in one launch, and as a part of attention."""

import triton
import triton.language as tl
from torch import Tensor

from accelerate_awq.custom_ops.runtime.chips import Chip
from accelerate_awq.custom_ops.triton.launching import aligned, launch, overlap_options
from accelerate_awq.custom_ops.triton.overlap import await_inputs
from accelerate_awq.custom_ops.triton.row_wise import Rowwise
from accelerate_awq.custom_ops.weights.packing import ceil_div

_HEADS_IN_BLOCK = 8


@triton.jit
def rotated_heads(
    heads: tl.tensor,
    is_head: tl.tensor,
    norm_weight: tl.tensor,
    eps: float,
    offset: float,
    cos: tl.tensor,
    sin: tl.tensor,
    HEAD_DIM: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> tl.tensor:
    """The heads that start at `heads` `[H, 1]`, in float32, after their optional norm and optional rotary."""
    channel = tl.arange(0, BLOCK_D)[None, :]
    own = tl.load(heads + channel, is_head & (channel < HEAD_DIM), other=0).to(tl.float32)
    if norm_weight is not None:
        factor = tl.rsqrt(tl.sum(own * own, 1, keep_dims=True) / HEAD_DIM + eps)
        own *= factor * (tl.load(norm_weight + channel, channel < HEAD_DIM, other=0).to(tl.float32) + offset)
    if cos is not None:
        turning = channel < 2 * HALF
        partner = (channel + HALF) % (2 * HALF)
        other = tl.load(heads + partner, is_head & turning, other=0).to(tl.float32)
        if norm_weight is not None:
            other *= factor * (tl.load(norm_weight + partner, turning, other=0).to(tl.float32) + offset)
        own *= tl.where(turning, tl.load(cos + channel, turning, other=0).to(tl.float32), 1.0)
        own += tl.where(channel < HALF, -other, other) * tl.load(sin + channel, turning, other=0).to(tl.float32)
    return own


@triton.jit(do_not_specialize=["tokens", "angle_rows"])
def rotary_kernel(
    cos: tl.tensor,
    sin: tl.tensor,
    sources: tl.tuple,
    targets: tl.tuple,
    tokens: int,
    angle_rows: int,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_D: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    """One token's block of query heads and of key heads, from `[B, T, heads, D]` to `[B, heads, T, D]`."""
    await_inputs(OVERLAPS)
    index = tl.program_id(0).to(tl.int64)
    row, token = index // tokens, index % tokens
    angles = (row % angle_rows * tokens + token) * 2 * HALF
    head = (tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H))[:, None]
    channel = tl.arange(0, BLOCK_D)[None, :]
    for side in tl.static_range(2):
        source, is_head = sources[side] + (index * HEADS[side] + head) * HEAD_DIM, head < HEADS[side]
        turned = rotated_heads(source, is_head, None, 0.0, 0.0, cos + angles, sin + angles, HEAD_DIM, HALF, BLOCK_D)
        target = targets[side] + ((row * HEADS[side] + head) * tokens + token) * HEAD_DIM
        tl.store(target + channel, turned, is_head & (channel < HEAD_DIM))


def rotary(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, chip: Chip) -> tuple[Tensor, Tensor]:
    batch, _, tokens, width = query.shape
    heads, rotated = (query.shape[1], key.shape[1]), cos.shape[-1]
    fits = key.shape == (batch, heads[1], tokens, width) and rotated <= width and cos.shape == sin.shape
    if not fits or cos.shape not in ((batch, tokens, rotated), (1, tokens, rotated)):
        raise RuntimeError(f"the shapes {[list(tensor.shape) for tensor in (query, key, cos, sin)]} do not fit")
    # Projections leave the heads of a token side by side, so this copies nothing.
    sources = aligned(query.transpose(1, 2)), aligned(key.transpose(1, 2))
    results = query.new_empty(query.shape), key.new_empty(key.shape)
    launch(
        *(rotary_kernel, (batch * tokens, ceil_div(max(heads), _HEADS_IN_BLOCK)), aligned(cos), aligned(sin)),
        *(sources, results, tokens, len(cos), heads, width, rotated // 2),
        *(_HEADS_IN_BLOCK, triton.next_power_of_2(width)),
        **overlap_options(chip),
    )
    return results


KERNELS = [Rowwise(rotary, "{}/{} heads of {}", lambda q, k, cos, _: (q.shape[1], *k.shape[1::2], cos.shape[-1]))]
