"""Attention of absorbed queries over a paged cache of latents, which serve as both keys and values."""

import triton
import triton.language as tl

from accelerate_awq.custom_ops.triton.attention_kernels import NO_PEAK, rows_of_block
from accelerate_awq.custom_ops.triton.overlap import await_inputs


@triton.jit
def _store_row(cache: tl.tensor, rows: tl.tensor, slot: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    token, channel = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    tl.store(cache + slot * WIDTH + channel, tl.load(rows + token * WIDTH + channel, channel < WIDTH), channel < WIDTH)


@triton.jit(do_not_specialize=["num_slots"])
def store_latents_kernel(
    latent_cache: tl.tensor,
    rotary_cache: tl.tensor,
    latent: tl.tensor,
    rotary_key: tl.tensor,
    slot_mapping: tl.tensor,
    num_slots: int,
    LATENT_DIM: tl.constexpr,
    ROTARY_DIM: tl.constexpr,
    BLOCK_L: tl.constexpr,
    BLOCK_R: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    await_inputs(OVERLAPS)
    slot = tl.load(slot_mapping + tl.program_id(0))
    if (slot >= 0) & (slot < num_slots):
        _store_row(latent_cache, latent, slot, LATENT_DIM, BLOCK_L)
        _store_row(rotary_cache, rotary_key, slot, ROTARY_DIM, BLOCK_R)


@triton.jit
def _load_rows(starts: tl.tensor, is_row: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    channel = tl.arange(0, BLOCK)[None, :]
    return tl.load(starts + channel, is_row & (channel < WIDTH), other=0)


@triton.jit
def _scores(queries: tl.tensor, keys: tl.tensor, DOT_TYPE: tl.constexpr) -> tl.tensor:
    if queries.shape[0] == 1:
        scores = tl.sum(keys.to(tl.float32) * queries.to(tl.float32), 1)[None, :]
    else:
        scores = tl.dot(queries.to(DOT_TYPE), tl.trans(keys.to(DOT_TYPE)), input_precision="ieee")
    return scores


@triton.jit(do_not_specialize=["num_slots", "num_seqs", "table_width"])
def attend_to_latents_kernel(
    latent_cache: tl.tensor,
    rotary_cache: tl.tensor,
    absorbed: tl.tensor,
    query: tl.tensor,
    block_table: tl.tensor,
    seq_lens: tl.tensor,
    query_start_loc: tl.tensor,
    out: tl.tensor,
    stats: tl.tensor,
    num_slots: int,
    num_seqs: int,
    table_width: int,
    scale: float,
    IS_DECODE: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    LATENT_DIM: tl.constexpr,
    ROTARY_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    DOT_TYPE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_L: tl.constexpr,
    BLOCK_R: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    """Rows, splits, `out` and `stats` are those of `attend_kernel` with one KV head.

    `absorbed` is `[tokens * heads, LATENT_DIM]`. Of `query`, only the rotary channels are read.
    """
    await_inputs(OVERLAPS)
    split = tl.program_id(1)
    splits = 1 if stats is None else tl.num_programs(1)
    seq, first_token, count, first_row = rows_of_block(query_start_loc, num_seqs, IS_DECODE, HEADS, BLOCK_M)
    if not IS_DECODE and first_row >= count * HEADS:
        return
    cached = tl.minimum(tl.load(seq_lens + seq), table_width * BLOCK_SIZE) - count
    stop = cached + tl.minimum((first_row + BLOCK_M - 1) // HEADS + 1, count)
    row = (first_row + tl.arange(0, BLOCK_M))[:, None]
    is_row = row < count * HEADS
    position = cached + tl.minimum(row // HEADS, count - 1)
    pair = first_token.to(tl.int64) * HEADS + row
    block_table += seq.to(tl.int64) * table_width
    queries = _load_rows(absorbed + pair * LATENT_DIM, is_row, LATENT_DIM, BLOCK_L)
    rotary_queries = _load_rows(query + pair * (KEY_DIM + ROTARY_DIM) + KEY_DIM, is_row, ROTARY_DIM, BLOCK_R)

    peak = tl.full((BLOCK_M, 1), NO_PEAK, tl.float32)
    total = tl.zeros((BLOCK_M, 1), tl.float32)
    mixed = tl.zeros((BLOCK_M, BLOCK_L), tl.float32)
    for first in range(split * BLOCK_N, stop, splits * BLOCK_N):
        column = first + tl.arange(0, BLOCK_N)
        slot = tl.load(block_table + column // BLOCK_SIZE, column < stop, other=0) * BLOCK_SIZE + column % BLOCK_SIZE
        is_slot = ((column < stop) & (slot >= 0) & (slot < num_slots))[:, None]
        latents = _load_rows(latent_cache + slot[:, None].to(tl.int64) * LATENT_DIM, is_slot, LATENT_DIM, BLOCK_L)
        rotary_keys = _load_rows(rotary_cache + slot[:, None].to(tl.int64) * ROTARY_DIM, is_slot, ROTARY_DIM, BLOCK_R)
        scores = _scores(queries, latents, DOT_TYPE) + _scores(rotary_queries, rotary_keys, DOT_TYPE)
        visible = column[None, :] <= position
        scores = tl.where(visible, scores * scale, NO_PEAK)
        higher = tl.maximum(peak, tl.max(scores, 1, keep_dims=True))
        weights, fade = tl.where(visible, tl.exp(scores - higher), 0.0), tl.exp(peak - higher)
        peak = higher
        total = total * fade + tl.sum(weights, 1, keep_dims=True)
        if BLOCK_M == 1:
            mixed = mixed * fade + tl.sum(tl.trans(weights) * latents.to(tl.float32), 0, keep_dims=True)
        else:
            mixed = tl.dot(weights.to(DOT_TYPE), latents.to(DOT_TYPE), mixed * fade, input_precision="ieee")

    part, channel = pair * splits + split, tl.arange(0, BLOCK_L)[None, :]
    if stats is None:
        mixed /= tl.where(total == 0, 1.0, total)
    else:
        tl.store(stats + 2 * part, peak, is_row)
        tl.store(stats + 2 * part + 1, total, is_row)
    tl.store(out + part * LATENT_DIM + channel, mixed, is_row & (channel < LATENT_DIM))
