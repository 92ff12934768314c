"""The inner loops for many rows, which all warps of a block share. Each gives one tile of `x @ W.T` in float32.

`x` points at the start of each row. The weight is the left operand, which stays in registers after it is unpacked
and is the long side of the matrix instruction.
"""

import triton
import triton.language as tl

from accelerate_awq.custom_ops.triton.products import biased_codes, gate_or_up, load_steps, prefetch, scaled


@triton.jit
def _add_product(total: tl.tensor, weights: tl.tensor, values: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    """`total + weights @ values`, complete before the loop goes on.

    If only the next product uses the result, Triton leaves `wgmma` running while the next turn unpacks into its
    registers, and on a full card sums go wrong at random. So an empty instruction uses it.
    """
    total = tl.dot(weights, values.to(weights.dtype), total, input_precision="ieee")
    if PTX:
        total = tl.inline_asm_elementwise("", "=r,0", [total], tl.float32, is_pure=True, pack=1)
    return total


@triton.jit
def dot_tile(
    x: tl.tensor,
    row_exists: tl.tensor,
    layer: tl.tuple,
    column: tl.tensor,
    start: int,
    stop: int,
    GROUP: tl.constexpr,
    BLOCK_K: tl.constexpr,
    TYPE: tl.constexpr,
    PTX: tl.constexpr,
) -> tl.tensor:
    """With few rows it is cheaper to scale the products than the weights."""
    total = tl.zeros((column.shape[0], x.shape[0]), tl.float32)
    for first in range(start, stop, BLOCK_K):
        if PTX:  # Triton fetches the words ahead, but nothing as narrow as a scale or a zero
            ahead = tl.minimum(first + 2 * GROUP, stop - 1) // GROUP * layer[3] + tl.minimum(column, layer[4] - 1)
            prefetch(layer[1] + ahead, "L1")
            prefetch(layer[2] + ahead, "L1")
        values = tl.trans(tl.load(x[:, None] + (first + tl.arange(0, BLOCK_K))[None, :], row_exists[:, None], other=0))
        steps, scale = load_steps(layer, column, first, GROUP, BLOCK_K, TYPE, PTX)
        if x.shape[0] <= 32:
            if steps.dtype != TYPE:
                steps = steps.to(TYPE, fp_downcast_rounding="rtz")
            total += tl.dot(steps, values.to(TYPE), input_precision="ieee") * scale.to(tl.float32)
        else:
            total = _add_product(total, scaled(steps, scale, TYPE), values, PTX)
    return tl.trans(total)


@triton.jit
def _by_output(values: tl.tensor) -> tl.tensor:
    """From `[threads, 4]` to `[outputs, 1, members, 1]`, in the order in which `wgmma` gives threads their outputs."""
    WARPS: tl.constexpr = values.shape[0] // 32
    parts = tl.permute(tl.reshape(values, (WARPS, 8, 4, 2, 2)), (3, 0, 4, 1, 2))
    return tl.reshape(parts, (WARPS * 32, 4))[:, None, :, None]


@triton.jit
def warp_group_tile(
    x: tl.tensor,
    layers: tl.tuple,
    first_column: tl.tensor,
    start: int,
    stop: int,
    GROUP: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    TYPE: tl.constexpr,
    PTX: tl.constexpr,
) -> tl.tensor:
    """For sm_90, with a warp for every 32 outputs, which are shuffled so that each thread has four neighbours.

    It then reads their words in one load, and their scales and zeros are wide enough for Triton to fetch them ahead.
    Tiles divide the widths, and an up's outputs come after its gate's.
    """
    OUTPUTS: tl.constexpr = len(layers) * BLOCK_N
    WARPS: tl.constexpr = OUTPUTS // 32
    place, four = tl.arange(0, OUTPUTS)[:, None], tl.arange(0, 4)[None, :]
    qweight, scales, zeros = gate_or_up(layers, place >= BLOCK_N)
    stride, column = layers[0][3], first_column + place % BLOCK_N
    total = tl.zeros((OUTPUTS, x.shape[0]), tl.float32)
    for first in range(start, stop, BLOCK_K):
        values = tl.trans(tl.load(x[:, None] + (first + tl.arange(0, BLOCK_K))[None, :]))
        word = (first // 8 + tl.arange(0, BLOCK_K // 8))[None, :]
        packed = tl.load(qweight + column + word * stride)
        at = first // GROUP * stride + column // 4 * 4 + four
        zero = _by_output(tl.load(zeros + at))
        scale = _by_output(tl.load(scales + at))

        packed = tl.permute(tl.reshape(packed, (WARPS, 8, 2, 2, BLOCK_K // 8)), (2, 0, 3, 1, 4))
        pairs = tl.reshape(packed, (OUTPUTS, BLOCK_K // 8))[:, :, None] >> (tl.arange(0, 4) * 4)[None, None, :]
        steps = biased_codes(pairs, TYPE, PTX) - (zero.to(tl.float32) + (1024 if tl.float16 == TYPE else 128)).to(TYPE)
        total = _add_product(total, tl.reshape(scaled(steps, scale, TYPE), (OUTPUTS, BLOCK_K)), values, PTX)
    total = tl.permute(tl.reshape(total, (2, WARPS, 2, 8, x.shape[0])), (4, 1, 3, 0, 2))
    return tl.reshape(total, (x.shape[0], OUTPUTS))
