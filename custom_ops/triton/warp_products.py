"""The inner loop for few rows on NVIDIA's matrix units, in which no warp waits for another.

Each warp multiplies 32 outputs by one step of inputs at a time. Tensors have an axis of threads, and each thread
loads just the values that `mma.sync` expects of it, so the reshapes on the way to `tl.dot` move nothing. In a warp,
thread `4 * quad + member` has its quad's row and 4 neighbouring outputs, and its member's 8 of every 32 inputs.
"""

import triton
import triton.language as tl

from accelerate_awq.custom_ops.triton.products import RUN, biased_codes, gate_or_up, prefetch

OUTPUTS = tl.constexpr(32)
"""Of one warp."""
ROWS = tl.constexpr(8)
"""Of the matrix instruction."""


@triton.jit
def thread_row(WARPS: tl.constexpr) -> tl.tensor:
    """Which of a tile's rows each thread reads, as `[threads, 1]`."""
    return tl.arange(0, WARPS * 32)[:, None] % 32 // 4


@triton.jit
def _thread_share(
    layers: tl.tuple, first_column: tl.tensor, BLOCK_N: tl.constexpr, STEP: tl.constexpr, WARPS: tl.constexpr
) -> tl.tuple:
    """The layer as each thread sees it, and how far along the inputs its warp starts.

    Warps lie side by side over the tile's outputs, then over the gate and up if there are two `layers`, and then
    one behind another along the inputs.
    """
    thread = tl.arange(0, WARPS * 32)[:, None]
    warp, quad = thread // 32, thread % 32 // 4
    ABREAST: tl.constexpr = BLOCK_N // OUTPUTS
    qweight, scales, zeros = gate_or_up(layers, warp // ABREAST % 2 == 1)
    column = first_column + warp % ABREAST * OUTPUTS + quad * 4
    return qweight + column, scales + column, zeros + column, layers[0][3], warp // (ABREAST * len(layers)) * STEP


@triton.jit
def _addresses(share: tl.tuple, at: tl.tensor, GROUP: tl.constexpr) -> tl.tuple:
    """Of each thread's first word, scale and zero, in the step that starts `at` an input."""
    qweight, scales, zeros, stride, _ = share
    member = tl.arange(0, at.shape[0])[:, None] % 4
    return qweight + (at // 8 + member) * stride, scales + at // GROUP * stride, zeros + at // GROUP * stride


@triton.jit
def _prefetch_step(share: tl.tuple, at: tl.tensor, GROUP: tl.constexpr, STEP: tl.constexpr) -> None:
    qweight, scales, zeros = _addresses(share, at, GROUP)
    for run in tl.static_range(STEP // RUN):
        prefetch(qweight + run * 4 * share[3], "L2")
    prefetch(scales, "L2")
    prefetch(zeros, "L2")


@triton.jit
def _load_step(share: tl.tuple, first: int, stop: int, GROUP: tl.constexpr, STEP: tl.constexpr) -> tl.tuple:
    """The words of each run, the scales and the zeros. Past the end, the last step again with scales of zero."""
    at, four = first + share[4], tl.arange(0, 4)[None, :]
    qweight, scales, zeros = _addresses(share, tl.minimum(at, stop - STEP), GROUP)
    runs: tl.tuple = ()
    for run in tl.static_range(STEP // RUN):
        runs += (tl.load(qweight + run * 4 * share[3] + four, eviction_policy="evict_first"),)
    return runs, tl.load(scales + four, at < stop, other=0), tl.load(zeros + four)


@triton.jit
def _steps(packed: tl.tensor, zero: tl.tensor, TYPE: tl.constexpr, PTX: tl.constexpr) -> tl.tensor:
    """`code - zero` as `[threads, 4, 2, 2, 2]`. The last three axes are an input's bits, the lowest first."""
    zero = zero.to(tl.float32)[:, :, None]
    if tl.float16 == TYPE:  # its mantissa has room for two codes, which saves two shifts
        low, high = (zero + 1024).to(TYPE), (zero + 64).to(TYPE)
        a, b = biased_codes(packed, TYPE, PTX) - low, biased_codes(packed, TYPE, PTX, 4) - high
        c, d = biased_codes(packed >> 8, TYPE, PTX) - low, biased_codes(packed >> 8, TYPE, PTX, 4) - high
    elif tl.bfloat16 == TYPE:
        low = (zero + 128).to(TYPE)
        a, b = biased_codes(packed, TYPE, PTX) - low, biased_codes(packed >> 4, TYPE, PTX) - low
        c, d = biased_codes(packed >> 8, TYPE, PTX) - low, biased_codes(packed >> 12, TYPE, PTX) - low
    else:
        a, b = _codes(packed) - zero, _codes(packed >> 4) - zero
        c, d = _codes(packed >> 8) - zero, _codes(packed >> 12) - zero
    return tl.join(tl.join(a, b), tl.join(c, d))


@triton.jit
def _codes(pairs: tl.tensor) -> tl.tensor:
    return tl.join(pairs & 15, (pairs >> 16) & 15).to(tl.float32)


@triton.jit
def _add_product(
    total: tl.tensor, weights: tl.tuple, values: tl.tuple, TYPE: tl.constexpr, PTX: tl.constexpr
) -> tl.tensor:
    """`total` is `[warps, 32, rows]`. With few rows it is cheaper to scale the products than the weights."""
    runs, scale, zero = weights
    WARPS: tl.constexpr = total.shape[0]
    product = tl.zeros_like(total)
    for run in tl.static_range(len(runs)):
        steps = tl.reshape(_steps(runs[run], zero, TYPE, PTX), (WARPS, 8, 4, 4, 2, 2, 2))
        left = tl.reshape(tl.permute(steps, (0, 3, 1, 2, 6, 5, 4)), (WARPS, OUTPUTS, RUN))
        right = tl.reshape(tl.permute(tl.reshape(values[run], (WARPS, ROWS, 4, 8)), (0, 2, 3, 1)), (WARPS, RUN, ROWS))
        product = tl.dot(left, right, product, input_precision="ieee")
    scale = scale.to(tl.float32)
    scales = tl.reshape(tl.join(scale, scale), (WARPS, 8, 4, 4, 2))  # a thread holds the sums of two rows
    return total + product * tl.reshape(tl.permute(scales, (0, 3, 1, 2, 4)), total.shape)


@triton.jit
def _load_values(
    x: tl.tensor, channel: tl.tensor, norm_weight: tl.tensor, OFFSET: tl.constexpr, factor: tl.tensor
) -> tl.tensor:
    """In the type of `factor`, which only a norm applies."""
    values = tl.load(x + channel).to(factor.dtype)
    if norm_weight is not None:
        weight = tl.load(norm_weight + channel).to(factor.dtype)
        values = values * factor * (weight if OFFSET == 0 else weight + OFFSET)
    return values


@triton.jit
def warp_tile(
    x: tl.tensor,
    norm_weight: tl.tensor,
    OFFSET: tl.constexpr,
    factor: tl.tensor,
    layers: tl.tuple,
    first_column: tl.tensor,
    start: int,
    stop: int,
    GROUP: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PREFETCHES: tl.constexpr,
    TYPE: tl.constexpr,
    PTX: tl.constexpr,
) -> tl.tensor:
    """One row or eight of `x @ W.T` in float32, with an up's outputs after its gate's. Tiles divide the widths.

    `x` points at the start of each `thread_row`. With a norm, `factor` is its inverse RMS. A lone row is dealt out
    among the instruction's eight, a run to each and zeros elsewhere, so that a thread loads only one run of it.
    """
    WARPS: tl.constexpr = x.shape[0] // 32
    BEHIND: tl.constexpr = WARPS // (BLOCK_N // OUTPUTS * len(layers))
    STEP: tl.constexpr = BLOCK_K // BEHIND
    RUNS: tl.constexpr = STEP // RUN
    share, own_run = _thread_share(layers, first_column, BLOCK_N, STEP, WARPS), thread_row(WARPS) % RUNS
    within = tl.arange(0, WARPS * 32)[:, None] % 4 * 8 + tl.arange(0, 8)[None, :]
    rounded = tl.minimum(factor, 32768.0).to(TYPE)  # only keeps the loop's values in range: the exact one comes after
    total = tl.zeros((WARPS, OUTPUTS, ROWS), tl.float32)
    for first in range(start, stop, BLOCK_K):
        weights = _load_step(share, first, stop, GROUP, STEP)
        channel = tl.minimum(first + share[4], stop - STEP) + within
        values: tl.tuple = ()
        if BLOCK_M == 1:
            own = _load_values(x, channel + own_run * RUN, norm_weight, OFFSET, rounded)
            for run in tl.static_range(RUNS):
                values += (own * (own_run == run).to(TYPE),)
        else:
            for run in tl.static_range(RUNS):
                values += (_load_values(x, channel + run * RUN, norm_weight, OFFSET, rounded),)
        if PTX and PREFETCHES:
            _prefetch_step(share, tl.minimum(first + 2 * BLOCK_K + share[4], stop - STEP), GROUP, STEP)
        total = _add_product(total, weights, values, TYPE, PTX)

    if BLOCK_M == 1:
        total = tl.sum(total, 2, keep_dims=True) * (RUNS / ROWS)
    total = tl.sum(tl.reshape(total, (BEHIND, WARPS // BEHIND, 4, 8, BLOCK_M)), 0)
    if norm_weight is not None:
        total *= factor / rounded.to(tl.float32)
    return tl.reshape(tl.permute(total, (3, 0, 2, 1)), (BLOCK_M, len(layers) * BLOCK_N))
