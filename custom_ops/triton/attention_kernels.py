"""Attention over a paged KV cache, for any mix of decoding rows and prompts, with an online softmax.

When decoding, the new token's key and value go into the softmax from registers, so no block reads a slot that another
one writes. Those of a rounded cache are written by a launch of their own, and read back like all others.
"""

import triton
import triton.language as tl

from accelerate_awq.custom_ops.triton.overlap import await_inputs
from accelerate_awq.custom_ops.triton.rotary import rotated_heads
from accelerate_awq.custom_ops.triton.rounded_cache import hadamard, key_mean, load_rounded, store_rounded

NO_PEAK = tl.constexpr(-1e30)  # a peak before any score; unlike infinity it can be subtracted from itself


@triton.jit
def _capped(scores: tl.tensor, scale: float, SOFTCAP: tl.constexpr) -> tl.tensor:
    scores *= scale
    if SOFTCAP != 0:
        scores = SOFTCAP * (2 * tl.sigmoid(scores * (2 / SOFTCAP)) - 1)
    return scores


@triton.jit
def _first_visible(position: tl.tensor, SLIDING_WINDOW: tl.constexpr, CHUNK_SIZE: tl.constexpr) -> tl.tensor:
    first = position * 0
    if SLIDING_WINDOW > 0:
        first = tl.maximum(position - (SLIDING_WINDOW - 1), first)
    if CHUNK_SIZE > 0:
        first = tl.maximum(position // CHUNK_SIZE * CHUNK_SIZE, first)
    return first


@triton.jit
def _find_seq(query_start_loc: tl.tensor, num_seqs: int, GQA_GROUP: tl.constexpr, BLOCK_M: tl.constexpr) -> tl.tensor:
    """Sequence `s` owns the blocks from `query_start_loc[s] * GQA_GROUP // BLOCK_M + s` on, which always suffice."""
    low = tl.program_id(0) * 0
    high = low + num_seqs
    while high - low > 1:
        middle = (low + high) // 2
        is_reached = tl.load(query_start_loc + middle) * GQA_GROUP // BLOCK_M + middle <= tl.program_id(0)
        low, high = tl.where(is_reached, middle, low), tl.where(is_reached, high, middle)
    return low


@triton.jit
def rows_of_block(
    query_start_loc: tl.tensor, num_seqs: int, IS_DECODE: tl.constexpr, GQA_GROUP: tl.constexpr, BLOCK_M: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The block's sequence, that one's first token and number of tokens, and the block's first row among its rows."""
    if IS_DECODE:
        seq = tl.program_id(0) // tl.cdiv(GQA_GROUP, BLOCK_M)
        first_row, first_token, count = tl.program_id(0) % tl.cdiv(GQA_GROUP, BLOCK_M) * BLOCK_M, seq, 1
    else:
        seq = _find_seq(query_start_loc, num_seqs, GQA_GROUP, BLOCK_M)
        first_token = tl.load(query_start_loc + seq)
        count = tl.load(query_start_loc + seq + 1) - first_token
        first_row = (tl.program_id(0) - (first_token * GQA_GROUP // BLOCK_M + seq)) * BLOCK_M
    return seq, first_token, count, first_row


@triton.jit
def _seq_of_token(query_start_loc: tl.tensor, num_seqs: int) -> tl.tensor:
    low = tl.program_id(0) * 0
    high = low + num_seqs
    while high - low > 1:
        middle = (low + high) // 2
        is_reached = tl.load(query_start_loc + middle) <= tl.program_id(0)
        low, high = tl.where(is_reached, middle, low), tl.where(is_reached, high, middle)
    return low


@triton.jit(do_not_specialize=["num_slots"])
def store_kernel(
    key_cache: tl.tensor,
    value_cache: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    key_norm: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    slot_mapping: tl.tensor,
    num_slots: int,
    eps: float,
    offset: float,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_D: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    await_inputs(OVERLAPS)
    token, channel = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_D)[None, :]
    head = (tl.program_id(1).to(tl.int64) * BLOCK_H + tl.arange(0, BLOCK_H))[:, None]
    slot, source, is_head = tl.load(slot_mapping + token), (token * KV_HEADS + head) * HEAD_DIM, head < KV_HEADS
    if cos is not None:
        cos += token * 2 * HALF
        sin += token * 2 * HALF
    keys = rotated_heads(key + source, is_head, key_norm, eps, offset, cos, sin, HEAD_DIM, HALF, BLOCK_D)
    target = (head * num_slots + slot) * HEAD_DIM + channel
    writes = is_head & (channel < HEAD_DIM) & (slot >= 0) & (slot < num_slots)
    tl.store(key_cache + target, keys, writes)
    tl.store(value_cache + target, tl.load(value + source + channel, writes, other=0), writes)


@triton.jit(do_not_specialize=["num_slots", "num_seqs", "mean_spans"])
def store_rounded_kernel(
    key_cache: tl.tensor,
    value_cache: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    key_norm: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    key_gains: tl.tensor,
    key_means: tl.tensor,
    slot_mapping: tl.tensor,
    seq_lens: tl.tensor,
    query_start_loc: tl.tensor,
    num_slots: int,
    num_seqs: int,
    mean_spans: int,
    eps: float,
    offset: float,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    HALF: tl.constexpr,
    BITS: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_D: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    await_inputs(OVERLAPS)
    token, channel = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_D)[None, :]
    seq = _seq_of_token(query_start_loc, num_seqs)
    position = tl.load(seq_lens + seq) - (tl.load(query_start_loc + seq + 1) - tl.program_id(0))
    head = (tl.program_id(1).to(tl.int64) * BLOCK_H + tl.arange(0, BLOCK_H))[:, None]
    slot, source, is_head = tl.load(slot_mapping + token), (token * KV_HEADS + head) * HEAD_DIM, head < KV_HEADS
    if cos is not None:
        cos += token * 2 * HALF
        sin += token * 2 * HALF
    is_channel = is_head & (channel < HEAD_DIM)
    keys = rotated_heads(key + source, is_head, key_norm, eps, offset, cos, sin, HEAD_DIM, HALF, BLOCK_D)
    keys = hadamard(keys * tl.load(key_gains + head * HEAD_DIM + channel, is_channel, other=0).to(tl.float32))
    keys -= key_mean(key_means, head, position, mean_spans, is_head, HEAD_DIM, BLOCK_D)
    values = hadamard(tl.load(value + source + channel, is_channel, other=0).to(tl.float32))
    target, writes = head * num_slots + slot, is_head & (slot >= 0) & (slot < num_slots)
    store_rounded(key_cache, target, keys, writes, True, BITS, HEAD_DIM)
    store_rounded(value_cache, target, values, writes, False, BITS, HEAD_DIM)


@triton.jit(do_not_specialize=["num_slots", "num_seqs", "table_width", "mean_spans"])
def attend_kernel(
    key_cache: tl.tensor,
    value_cache: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    sinks: tl.tensor,
    slot_mapping: tl.tensor,
    block_table: tl.tensor,
    seq_lens: tl.tensor,
    query_start_loc: tl.tensor,
    last_visible: tl.tensor,
    key_gains: tl.tensor,
    key_means: tl.tensor,
    out: tl.tensor,
    stats: tl.tensor,
    num_slots: int,
    num_seqs: int,
    table_width: int,
    mean_spans: int,
    eps: float,
    offset: float,
    scale: float,
    SOFTCAP: tl.constexpr,
    SLIDING_WINDOW: tl.constexpr,
    CHUNK_SIZE: tl.constexpr,
    IS_DECODE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GQA_GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BITS: tl.constexpr,
    SLOT_WIDTH: tl.constexpr,
    DOT_TYPE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    """A row is one query head of one token. The grid is blocks of a sequence's rows, KV heads, and splits of the keys.

    Splits take turns at tiles of keys, so each has as much to read. With one split `out` is the result. With more it
    is `[tokens * heads, splits, HEAD_DIM]`, and `stats` has each peak and total.
    """
    await_inputs(OVERLAPS)
    kv_head, split = tl.program_id(1).to(tl.int64), tl.program_id(2)
    splits = 1 if stats is None else tl.num_programs(2)
    seq, first_token, count, first_row = rows_of_block(query_start_loc, num_seqs, IS_DECODE, GQA_GROUP, BLOCK_M)
    if not IS_DECODE and first_row >= count * GQA_GROUP:
        return
    cached = tl.minimum(tl.load(seq_lens + seq), table_width * BLOCK_SIZE) - count
    row, channel = (first_row + tl.arange(0, BLOCK_M))[:, None], tl.arange(0, BLOCK_D)[None, :]
    is_row, is_channel = row < count * GQA_GROUP, channel < HEAD_DIM
    head = kv_head * GQA_GROUP + row % GQA_GROUP
    if IS_DECODE:
        token, position = first_token.to(tl.int64), cached
    else:
        within = tl.minimum(row // GQA_GROUP, count - 1)
        token, position = (first_token + within).to(tl.int64), cached + within
    pair = token * (KV_HEADS * GQA_GROUP) + head
    key_cache += kv_head * num_slots * SLOT_WIDTH
    value_cache += kv_head * num_slots * SLOT_WIDTH
    block_table += seq.to(tl.int64) * table_width
    if cos is not None:
        cos += token * 2 * HALF
        sin += token * 2 * HALF
    queries = rotated_heads(query + pair * HEAD_DIM, is_row, query_norm, eps, offset, cos, sin, HEAD_DIM, HALF, BLOCK_D)
    if BITS:
        queries = hadamard(
            queries / tl.load(key_gains + kv_head * HEAD_DIM + channel, is_channel, other=1).to(tl.float32)
        )

    peak = tl.full((BLOCK_M, 1), NO_PEAK, tl.float32)
    total = tl.zeros((BLOCK_M, 1), tl.float32)
    mixed = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
    if sinks is not None:
        peak = tl.where(split == 0, tl.load(sinks + head).to(tl.float32), peak)
        total += tl.where(split == 0, 1.0, 0.0)
    start = _first_visible(cached + first_row // GQA_GROUP, SLIDING_WINDOW, CHUNK_SIZE)
    if IS_DECODE and key is not None:
        stop, one = cached, tl.zeros((1, 1), tl.int32)
        source = (token * KV_HEADS + kv_head) * HEAD_DIM
        new_key = rotated_heads(key + source + one, one == 0, key_norm, eps, offset, cos, sin, HEAD_DIM, HALF, BLOCK_D)
        new_key, new_value = (
            new_key.to(key_cache.dtype.element_ty),
            tl.load(value + source + channel, is_channel, other=0),
        )
        new_slot = tl.load(slot_mapping + token).to(tl.int64)
        writes = is_channel & (split == 0) & (first_row == 0) & (new_slot >= 0) & (new_slot < num_slots)
        tl.store(key_cache + new_slot * HEAD_DIM + channel, new_key, writes)
        tl.store(value_cache + new_slot * HEAD_DIM + channel, new_value, writes)
        score = _capped(tl.sum(queries * new_key.to(tl.float32), 1, keep_dims=True), scale, SOFTCAP)
        higher = tl.where(split == 0, tl.maximum(peak, score), peak)
        weight = tl.where(split == 0, tl.exp(tl.minimum(score - higher, 0.0)), 0.0)
        total = total * tl.exp(peak - higher) + weight
        mixed += weight * new_value.to(tl.float32)
        peak = higher
    elif IS_DECODE or last_visible is None:
        stop, latest = cached + tl.minimum((first_row + BLOCK_M - 1) // GQA_GROUP + 1, count), position
    else:
        latest = tl.minimum(tl.maximum(tl.load(last_visible + token), position), cached + count - 1)
        stop = tl.max(latest) + 1

    for first in range((start // BLOCK_N + split) * BLOCK_N, stop, splits * BLOCK_N):
        column = first + tl.arange(0, BLOCK_N)
        is_used = (column >= start) & (column < stop)
        slot = tl.load(block_table + column // BLOCK_SIZE, is_used, other=0) * BLOCK_SIZE + column % BLOCK_SIZE
        is_slot = (is_used & (slot >= 0) & (slot < num_slots))[:, None]
        if BITS:
            keys = load_rounded(key_cache, slot[:, None], is_slot, True, BITS, HEAD_DIM, BLOCK_D)
            keys += key_mean(key_means, kv_head, first, mean_spans, is_channel, HEAD_DIM, BLOCK_D)
            values = load_rounded(value_cache, slot[:, None], is_slot, False, BITS, HEAD_DIM, BLOCK_D)
        else:
            at, wanted = slot[:, None].to(tl.int64) * HEAD_DIM + channel, is_slot & is_channel
            keys, values = tl.load(key_cache + at, wanted, other=0), tl.load(value_cache + at, wanted, other=0)
        if BLOCK_M == 1:
            scores = tl.sum(keys.to(tl.float32) * queries, 1)[None, :]
        else:
            scores = tl.dot(queries.to(DOT_TYPE), tl.trans(keys.to(DOT_TYPE)), input_precision="ieee")
        if IS_DECODE:
            visible = is_used[None, :]
        else:
            earliest = _first_visible(position, SLIDING_WINDOW, CHUNK_SIZE)
            visible = (column[None, :] >= earliest) & (column[None, :] <= latest)
        scores = tl.where(visible, _capped(scores, scale, SOFTCAP), NO_PEAK)
        higher = tl.maximum(peak, tl.max(scores, 1, keep_dims=True))
        weights, fade = tl.where(visible, tl.exp(scores - higher), 0.0), tl.exp(peak - higher)
        peak = higher
        total = total * fade + tl.sum(weights, 1, keep_dims=True)
        if BLOCK_M == 1:
            mixed = mixed * fade + tl.sum(tl.trans(weights) * values.to(tl.float32), 0, keep_dims=True)
        else:
            mixed = tl.dot(weights.to(DOT_TYPE), values.to(DOT_TYPE), mixed * fade, input_precision="ieee")

    if BITS:
        mixed = hadamard(mixed)
    part = pair * splits + split
    if stats is None:
        mixed /= tl.where(total == 0, 1.0, total)
    else:
        tl.store(stats + 2 * part, peak, is_row)
        tl.store(stats + 2 * part + 1, total, is_row)
    tl.store(out + part * HEAD_DIM + channel, mixed, is_row & is_channel)


@triton.jit(do_not_specialize=["splits"])
def combine_kernel(
    parts: tl.tensor,
    stats: tl.tensor,
    out: tl.tensor,
    splits: int,
    HEAD_DIM: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
    BLOCK_D: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    await_inputs(OVERLAPS)
    head, channel = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_D)
    part, is_part = head * splits + tl.arange(0, MAX_SPLITS), tl.arange(0, MAX_SPLITS) < splits
    peaks = tl.load(stats + 2 * part, is_part, other=NO_PEAK)
    shares = tl.exp(peaks - tl.max(peaks))
    total = tl.sum(shares * tl.load(stats + 2 * part + 1, is_part, other=0))
    inside = is_part[:, None] & (channel[None, :] < HEAD_DIM)
    mixed = tl.load(parts + part[:, None] * HEAD_DIM + channel[None, :], inside, other=0)
    mixed = tl.sum(mixed * shares[:, None], 0) / tl.where(total > 0, total, 1.0)
    tl.store(out + head * HEAD_DIM + channel, mixed, channel < HEAD_DIM)
