"""Sampling among a row's few best tokens, which the maxima of its cells lead to."""

import triton
import triton.language as tl

from accelerate_awq.custom_ops.triton.sampling_weights import (
    CHUNK,
    COLUMNS,
    DEPTH,
    INFINITY,
    LOWEST,
    NO_ID,
    part_of,
    total_of,
    weights_of,
)

SLOTS = tl.constexpr(128)  # the most cells, and the most tokens, on a shortlist
MAX_TOP_K = tl.constexpr(64)  # the best 64 of 128 columns hold about 89 tokens that are as good as their worst

_RIVALS = tl.constexpr(32)  # entries that all others are compared with at a time


@triton.jit
def _floor_of(cells: tl.tensor, rank: tl.tensor) -> tl.tensor:
    """The maximum of the column with this rank. At least as many tokens reach it, unless fewer are finite."""
    best = tl.max(cells, 0)
    better = tl.sum((best[:, None] > best[None, :]).to(tl.int32), 0)
    return tl.maximum(tl.min(tl.where(better < rank, best, INFINITY)), LOWEST)


@triton.jit
def _write_list(target: tl.tensor, ids: tl.tensor) -> tl.tensor:
    """Write the 2D `ids` that are not `NO_ID` side by side, and count them. Of more than `SLOTS`, none is written."""
    counts = tl.sum((ids != NO_ID).to(tl.int32), 0)
    column = tl.arange(0, ids.shape[1])
    starts = tl.sum(tl.where(column[:, None] < column[None, :], counts[:, None], 0), 0)
    count = tl.sum(counts)
    fits = count <= SLOTS
    for turn in range(tl.where(fits, tl.max(counts), 0)):
        least = tl.min(ids, 0)
        tl.store(target + starts + turn, least, least != NO_ID)
        ids = tl.where(ids == least[None, :], NO_ID, ids)
    tl.debug_barrier()
    return tl.where(fits, count, 0)


@triton.jit
def make_shortlist(
    logits: tl.tensor,
    cell_maxima: tl.tensor,
    cell_list: tl.tensor,
    shortlist: tl.tensor,
    rank: tl.tensor,
    vocab_size: int,
    CHUNKS: tl.constexpr,
) -> tl.tensor:
    """List all tokens from some logit up, among them the best `rank`. Returns their number, or 0 if too many tie."""
    chunk = tl.arange(0, CHUNKS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    cells = tl.load(cell_maxima + chunk * COLUMNS + column, chunk * CHUNK < vocab_size, other=-INFINITY)
    floor = _floor_of(cells, rank)
    num_cells = _write_list(cell_list, tl.where(cells >= floor, chunk * CHUNK + column, NO_ID))

    slot = tl.arange(0, SLOTS)
    first_ids = tl.load(cell_list + slot, slot < num_cells, other=NO_ID)
    ids = first_ids[None, :] + tl.arange(0, DEPTH)[:, None] * COLUMNS
    values = tl.load(logits + ids, ids < vocab_size, other=-INFINITY)
    return _write_list(shortlist, tl.where(values >= floor, ids, NO_ID))


@triton.jit
def _entries(logits: tl.tensor, shortlist: tl.tensor, slot: tl.tensor, count: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    ids = tl.load(shortlist + slot, slot < count, other=NO_ID)
    return ids, tl.load(logits + ids, slot < count, other=-INFINITY)


@triton.jit
def _outranks(values: tl.tensor, ids: tl.tensor, other_values: tl.tensor, other_ids: tl.tensor) -> tl.tensor:
    return (values > other_values) | ((values == other_values) & (ids < other_ids))


@triton.jit
def draw_from_shortlist(
    logits: tl.tensor,
    shortlist: tl.tensor,
    count: tl.tensor,
    row_total: tl.tensor,
    peak: tl.tensor,
    temperature: tl.tensor,
    top_k: tl.tensor,
    top_p: tl.tensor,
    min_p: tl.tensor,
    fraction: tl.tensor,
) -> tl.tensor:
    """The token, or -1 if the nucleus reaches beyond the list. `row_total` is needed only without `top_k`."""
    ids, values = _entries(logits, shortlist, tl.arange(0, SLOTS), count)
    weights = weights_of(values, peak, temperature, 0.0)
    num_better = tl.zeros((SLOTS,), tl.int32)
    weight_ahead = tl.zeros((SLOTS,), tl.int64)
    for first in range(0, count, _RIVALS):
        rival_ids, rivals = _entries(logits, shortlist, first + tl.arange(0, _RIVALS)[:, None], count)
        is_ahead = _outranks(rivals, rival_ids, values[None, :], ids[None, :])
        num_better += tl.sum((rivals > values[None, :]).to(tl.int32), 0)
        weight_ahead += total_of(weights_of(rivals, peak, temperature, 0.0), is_ahead)

    is_kept = num_better < tl.where(top_k > 0, top_k, SLOTS)
    listed_total = total_of(weights, is_kept)
    nucleus = tl.maximum(part_of(tl.where(top_k > 0, listed_total, row_total), top_p), 1)
    is_kept &= weight_ahead < nucleus
    bar = tl.min(tl.where(is_kept, values, INFINITY))
    last_id = tl.max(tl.where(is_kept & (values == bar), ids, 0))

    point = part_of(total_of(weights_of(values, peak, temperature, min_p), is_kept), fraction)
    reached = tl.zeros((SLOTS,), tl.int64)
    for first in range(0, count, _RIVALS):
        rival_ids, rivals = _entries(logits, shortlist, first + tl.arange(0, _RIVALS)[:, None], count)
        is_passed = _outranks(rivals, rival_ids, bar, last_id + 1) & (rival_ids <= ids[None, :])
        reached += total_of(weights_of(rivals, peak, temperature, min_p), is_passed)
    token = tl.min(tl.where(reached > point, ids, NO_ID))
    return tl.where(listed_total >= nucleus, token, -1)
