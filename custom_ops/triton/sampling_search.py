"""Sampling among any number of tokens, by searching for the lowest logit that survives the filters."""

import triton
import triton.language as tl

from accelerate_awq.custom_ops.triton.sampling_weights import (
    CHUNK,
    INFINITY,
    LOWEST,
    NO_ID,
    PEAK_WEIGHT,
    WHOLE,
    load_chunk,
    part_of,
    total_of,
    weights_of,
)

_STACKS = tl.constexpr(2048)  # a divisor of CHUNK
_WEIGHTLESS = tl.constexpr(22.0)  # this many temperatures below the peak, a weight rounds to 0


@triton.jit
def _search(
    logits: tl.tensor,
    stacks: tl.tensor,
    vocab_size: int,
    low: tl.tensor,
    target: tl.tensor,
    by_count: tl.tensor,
    peak: tl.tensor,
    temperature: tl.tensor,
) -> tl.tensor:
    """The highest logit from which up the tokens' count or weight reaches `target`, and `low` if none above does.

    Each round halves a range of logits. It also moves those in the range onto `stacks`, one for each place in a
    line, so that the next round reads no others.
    """
    stack = tl.arange(0, _STACKS)
    heights = (vocab_size - stack + _STACKS - 1) // _STACKS
    source = logits
    high = peak
    while low < high:
        middle = low * 0.5 + high * 0.5
        pivot = tl.where(middle > low, middle, high)
        amounts = tl.zeros((_STACKS,), tl.int64)
        least_above = tl.full((_STACKS,), INFINITY, tl.float32)
        most_below = tl.full((_STACKS,), -INFINITY, tl.float32)
        new_heights = tl.zeros((_STACKS,), tl.int32)
        coming = tl.load(source + stack, heights > 0, other=-INFINITY)
        for line in range(1, tl.max(heights) + 1):
            values = coming
            coming = tl.load(source + line * _STACKS + stack, line < heights, other=-INFINITY)
            is_inside = (values >= low) & (values <= high)
            is_above = is_inside & (values >= pivot)
            amounts += tl.where(is_above, tl.where(by_count, 1, weights_of(values, peak, temperature, 0.0)), 0)
            least_above = tl.minimum(least_above, tl.where(is_above, values, INFINITY))
            most_below = tl.maximum(most_below, tl.where(values < pivot, values, -INFINITY))
            tl.store(stacks + new_heights * _STACKS + stack, values, is_inside)
            new_heights += is_inside.to(tl.int32)
        tl.debug_barrier()
        source = stacks
        heights = new_heights
        amount = tl.sum(amounts)
        if amount >= target:
            low = tl.min(least_above)
        else:
            high = tl.max(most_below)
            target -= amount
    return low


@triton.jit
def _weigh_from(
    logits: tl.tensor,
    peaks: tl.tensor,
    vocab_size: int,
    bar: tl.tensor,
    peak: tl.tensor,
    temperature: tl.tensor,
    min_p: tl.tensor,
    CHUNKS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """For each chunk, the weight above `bar` that `min_p` leaves, and the number of tokens that tie with `bar`."""
    index = tl.arange(0, CHUNKS)
    totals = tl.zeros((CHUNKS,), tl.int64)
    ties = tl.zeros((CHUNKS,), tl.int32)
    for chunk in range(tl.cdiv(vocab_size, CHUNK)):
        if tl.load(peaks + chunk) >= bar:
            _, values = load_chunk(logits, chunk, vocab_size)
            total = total_of(weights_of(values, peak, temperature, min_p), values > bar)
            totals = tl.where(index == chunk, total, totals)
            ties = tl.where(index == chunk, tl.sum((values == bar).to(tl.int32)), ties)
    return totals, ties


@triton.jit
def _locate(amounts: tl.tensor, point: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """With `amounts` side by side, the index of the one that `point` falls on, and how far into it."""
    index = tl.arange(0, amounts.shape[0])
    found = tl.zeros((), tl.int32)
    step = tl.full((), amounts.shape[0] // 2, tl.int32)
    while step > 0:
        skipped = total_of(amounts, (index >= found) & (index < found + step))
        if skipped <= point:
            found += step
            point -= skipped
        step >>= 1
    return found, point


@triton.jit
def cut(
    logits: tl.tensor,
    peaks: tl.tensor,
    stacks: tl.tensor,
    vocab_size: int,
    row_total: tl.tensor,
    peak: tl.tensor,
    temperature: tl.tensor,
    top_k: tl.tensor,
    top_p: tl.tensor,
    min_p: tl.tensor,
    CHUNKS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The weight that each chunk keeps, the lowest logit that is kept, and the last id that is kept with it.

    The row has a `top_k`, a `top_p` or both. `row_total` is needed only without `top_k`.
    """
    depth = tl.full((), _WEIGHTLESS, tl.float32)
    if top_k == 0:  # tokens that are lighter than this cannot together outweigh what lies outside the nucleus
        light = (row_total - part_of(row_total, top_p)).to(tl.float32) / (4 * vocab_size)
        depth = -tl.log(light / PEAK_WEIGHT)
    bar = tl.maximum(peak - depth * temperature, LOWEST)
    total = row_total
    target = top_k.to(tl.int64)
    totals = tl.zeros((CHUNKS,), tl.int64)
    tied_totals = tl.zeros((CHUNKS,), tl.int64)
    num_stages = tl.where(top_p < WHOLE, 2, 1)
    for stage in range(tl.where(top_k > 0, 0, 1), num_stages):  # top-k, then top-p
        if stage == 1:
            target = tl.maximum(part_of(total, top_p), 1)
        bar = _search(logits, stacks, vocab_size, bar, target, stage == 0, peak, temperature)
        least = tl.where(stage == num_stages - 1, min_p, 0.0)
        totals, ties = _weigh_from(logits, peaks, vocab_size, bar, peak, temperature, least, CHUNKS)
        tied_totals = ties.to(tl.int64) * weights_of(bar, peak, temperature, least)
        total = tl.sum(totals + tied_totals)

    last_id = tl.full((), NO_ID, tl.int32)
    tied_weight = weights_of(bar, peak, temperature, min_p)
    if (top_p < WHOLE) & (tied_weight > 0) & (total - tied_weight >= target):  # the nucleus ends among the ties
        chunk, point = _locate(tied_totals, target - tl.sum(totals) - 1)
        _, values = load_chunk(logits, chunk, vocab_size)
        place, excess = _locate(tl.where(values == bar, tied_weight, 0), point)
        last_id = chunk * CHUNK + place
        index = tl.arange(0, CHUNKS)
        tied_totals = tl.where(index < chunk, tied_totals, tl.where(index == chunk, point - excess + tied_weight, 0))
    return totals + tied_totals, bar, last_id


@triton.jit
def draw(
    logits: tl.tensor,
    vocab_size: int,
    totals: tl.tensor,
    bar: tl.tensor,
    last_id: tl.tensor,
    peak: tl.tensor,
    temperature: tl.tensor,
    min_p: tl.tensor,
    fraction: tl.tensor,
) -> tl.tensor:
    """The token at `fraction` of all that is kept, of which each chunk has its `totals`."""
    chunk, point = _locate(totals, part_of(tl.sum(totals), fraction))
    ids, values = load_chunk(logits, chunk, vocab_size)
    is_kept = (values > bar) | ((values == bar) & (ids <= last_id))
    place, _ = _locate(tl.where(is_kept, weights_of(values, peak, temperature, min_p), 0), point)
    return chunk * CHUNK + place
