"""From logits to tokens. Many blocks sum up a row's chunks, and then one block chooses from what they found."""

import triton
import triton.language as tl

from accelerate_awq.custom_ops.triton.sampling_search import cut, draw
from accelerate_awq.custom_ops.triton.sampling_shortlist import MAX_TOP_K, SLOTS, draw_from_shortlist, make_shortlist
from accelerate_awq.custom_ops.triton.sampling_weights import (
    CHUNK,
    COLUMNS,
    DEPTH,
    INFINITY,
    LOWEST,
    NO_ID,
    WHOLE,
    load_chunk,
    uniform,
    weights_of,
)

_FLAGS = ["has_top_k", "has_top_p", "has_min_p"]


@triton.jit
def _of_chunks(numbers: tl.tensor, vocab_size: int, other: float, CHUNKS: tl.constexpr) -> tl.tensor:
    chunk = tl.arange(0, CHUNKS)
    return tl.load(numbers + chunk, chunk * CHUNK < vocab_size, other=other)


@triton.jit
def _settings_of(
    row: tl.tensor, settings: tl.tuple, has_top_k: int, has_top_p: int, has_min_p: int, vocab_size: int
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The temperature, `top_k` or 0, `top_p` as a fraction of `WHOLE`, and `min_p`. Greedy is a nucleus of one."""
    temperature = tl.load(settings[0] + row)
    top_k = tl.load(settings[1] + row, has_top_k != 0, other=0)
    top_p = tl.load(settings[2] + row, has_top_p != 0, other=1)
    min_p = tl.load(settings[3] + row, has_min_p != 0, other=0)
    is_sampled = temperature > 0
    top_k = tl.where((top_k > 0) & (top_k < vocab_size), top_k, 0).to(tl.int32)
    top_p = (tl.minimum(tl.maximum(top_p, 0.0), 1.0) * WHOLE).to(tl.int32)
    temperature = tl.where(temperature > 1e-30, temperature, 1e-30)
    return temperature, tl.where(is_sampled, top_k, 1), tl.where(is_sampled, top_p, 0), tl.minimum(min_p, 1.0)


@triton.jit
def maxima_kernel(
    logits: tl.tensor,
    cell_maxima: tl.tensor,
    peaks: tl.tensor,
    peak_ids: tl.tensor,
    vocab_size: int,
    CHUNKS: tl.constexpr,
) -> None:
    """The largest logit of each cell, and of each chunk with its first id. NaN counts as infinite."""
    row = tl.program_id(0).to(tl.int64)
    chunk = tl.program_id(1)
    ids = chunk * CHUNK + tl.arange(0, DEPTH)[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    values = tl.load(logits + row * vocab_size + ids, ids < vocab_size, other=-INFINITY).to(tl.float32)
    values = tl.where(values == values, values, INFINITY)
    cells = tl.max(values, 0)
    peak = tl.max(cells)
    place = row * CHUNKS + chunk
    tl.store(cell_maxima + place * COLUMNS + tl.arange(0, COLUMNS), cells)
    tl.store(peaks + place, peak)
    tl.store(peak_ids + place, tl.min(tl.where(values == peak, ids, NO_ID)))


@triton.jit
def greedy_kernel(
    peaks: tl.tensor, peak_ids: tl.tensor, tokens: tl.tensor, vocab_size: int, CHUNKS: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64)
    values = _of_chunks(peaks + row * CHUNKS, vocab_size, -INFINITY, CHUNKS)
    ids = _of_chunks(peak_ids + row * CHUNKS, vocab_size, NO_ID, CHUNKS)
    peak = tl.max(values)
    token = tl.min(tl.where(values == peak, ids, NO_ID))
    tl.store(tokens + row, tl.where(tl.abs(peak) < INFINITY, token, -1))


@triton.jit(do_not_specialize=_FLAGS)
def weigh_kernel(
    logits: tl.tensor,
    peaks: tl.tensor,
    chunk_totals: tl.tensor,
    settings: tl.tuple,
    has_top_k: int,
    has_top_p: int,
    has_min_p: int,
    vocab_size: int,
    CHUNKS: tl.constexpr,
) -> None:
    """Each chunk's weight, for the rows without a `top_k`. `min_p` applies after `top_p`, so here only without it."""
    row = tl.program_id(0).to(tl.int64)
    chunk = tl.program_id(1)
    temperature, top_k, top_p, min_p = _settings_of(row, settings, has_top_k, has_top_p, has_min_p, vocab_size)
    total = tl.zeros((), tl.int64)
    if top_k == 0:
        _, values = load_chunk(logits + row * vocab_size, chunk, vocab_size)
        peak = tl.max(_of_chunks(peaks + row * CHUNKS, vocab_size, -INFINITY, CHUNKS))
        if tl.abs(peak) < INFINITY:
            total = tl.sum(weights_of(values, peak, temperature, tl.where(top_p < WHOLE, 0.0, min_p)).to(tl.int64))
    tl.store(chunk_totals + row * CHUNKS + chunk, total)


@triton.jit(do_not_specialize=_FLAGS)
def choose_kernel(
    logits: tl.tensor,
    cell_maxima: tl.tensor,
    peaks: tl.tensor,
    chunk_totals: tl.tensor,
    lists: tl.tensor,
    stacks: tl.tensor,
    seeds: tl.tensor,
    positions: tl.tensor,
    tokens: tl.tensor,
    settings: tl.tuple,
    has_top_k: int,
    has_top_p: int,
    has_min_p: int,
    vocab_size: int,
    CHUNKS: tl.constexpr,
) -> None:
    """From a shortlist where one holds all that the filters leave, and otherwise by a search of the row."""
    row = tl.program_id(0).to(tl.int64)
    logits += row * vocab_size
    cell_maxima += row * CHUNKS * COLUMNS
    peaks += row * CHUNKS
    stacks += row * vocab_size
    cell_list = lists + row * 2 * SLOTS
    shortlist = cell_list + SLOTS
    temperature, top_k, top_p, min_p = _settings_of(row, settings, has_top_k, has_top_p, has_min_p, vocab_size)
    fraction = uniform(tl.load(seeds + row), tl.load(positions + row))
    totals = _of_chunks(chunk_totals + row * CHUNKS, vocab_size, 0, CHUNKS)
    peak = tl.max(_of_chunks(peaks, vocab_size, -INFINITY, CHUNKS))
    row_total = tl.sum(totals)
    is_finite = tl.abs(peak) < INFINITY
    has_cut = (top_k > 0) | (top_p < WHOLE)

    token = tl.full((), -1, tl.int32)
    if is_finite & has_cut & (top_k <= MAX_TOP_K):
        rank = tl.where(top_k > 0, top_k, MAX_TOP_K)
        count = make_shortlist(logits, cell_maxima, cell_list, shortlist, rank, vocab_size, CHUNKS)
        token = draw_from_shortlist(
            logits, shortlist, count, row_total, peak, temperature, top_k, top_p, min_p, fraction
        )
    if is_finite & (token < 0):
        bar = tl.full((), LOWEST, tl.float32)
        last_id = tl.full((), NO_ID, tl.int32)
        if has_cut:
            totals, bar, last_id = cut(
                logits, peaks, stacks, vocab_size, row_total, peak, temperature, top_k, top_p, min_p, CHUNKS
            )
        token = draw(logits, vocab_size, totals, bar, last_id, peak, temperature, min_p, fraction)
    tl.store(tokens + row, token)
