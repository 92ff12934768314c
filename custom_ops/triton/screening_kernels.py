"""An output head behind its `Screen`: bound every logit from 6 bits, then compute those that may be among the best.

Every block finds its own survivors, so no list of them is made, and no launch depends on how many there are.
"""

import triton
import triton.language as tl

from accelerate_awq.custom_ops.triton.overlap import await_inputs

SIDE = tl.constexpr(16)
"""Codes are packed in squares of so many outputs and inputs."""
GROUPS = tl.constexpr(128)
"""Of tiles. The threshold is the `k`-th best among the groups' best."""

_MIDDLE = tl.constexpr(31.5)
_SUMMING_ERROR = tl.constexpr(2.0**-12)  # of the sum of a product's magnitudes, far above float32's


@triton.jit
def prepare_kernel(
    x: tl.tensor,
    norm_weight: tl.tensor,
    columns: tl.tensor,
    normed: tl.tensor,
    factors: tl.tensor,
    sums: tl.tensor,
    eps: float,
    offset: float,
    INPUTS: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    """The norm, what each code is multiplied by, and the terms that all outputs share."""
    await_inputs(OVERLAPS)
    row, channel = tl.program_id(0), tl.arange(0, BLOCK)
    inside = channel < INPUTS
    values = tl.load(x + row * INPUTS + channel, inside, other=0).to(tl.float32)
    if norm_weight is not None:
        gain = tl.load(norm_weight + channel, inside, other=0).to(tl.float32) + offset
        values *= tl.rsqrt(tl.sum(values * values) / INPUTS + eps) * gain
    values = values.to(normed.dtype.element_ty)
    tl.store(normed + row * INPUTS + channel, values, inside)

    by_mean = values.to(tl.float32) * tl.load(columns + channel, inside, other=0)
    by_spread = values.to(tl.float32) * tl.load(columns + INPUTS + channel, inside, other=0)
    place = tl.where(channel % 4 == 0, 1.0, tl.where(channel % 4 == 1, 2.0**-8, 2.0**-16))  # see `_add_codes`
    tl.store(factors + row * INPUTS + channel, by_spread * place * 2.0**80, inside)
    tl.store(sums + row * 4, tl.sum(by_mean))
    tl.store(sums + row * 4 + 1, tl.sum(tl.abs(by_mean)))
    tl.store(sums + row * 4 + 2, tl.sum(by_spread))
    tl.store(sums + row * 4 + 3, tl.sqrt(tl.sum(by_spread * by_spread)))


@triton.jit
def _add_codes(total: tl.tensor, packed: tl.tensor, factors: tl.tensor) -> tl.tensor:
    """A word's four codes are read in place as subnormals, for `code * factor * 2**-69`. The last must move down."""
    even, odd = tl.split(tl.reshape(factors, (factors.shape[0], 2, 2)))
    first, third = tl.split(even)
    second, fourth = tl.split(odd)
    total += (packed & 63).to(tl.float32, bitcast=True) * first[:, None]
    total += (packed & 63 << 8).to(tl.float32, bitcast=True) * second[:, None]
    total += (packed & 63 << 16).to(tl.float32, bitcast=True) * third[:, None]
    return total + (packed >> 8 & 63 << 16).to(tl.float32, bitcast=True) * fourth[:, None]


@triton.jit
def _logit(values: tl.tensor, weight: tl.tensor, bias: tl.tensor, token: tl.tensor, INPUTS: tl.constexpr) -> tl.tensor:
    """Rounded as a dense layer's result is."""
    channel = tl.arange(0, values.shape[0])
    weights = tl.load(weight + token.to(tl.int64) * INPUTS + channel, channel < INPUTS, other=0)
    logit = tl.sum(values.to(tl.float32) * weights.to(tl.float32))
    if bias is not None:
        logit += tl.load(bias + token).to(tl.float32)
    return logit.to(values.dtype).to(tl.float32)


@triton.jit
def bound_kernel(
    normed: tl.tensor,
    factors: tl.tensor,
    sums: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    codes: tl.tensor,
    bounds: tl.tensor,
    lowered: tl.tensor,
    ceilings: tl.tensor,
    floors: tl.tensor,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ROUNDING: tl.constexpr,
    SQUARES: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    """A ceiling for each logit of a tile, and as its floor the true logit of its most promising token.

    Each 32 threads take one square of outputs: a thread has 4 of them, in every eighth square along the inputs.
    """
    await_inputs(OVERLAPS)
    row, tile = tl.program_id(0), tl.program_id(1)
    thread, four = tl.arange(0, SQUARES * 32)[:, None], tl.arange(0, 4)[None, :]
    square = tl.minimum(tile * SQUARES + thread // 32, (OUTPUTS - 1) // SIDE)
    codes += square.to(tl.int64) * (INPUTS * 3) + thread % 4 * 4 + four
    total = tl.zeros((SQUARES * 32, 4), tl.float32)
    for first in range(0, INPUTS, 8 * SIDE):
        channel = first + thread % 32 // 4 * SIDE
        inside, tops = channel < INPUTS, tl.zeros(total.shape, tl.int32)
        own_factors = factors + row * INPUTS + channel + four
        for part in tl.static_range(3):
            packed = tl.load(codes + channel * 3 + part * SIDE, inside, other=0, eviction_policy="evict_first")
            total = _add_codes(total, packed, tl.load(own_factors + part * 4, inside, other=0))
            tops |= packed >> (6 - 2 * part) & 0x03030303 << 2 * part
        total = _add_codes(total, tops, tl.load(own_factors + 12, inside, other=0))
    total = tl.reshape(tl.sum(tl.reshape(total, (SQUARES, 8, SIDE)), 1), (SQUARES * SIDE,)) * 2.0**69

    token = tile * (SQUARES * SIDE) + tl.arange(0, SQUARES * SIDE)
    exists, sums = token < OUTPUTS, sums + row * 4
    estimate = tl.load(sums) + (total - _MIDDLE * tl.load(sums + 2)) * tl.load(bounds + token, exists, other=0)
    if bias is not None:
        estimate += tl.load(bias + token, exists, other=0).to(tl.float32)
    error = tl.load(bounds + OUTPUTS + token, exists, other=0)
    error += tl.load(bounds + 2 * OUTPUTS + token, exists, other=0) * _SUMMING_ERROR
    ceiling = estimate + error * tl.load(sums + 3) + tl.load(sums + 1) * _SUMMING_ERROR
    tl.store(ceilings + row * OUTPUTS + token, ceiling + tl.abs(ceiling) * ROUNDING, exists)

    counts = exists
    if lowered is not None:
        counts &= tl.load(lowered + row * OUTPUTS + token, exists, other=0) == 0
    estimate = tl.where(counts, estimate, -float("inf"))
    best = tl.max(tl.where(counts & (estimate == tl.max(estimate)), token, -1))
    values = tl.load(normed + row * INPUTS + tl.arange(0, BLOCK), tl.arange(0, BLOCK) < INPUTS, other=0)
    floor = _logit(values, weight, bias, tl.maximum(best, 0), INPUTS)
    tl.store(floors + row * tl.num_programs(1) + tile, tl.where(best >= 0, floor, -float("inf")))


@triton.jit(do_not_specialize=["k"])
def survivors_kernel(
    normed: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    ceilings: tl.tensor,
    floors: tl.tensor,
    out: tl.tensor,
    k: int,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    TILES: tl.constexpr,
    TOKENS: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    """Blocks take turns at tokens, as a vocabulary's likely ones lie close together."""
    await_inputs(OVERLAPS)
    row = tl.program_id(0)
    best = tl.full((GROUPS,), -float("inf"), tl.float32)
    for first in tl.static_range(0, TILES, GROUPS):
        tile = first + tl.arange(0, GROUPS)
        best = tl.maximum(best, tl.load(floors + row * TILES + tile, tile < TILES, other=-float("inf")))
    threshold = tl.max(tl.where(tl.arange(0, GROUPS) >= k - 1, tl.sort(best, descending=True), -float("inf")))

    token = tl.program_id(1) + tl.arange(0, TOKENS) * tl.num_programs(1)
    exists = token < OUTPUTS
    survives = exists & ~(tl.load(ceilings + row * OUTPUTS + token, exists, other=0) < threshold)  # as NaN does
    values = tl.load(normed + row * INPUTS + tl.arange(0, BLOCK), tl.arange(0, BLOCK) < INPUTS, other=0)
    logits, waiting = tl.full((TOKENS,), -float("inf"), tl.float32), tl.where(survives, token, -1)
    current = tl.max(waiting)
    while current >= 0:
        logits = tl.where(token == current, _logit(values, weight, bias, current, INPUTS), logits)
        current = tl.max(tl.where(waiting < current, waiting, -1))
    tl.store(out + row * OUTPUTS + token, logits, exists)
