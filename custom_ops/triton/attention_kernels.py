"""One token's attention over the used part of a cache, split along the sequence.

The new token's key and value go into the softmax from registers, so no block reads the slot that another one writes.
"""

import triton
import triton.language as tl

from accelerate_awq.custom_ops.triton.rotary import rotated_heads

_NOTHING = tl.constexpr(-1e30)  # a peak before any score; unlike infinity it can be subtracted from itself


@triton.jit
def _capped(scores: tl.tensor, scale: float, SOFTCAP: tl.constexpr) -> tl.tensor:
    scores *= scale
    if SOFTCAP != 0:
        scores = SOFTCAP * (2 * tl.sigmoid(scores * (2 / SOFTCAP)) - 1)
    return scores


@triton.jit
def _located(entries: tl.tensor, slot: tl.tensor, capacity: int, PAGED: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Where slots with these entries in the mask lie in the cache, and whether they are visible."""
    if PAGED:
        place, visible = entries, (entries >= 0) & (entries < capacity)
    else:
        place, visible = slot, entries != 0
    return place, visible


@triton.jit(do_not_specialize=["slots", "capacity", "mask_row", "angle_row"])
def attend_kernel(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    mask: tl.tensor,
    position: tl.tensor,
    out: tl.tensor,
    stats: tl.tensor,
    slots: int,
    capacity: int,
    mask_row: int,
    angle_row: int,
    eps: float,
    offset: float,
    scale: float,
    SOFTCAP: tl.constexpr,
    ONE_CACHE: tl.constexpr,
    PAGED: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    SHARING: tl.constexpr,
    WIDTH: tl.constexpr,
    HALF: tl.constexpr,
    SPLITS: tl.constexpr,
    DOT_TYPE: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_S: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """The grid is key heads of all rows, blocks of the query heads that share one, and splits.

    Splits take turns at blocks of slots, so padding and sliding windows leave each the same amount to read.
    With one split `out` is the result. With more it is `[heads, SPLITS, WIDTH]`, and `stats` has each peak and total.
    """
    pair, split = tl.program_id(0).to(tl.int64), tl.program_id(2)
    row = pair // KEY_HEADS
    sharer = (tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H))[:, None]
    head, channel = pair * SHARING + sharer, tl.arange(0, BLOCK_D)[None, :]
    is_head, is_channel = sharer < SHARING, channel < WIDTH
    keys += (pair % KEY_HEADS if ONE_CACHE else pair) * capacity * WIDTH
    values += (pair % KEY_HEADS if ONE_CACHE else pair) * capacity * WIDTH
    mask += row * mask_row
    if cos is not None:
        cos += row * angle_row
        sin += row * angle_row
    queries = rotated_heads(query + head * WIDTH, is_head, query_norm, eps, offset, cos, sin, WIDTH, HALF, BLOCK_D)
    newest = tl.maximum(tl.minimum(tl.load(position), slots - 1), 0).to(tl.int32)

    peak = tl.full((BLOCK_H, 1), _NOTHING, tl.float32)
    total = tl.zeros((BLOCK_H, 1), tl.float32)
    mixed = tl.zeros((BLOCK_H, BLOCK_D), tl.float32)
    stop = newest + 1
    if key is not None:
        stop = newest
        one = tl.zeros((1, 1), tl.int32)
        new_key = rotated_heads(
            key + pair * WIDTH + one, one == 0, key_norm, eps, offset, cos, sin, WIDTH, HALF, BLOCK_D
        )
        new_key = new_key.to(keys.dtype.element_ty)
        new_value = tl.load(value + pair * WIDTH + channel, is_channel, other=0)
        new_place, is_visible = _located(tl.load(mask + newest), newest, capacity, PAGED)
        counts = (split == 0) & is_visible
        writes = is_channel & (counts if PAGED else split == 0) & (tl.program_id(1) == 0)
        tl.store(keys + new_place * WIDTH + channel, new_key, writes)
        tl.store(values + new_place * WIDTH + channel, new_value, writes)
        score = _capped(tl.sum(queries * new_key.to(tl.float32), 1, keep_dims=True), scale, SOFTCAP)
        peak = tl.where(counts, score, peak)
        total += tl.where(counts, 1.0, 0.0)
        mixed += tl.where(counts, new_value.to(tl.float32), 0.0)

    for first in range(split * BLOCK_S, stop, SPLITS * BLOCK_S):
        slot = first + tl.arange(0, BLOCK_S)
        place, visible = _located(tl.load(mask + slot, slot < stop, other=-1 if PAGED else 0), slot, capacity, PAGED)
        at, wanted = place[:, None] * WIDTH + channel, visible[:, None] & is_channel
        old_keys, old_values = tl.load(keys + at, wanted, other=0), tl.load(values + at, wanted, other=0)
        if BLOCK_H == 1:
            scores = tl.sum(old_keys.to(tl.float32) * queries, 1)[None, :]
        else:
            scores = tl.dot(queries.to(DOT_TYPE), tl.trans(old_keys.to(DOT_TYPE)), input_precision="ieee")
        scores = tl.where(visible[None, :], _capped(scores, scale, SOFTCAP), _NOTHING)
        higher = tl.maximum(peak, tl.max(scores, 1, keep_dims=True))
        weights, fade = tl.where(visible[None, :], tl.exp(scores - higher), 0.0), tl.exp(peak - higher)
        peak = higher
        total = total * fade + tl.sum(weights, 1, keep_dims=True)
        if BLOCK_H == 1:
            mixed = mixed * fade + tl.sum(tl.trans(weights) * old_values.to(tl.float32), 0, keep_dims=True)
        else:
            mixed = tl.dot(weights.to(DOT_TYPE), old_values.to(DOT_TYPE), mixed * fade, input_precision="ieee")

    part = head * SPLITS + split
    if SPLITS == 1:
        mixed /= tl.where(total > 0, total, 1.0)
    else:
        tl.store(stats + 2 * part, peak, is_head)
        tl.store(stats + 2 * part + 1, total, is_head)
    tl.store(out + part * WIDTH + channel, mixed, is_head & is_channel)


@triton.jit
def combine_kernel(
    parts: tl.tensor, stats: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, SPLITS: tl.constexpr, BLOCK_D: tl.constexpr
) -> None:
    head, channel = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_D)
    part = head * SPLITS + tl.arange(0, SPLITS)
    peaks = tl.load(stats + 2 * part)
    shares = tl.exp(peaks - tl.max(peaks))
    total = tl.sum(shares * tl.load(stats + 2 * part + 1))
    mixed = tl.load(parts + part[:, None] * WIDTH + channel[None, :], channel[None, :] < WIDTH, other=0)
    mixed = tl.sum(mixed * shares[:, None], 0) / tl.where(total > 0, total, 1.0)
    tl.store(out + head * WIDTH + channel, mixed, channel < WIDTH)
