"""Unpacking a weight in the "rows" layout, and the inner loop that needs no matrix units.

A `layer` is its qweight, scales, zeros, row stride and width. `start` and `stop` bound the inputs that are summed.
"""

import triton
import triton.language as tl

RUN = tl.constexpr(32)
"""Inputs that a thread of the GEMV takes at a time. Groups are padded to this, so a run has one scale."""


@triton.jit
def prefetch(pointers: tl.tensor, CACHE: tl.constexpr) -> None:
    """Ask NVIDIA's "L1" or "L2" for these addresses, without waiting for them."""
    ASM: tl.constexpr = "prefetch.global.L1 [$1];" if CACHE == "L1" else "prefetch.global.L2 [$1];"
    tl.inline_asm_elementwise(ASM, "=r,l", [pointers], tl.int32, is_pure=False, pack=1)


@triton.jit
def gate_or_up(layers: tl.tuple, is_up: tl.tensor) -> tl.tuple:
    """The qweight, scales and zeros of one or the other, for each place in `is_up`, which is `[places, 1]`.

    Both must start at a multiple of 16 bytes. Unless it is told so again, Triton loads 32 bits at a time.
    """
    chosen: tl.tuple = ()
    for part in tl.static_range(3):
        pointers = layers[0][part]
        if len(layers) == 2:
            pointers = tl.multiple_of(tl.where(is_up, layers[1][part], pointers), [16, 16])
        chosen += (pointers,)
    return chosen


@triton.jit
def _load_run(values: tl.tensor, inside: tl.tensor) -> tl.tuple:
    """The bits of a run of values, 64 at a time."""
    bits: tl.tuple = ()
    for part in tl.static_range(RUN * values.dtype.element_ty.primitive_bitwidth // 64):
        bits += (tl.load(values.to(tl.pointer_type(tl.int64)) + part, inside, other=0),)
    return bits


@triton.jit
def _widen_run(bits: tl.tuple, TYPE: tl.constexpr) -> tl.tuple:
    values: tl.tuple = ()
    for part in tl.static_range(len(bits)):
        low, high = bits[part].to(tl.int32), (bits[part] >> 32).to(tl.int32)
        if tl.float32 == TYPE:
            values += (low.to(tl.float32, bitcast=True), high.to(tl.float32, bitcast=True))
        else:
            values += _widen_pair(low, TYPE) + _widen_pair(high, TYPE)
    return values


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
    PTX: tl.constexpr,
) -> tl.tensor:
    """One row, times `norm_weight + OFFSET` if there is one. Threads share nothing until the final sum."""
    qweight, scales, zeros, stride, width = layer
    column = column[None, :]
    total = tl.zeros((BLOCK_K // RUN, column.shape[1]), tl.float32)
    for first in range(start, stop, BLOCK_K):
        k = (first + tl.arange(0, BLOCK_K // RUN) * RUN)[:, None]
        inside = (k < stop) & (column < width)
        at = k // GROUP * stride + column
        zero, scale = tl.load(zeros + at, inside, other=0), tl.load(scales + at, inside, other=0)
        packed: tl.tuple = ()
        for word in tl.static_range(RUN // 8):
            packed += (tl.load(qweight + (k // 8 + word) * stride + column, inside, other=0),)
        x_bits = _load_run(x + k, k < stop)
        if norm_weight is not None:
            gain_bits = _load_run(norm_weight + k, k < stop)
        if not PTX:  # or AMD's compiler would sink each load to its use
            tl.debug_barrier()

        values = _widen_run(x_bits, x.dtype.element_ty)
        if norm_weight is not None:
            gains = _widen_run(gain_bits, norm_weight.dtype.element_ty)
        dot, x_sum = tl.zeros_like(total), tl.zeros(k.shape, tl.float32)
        for index in tl.static_range(RUN):
            value = values[index]
            if norm_weight is not None:
                value *= gains[index] if OFFSET == 0 else gains[index] + OFFSET
            dot += _tiny_product(packed[index // 8], index % 8, value)
            x_sum += value
        total += (dot * 2.0**69 - zero.to(tl.float32) * x_sum) * scale.to(tl.float32)
    return tl.sum(total, 0, keep_dims=True)


@triton.jit
def biased_codes(pairs: tl.tensor, TYPE: tl.constexpr, PTX: tl.constexpr, BIT: tl.constexpr = 0) -> tl.tensor:
    """The two codes that start at `BIT` in each half of a word, plus `1024 >> BIT` in float16 or 128 in bfloat16."""
    BIAS: tl.constexpr = 0x64006400 - BIT * 0x04000400 if tl.float16 == TYPE else 0x43004300
    MASK: tl.constexpr = 0x000F000F << BIT
    if PTX:  # the portable lines below cost NVIDIA's compiler four instructions, where this is one
        low, high = tl.inline_asm_elementwise(
            "{.reg .b32 t; lop3.b32 t, $2, $3, $4, 0xEA; mov.b32 {$0, $1}, t;}",
            "=h,=h,r,r,r",
            [pairs, tl.full(pairs.shape, MASK, tl.int32), tl.full(pairs.shape, BIAS, tl.int32)],
            (tl.int16, tl.int16),
            is_pure=True,
            pack=1,
        )
    else:
        pairs = pairs & MASK | BIAS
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
    qweight, scales, zeros, stride, width = layer
    at, inside = first // GROUP * stride + column, column < width
    word = (first // 8 + tl.arange(0, BLOCK_K // 8))[None, :]
    packed = tl.load(qweight + word * stride + column[:, None], inside[:, None], other=0)
    zero = tl.load(zeros + at, inside, other=0).to(tl.float32)  # as `[outputs, 1]` every thread would load all of it
    pairs = packed[:, :, None] >> (tl.arange(0, 4) * 4)[None, None, :]
    if tl.float32 == TYPE or (tl.bfloat16 == TYPE and not PTX):
        codes = tl.join(pairs & 15, (pairs >> 16) & 15).to(tl.float32)
    else:
        zero += 1024 if tl.float16 == TYPE else 128
        codes = biased_codes(pairs, TYPE, PTX)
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
