"""Reading and writing the rounded KV cache that `ops/rounded_cache.py` defines. A pointer is to one head's words."""

import triton
import triton.language as tl

from accelerate_awq.custom_ops.ops import rounded_cache

_RUN = tl.constexpr(rounded_cache.RUN)
_SLOTS = tl.constexpr(rounded_cache.SLOTS)
_MEAN_SPAN = tl.constexpr(rounded_cache.MEAN_SPAN)
_NORMALIZER = tl.constexpr(rounded_cache.RUN**-0.5)
_UPPER_HALF = tl.constexpr(-(1 << 16))


@triton.jit
def _butterflies(heads: tl.tensor, STRIDE: tl.constexpr) -> tl.tensor:
    pairs = tl.reshape(heads, (heads.shape[0], heads.shape[1] // (2 * STRIDE), 2, STRIDE))
    total = tl.sum(pairs, 2, keep_dims=True)
    is_first = tl.arange(0, 2)[None, None, :, None] == 0
    return tl.reshape(tl.where(is_first, total, total - 2 * pairs), heads.shape)


@triton.jit
def hadamard(heads: tl.tensor) -> tl.tensor:
    """Of float32 `[rows, channels]`."""
    for stage in tl.static_range(5):
        heads = _butterflies(heads, 16 >> stage)
    return heads * _NORMALIZER


@triton.jit
def key_mean(
    key_means: tl.tensor,
    kv_head: tl.tensor,
    position: tl.tensor,
    mean_spans: int,
    is_head: tl.tensor,
    HEAD_DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> tl.tensor:
    channel = tl.arange(0, BLOCK_D)[None, :]
    span = tl.minimum(tl.maximum(position, 0) // _MEAN_SPAN, mean_spans - 1)
    at = (kv_head * mean_spans + span) * HEAD_DIM + channel
    return tl.load(key_means + at, is_head & (channel < HEAD_DIM), other=0).to(tl.float32)


@triton.jit
def _places(
    slot: tl.tensor, IS_KEY: tl.constexpr, BITS: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_D: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Where the codes and the grids of `slot` `[rows, 1]` lie, each with which of the padded columns exist."""
    CODE_WORDS: tl.constexpr = HEAD_DIM * BITS // 32
    GRIDS: tl.constexpr = HEAD_DIM // _RUN if BITS == 4 else 1
    word = tl.arange(0, BLOCK_D * BITS // 32)[None, :]
    grid = tl.arange(0, BLOCK_D // _RUN if BITS == 4 else 1)[None, :]
    lane = slot % _SLOTS
    block_start = (slot // _SLOTS).to(tl.int64) * (_SLOTS * (CODE_WORDS + GRIDS))
    codes_at = block_start + (word * _SLOTS + lane if IS_KEY else lane * CODE_WORDS + word)
    return codes_at, word < CODE_WORDS, block_start + ((CODE_WORDS + grid) * _SLOTS + lane), grid < GRIDS


@triton.jit
def load_rounded(
    cache: tl.tensor,
    slot: tl.tensor,
    wanted: tl.tensor,
    IS_KEY: tl.constexpr,
    BITS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> tl.tensor:
    """Float32 `[rows, BLOCK_D]`, still rotated, from `slot` `[rows, 1]`. A row that is not `wanted` is zero."""
    ROWS: tl.constexpr = slot.shape[0]
    codes_at, is_word, grids_at, is_grid = _places(slot, IS_KEY, BITS, HEAD_DIM, BLOCK_D)
    words = tl.load(cache + codes_at, wanted & is_word, other=0)
    grids = tl.load(cache + grids_at, wanted & is_grid, other=0)
    if BITS == 4:
        runs = tl.reshape(words, (ROWS, BLOCK_D // _RUN, 1, 4))
        words = tl.reshape(runs >> 4 * tl.arange(0, 2)[None, None, :, None], (ROWS, BLOCK_D // 4))
    codes = words[:, :, None] >> 8 * tl.arange(0, 4)[None, None, :] & (1 << BITS) - 1
    groups = tl.reshape(codes, (ROWS, grids.shape[1], BLOCK_D // grids.shape[1])).to(tl.float32)
    scale, offset = (grids << 16).to(tl.float32, bitcast=True), (grids & _UPPER_HALF).to(tl.float32, bitcast=True)
    return tl.reshape(groups * scale[:, :, None] + offset[:, :, None], (ROWS, BLOCK_D))


@triton.jit
def _nearest_bfloat16(x: tl.tensor) -> tl.tensor:
    return (x.to(tl.int32, bitcast=True) + 0x8000 & _UPPER_HALF).to(tl.float32, bitcast=True)


@triton.jit
def store_rounded(
    cache: tl.tensor,
    slot: tl.tensor,
    heads: tl.tensor,
    wanted: tl.tensor,
    IS_KEY: tl.constexpr,
    BITS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
) -> None:
    """Round float32 `heads` `[rows, BLOCK_D]`, which are already rotated, into `slot` `[rows, 1]`."""
    ROWS: tl.constexpr = heads.shape[0]
    BLOCK_D: tl.constexpr = heads.shape[1]
    GROUP: tl.constexpr = _RUN if BITS == 4 else BLOCK_D
    TOP: tl.constexpr = (1 << BITS) - 1
    groups = tl.reshape(heads, (ROWS, BLOCK_D // GROUP, GROUP))
    channel = tl.arange(0, GROUP)[None, None, :]
    offset = _nearest_bfloat16(tl.min(tl.where(channel < HEAD_DIM, groups, float("inf")), 2))
    scale = _nearest_bfloat16((tl.max(tl.where(channel < HEAD_DIM, groups, -float("inf")), 2) - offset) / TOP)
    steps = (groups - offset[:, :, None]) / tl.where(scale != 0, scale, 1.0)[:, :, None] + 0.5
    codes = tl.minimum(tl.maximum(steps, 0.0), TOP).to(tl.int32) << channel % 4 * 8
    if BITS == 4:
        codes = tl.sum(tl.reshape(codes << channel // 16 * 4, (ROWS, BLOCK_D // _RUN, 2, 16)), 2)
    words = tl.sum(tl.reshape(codes, (ROWS, BLOCK_D * BITS // 32, 4)), 2)
    grids = offset.to(tl.int32, bitcast=True) | (scale.to(tl.int32, bitcast=True) >> 16 & 0xFFFF)
    codes_at, is_word, grids_at, is_grid = _places(slot, IS_KEY, BITS, HEAD_DIM, BLOCK_D)
    tl.store(cache + codes_at, words, wanted & is_word)
    tl.store(cache + grids_at, grids, wanted & is_grid)
