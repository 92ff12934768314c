"""The inner loops over a weight in the "rows" layout. Each gives one tile of `x @ W.T` in float32.

A `layer` is its words, scales, zeros, row stride and width. `start` and `stop` bound the inputs that are summed.
"""

import triton
import triton.language as tl

RUN = tl.constexpr(32)
"""Inputs that a thread of the GEMV takes at a time. Groups are padded to this, so a run has one scale."""


@triton.jit
def _load_four(values: tl.tensor, inside: tl.tensor) -> tl.tuple:
    """Four neighbouring values in float32. 16-bit ones come in one load."""
    if values.dtype.element_ty.primitive_bitwidth == 32:
        a, b = tl.load(values, inside, other=0), tl.load(values + 1, inside, other=0)
        c, d = tl.load(values + 2, inside, other=0), tl.load(values + 3, inside, other=0)
    else:
        bits = tl.load(values.to(tl.pointer_type(tl.int64)), inside, other=0)
        a, b = _widen_pair(bits.to(tl.int32), values.dtype.element_ty)
        c, d = _widen_pair((bits >> 32).to(tl.int32), values.dtype.element_ty)
    return a, b, c, d


@triton.jit
def _widen_pair(bits: tl.tensor, TYPE: tl.constexpr) -> tl.tuple:
    if tl.bfloat16 == TYPE:
        low, high = (bits << 16).to(tl.float32, bitcast=True), (bits >> 16 << 16).to(tl.float32, bitcast=True)
    else:
        low = bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
        high = (bits >> 16).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    return low, high


@triton.jit
def _tiny_product(packed: tl.tensor, ELEMENT: tl.constexpr, value: tl.tensor) -> tl.tensor:
    """`code * value * 2**-69`, with no conversion: the masked bits are read as a subnormal float32."""
    BIT: tl.constexpr = ELEMENT // 2 * 4 + ELEMENT % 2 * 16
    SHIFT: tl.constexpr = BIT // 24 * 8  # a float32 is linear in its low 24 bits only
    code = ((packed >> SHIFT) & (15 << (BIT - SHIFT))).to(tl.float32, bitcast=True)
    return code * (value * 2.0 ** (80 - BIT + SHIFT))


@triton.jit
def gemv_tile(
    x: tl.tensor,
    norm_weight: tl.tensor,
    OFFSET: tl.constexpr,
    layer: tl.tuple,
    column: tl.tensor,
    start: int,
    stop: int,
    GROUP: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """One row, times `norm_weight + OFFSET` if there is one. Threads meet only once, in the final sum."""
    words, scales, zeros, stride, width = layer
    column = column[None, :]
    total = tl.zeros((BLOCK_K // RUN, column.shape[1]), tl.float32)
    for first in range(start, stop, BLOCK_K):
        k = (first + tl.arange(0, BLOCK_K // RUN) * RUN)[:, None]
        running = k < stop
        inside = running & (column < width)
        dot, x_sum = tl.zeros_like(total), tl.zeros(k.shape, tl.float32)
        for word in tl.static_range(RUN // 8):
            packed = tl.load(words + (k // 8 + word) * stride + column, inside, other=0)
            for half in tl.static_range(2):
                values = _load_four(x + k + (word * 8 + half * 4), running)
                if norm_weight is not None:
                    norm_weights = _load_four(norm_weight + k + (word * 8 + half * 4), running)
                for index in tl.static_range(4):
                    value = values[index]
                    if norm_weight is not None:
                        value *= norm_weights[index] if OFFSET == 0 else norm_weights[index] + OFFSET
                    dot += _tiny_product(packed, half * 4 + index, value)
                    x_sum += value
        at = k // GROUP * stride + column
        zero = tl.load(zeros + at, inside, other=0).to(tl.float32)
        total += (dot * 2.0**69 - zero * x_sum) * tl.load(scales + at, inside, other=0).to(tl.float32)
    return tl.sum(total, 0, keep_dims=True)


@triton.jit
def _biased_codes(pairs: tl.tensor, TYPE: tl.constexpr, PTX: tl.constexpr) -> tl.tensor:
    """The codes in bits 0 to 3 and 16 to 19, as the low bits of 1024 in float16 or of 128 in bfloat16."""
    BIAS: tl.constexpr = 0x64006400 if tl.float16 == TYPE else 0x43004300
    if PTX:  # the portable lines below cost NVIDIA's compiler four instructions, where this is one
        low, high = tl.inline_asm_elementwise(
            "{.reg .b32 t; lop3.b32 t, $2, 0x000F000F, $3, 0xEA; mov.b32 {$0, $1}, t;}",
            "=h,=h,r,r",
            [pairs, tl.full(pairs.shape, BIAS, tl.int32)],
            (tl.int16, tl.int16),
            is_pure=True,
            pack=1,
        )
    else:
        pairs = pairs & 0x000F000F | BIAS
        low, high = pairs.to(tl.int16), (pairs >> 16).to(tl.int16)
    return tl.join(low, high).to(TYPE, bitcast=True)


@triton.jit
def load_steps(
    layer: tl.tuple,
    column: tl.tensor,
    first: int,
    GROUP: tl.constexpr,
    BLOCK_K: tl.constexpr,
    TYPE: tl.constexpr,
    PTX: tl.constexpr,
) -> tl.tuple:
    """`code - zero` as `[outputs, BLOCK_K]`, which is exact in any type, and the scales as `[outputs, 1]`.

    The first is in `TYPE`, or in float32 where that is cheaper: AMD has no bfloat16 subtraction.
    """
    words, scales, zeros, stride, width = layer
    at, inside = first // GROUP * stride + column, column < width
    word = (first // 8 + tl.arange(0, BLOCK_K // 8))[None, :]
    packed = tl.load(words + word * stride + column[:, None], inside[:, None], other=0)
    zero = tl.load(zeros + at, inside, other=0).to(tl.float32)  # as `[outputs, 1]` every thread would load all of it
    pairs = packed[:, :, None] >> (tl.arange(0, 4) * 4)[None, None, :]
    if tl.float32 == TYPE or (tl.bfloat16 == TYPE and not PTX):
        codes = tl.join(pairs & 15, (pairs >> 16) & 15).to(tl.float32)
    else:
        zero += 1024 if tl.float16 == TYPE else 128
        codes = _biased_codes(pairs, TYPE, PTX)
    steps = tl.reshape(codes, (column.shape[0], BLOCK_K)) - zero.to(codes.dtype)[:, None]
    return steps, tl.load(scales + at, inside, other=0)[:, None]


@triton.jit
def scaled(steps: tl.tensor, scale: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """The weights, rounded once. A scale of another type is not rounded first."""
    if scale.dtype == TYPE and steps.dtype == TYPE:
        weights = steps * scale
    else:
        weights = (steps.to(tl.float32) * scale.to(tl.float32)).to(TYPE)
    return weights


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
    """Several rows, on the matrix units. `x` points at the start of each.

    The weight is the left operand, which stays in registers after it is unpacked and is the long side of the matrix
    instruction. With few rows it is cheaper to scale the products than the weights.
    """
    total = tl.zeros((column.shape[0], x.shape[0]), tl.float32)
    for first in range(start, stop, BLOCK_K):
        values = tl.trans(tl.load(x[:, None] + (first + tl.arange(0, BLOCK_K))[None, :], row_exists[:, None], other=0))
        steps, scale = load_steps(layer, column, first, GROUP, BLOCK_K, TYPE, PTX)
        if x.shape[0] <= 32:
            if steps.dtype != TYPE:
                steps = steps.to(TYPE, fp_downcast_rounding="rtz")
            total += tl.dot(steps, values.to(TYPE), input_precision="ieee") * scale.to(tl.float32)
        else:
            total = tl.dot(scaled(steps, scale, TYPE), values.to(TYPE), total, input_precision="ieee")
    return tl.trans(total)
