"""The rotary embedding of queries and keys in one launch."""

import triton
import triton.language as tl
from torch import Tensor

from accelerate_awq.custom_ops.packing import ceil_div
from accelerate_awq.custom_ops.triton.launching import on_device_of

_HEADS_IN_BLOCK = 8


@triton.jit
def _turn(
    source: tl.tensor,
    head_stride: int,
    target: tl.tensor,
    heads: int,
    tokens: int,
    cos: tl.tensor,
    sin: tl.tensor,
    WIDTH: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    head = (tl.program_id(1).to(tl.int64) * BLOCK_H + tl.arange(0, BLOCK_H))[:, None]
    channel = tl.arange(0, BLOCK_D)[None, :]
    inside, turning = (head < heads) & (channel < WIDTH), channel < 2 * HALF
    partner = tl.where(channel < HALF, channel + HALF, channel - HALF)
    own = tl.load(source + head * head_stride + channel, inside, other=0).to(tl.float32)
    other = tl.load(source + head * head_stride + partner, inside & turning, other=0).to(tl.float32)
    turned = own * tl.where(turning, tl.load(cos + channel, turning, other=0).to(tl.float32), 1.0)
    turned += tl.where(channel < HALF, -other, other) * tl.load(sin + channel, turning, other=0).to(tl.float32)
    tl.store(target + head * tokens * WIDTH + channel, turned, inside)


@triton.jit
def rotary_kernel(
    query: tl.tensor,
    key: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    query_out: tl.tensor,
    key_out: tl.tensor,
    query_row: int,
    query_head: int,
    query_token: int,
    key_row: int,
    key_head: int,
    key_token: int,
    angle_row: int,
    query_heads: int,
    key_heads: int,
    tokens: int,
    WIDTH: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """One token's block of query heads, and its block of key heads. `*_row`, `*_head` and `*_token` are strides."""
    row, token = tl.program_id(0).to(tl.int64) // tokens, tl.program_id(0).to(tl.int64) % tokens
    cos += row * angle_row + token * 2 * HALF
    sin += row * angle_row + token * 2 * HALF
    query += row * query_row + token * query_token
    key += row * key_row + token * key_token
    query_out += (row * query_heads * tokens + token) * WIDTH
    key_out += (row * key_heads * tokens + token) * WIDTH
    _turn(query, query_head, query_out, query_heads, tokens, cos, sin, WIDTH, HALF, BLOCK_H, BLOCK_D)
    _turn(key, key_head, key_out, key_heads, tokens, cos, sin, WIDTH, HALF, BLOCK_H, BLOCK_D)


def rotary(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    query, key = (heads if heads.stride(3) == 1 else heads.contiguous() for heads in (query, key))
    batch, query_heads, tokens, width = query.shape
    results = query.new_empty(query.shape), key.new_empty(key.shape)
    if query.numel():
        with on_device_of(query):
            rotary_kernel[batch * tokens, ceil_div(max(query_heads, key.shape[1]), _HEADS_IN_BLOCK)](
                *(query, key, cos.contiguous(), sin.contiguous(), *results),
                *(*query.stride()[:3], *key.stride()[:3], 0 if len(cos) == 1 else cos[0].numel()),
                *(query_heads, key.shape[1], tokens),
                *(width, cos.shape[-1] // 2, _HEADS_IN_BLOCK, triton.next_power_of_2(width)),
            )
    return results
