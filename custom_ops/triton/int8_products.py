"""Products on integer matrix units, for `activations="int8"`.

One launch rounds the inputs, with a scale for each row and block. A block lies within one group of the weight, so its
product with the codes is an exact integer, and the weights are not rounded again. Two constants are left in that
integer, because they make it cheaper, and a bias for each row and block takes them out.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from accelerate_awq.custom_ops.runtime.chips import Chip
from accelerate_awq.custom_ops.triton.launching import aligned, launch
from accelerate_awq.custom_ops.triton.norm import inverse_rms
from accelerate_awq.custom_ops.weights.packing import ceil_div, round_up

_CHUNK = 4096  # inputs that one block of threads rounds

# With this added, `code - zero` is positive. So one addition serves the four bytes of a word, and none borrows.
_LIFT = tl.constexpr(16)
# An int32 sum that starts from these bits is, read as a float32, this number plus the sum. So it needs no conversion.
_ORIGIN_BITS = tl.constexpr(0x4B400000)
_ORIGIN = tl.constexpr(3.0 * 2**22)


def run_words(chip: Chip) -> int:
    """How many words have their lower halves before their upper ones, so that a thread uses all of a word it reads.

    It is 4 where a matrix instruction takes 4 neighbouring inputs from a thread, and 1 where it takes 8.
    """
    takes_eight = chip.backend != "cuda" or (triton.__version__.startswith("3.6") and chip.target != "sm_90")
    return 1 if takes_eight else 4


@triton.jit
def round_kernel(
    x: tl.tensor,
    norm_weight: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    padded_rows: int,
    inputs: int,
    eps: float,
    OFFSET: tl.constexpr,
    BLOCK_K: tl.constexpr,
    RUN_WORDS: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """The grid is rows and chunks of inputs. `scales` is `[blocks, 2, padded_rows]`: the scales, and the biases."""
    row = tl.program_id(0).to(tl.int64)
    block = tl.program_id(1) * (CHUNK // BLOCK_K) + tl.arange(0, CHUNK // BLOCK_K)
    channel = block[:, None] * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]
    values = tl.load(x + row * inputs + channel, channel < inputs, other=0).to(tl.float32)
    factor = 1.0
    if norm_weight is not None:
        values *= tl.load(norm_weight + channel, channel < inputs, other=0).to(tl.float32) + OFFSET
        factor = inverse_rms(x + row * inputs, eps, inputs, CHUNK)

    largest = tl.max(tl.abs(values), 1)
    shifted = values * (127 / tl.maximum(largest, 1e-30))[:, None] + _ORIGIN  # which rounds to the nearest integer
    own_codes = shifted.to(tl.int32, bitcast=True).to(tl.int8)
    tl.store(codes + row * inputs + channel, _in_weights_order(own_codes, RUN_WORDS), channel < inputs)

    scale = largest * factor / 127
    bias = -(tl.sum(shifted - _ORIGIN, 1) * _LIFT + _ORIGIN) * scale  # NaN, if an input is not finite
    scales += block * 2 * padded_rows + row
    tl.store(scales, scale, block * BLOCK_K < inputs)
    tl.store(scales + padded_rows, bias, block * BLOCK_K < inputs)


@triton.jit
def _in_weights_order(codes: tl.tensor, RUN_WORDS: tl.constexpr) -> tl.tensor:
    """Each run of inputs in the order in which `_lifted_steps` gives their weights. A sum is the same in any order.

    Input `4 * a + 2 * b + c` of a word is in its byte `2 * c + a`, and there in the upper half if `b` is 1.
    """
    by_bit = tl.reshape(codes, (codes.numel // (8 * RUN_WORDS), RUN_WORDS, 2, 2, 2))  # runs, words, a, b, c
    return tl.reshape(tl.permute(by_bit, (0, 3, 1, 4, 2)), codes.shape)


@triton.jit
def _bytes(words: tl.tensor) -> tl.tensor:
    """Two more axes. The compilers see that these end up side by side again, and emit nothing."""
    even = tl.join(words.to(tl.int8), (words >> 16).to(tl.int8))
    odd = tl.join((words >> 8).to(tl.int8), (words >> 24).to(tl.int8))
    return tl.join(even, odd)


@triton.jit
def _lifted_steps(packed: tl.tensor, zero: tl.tensor, RUN_WORDS: tl.constexpr) -> tl.tensor:
    """`code - zero + _LIFT` in int8, from words `[outputs, inputs / 8]`, with five operations for eight weights."""
    OUTPUTS: tl.constexpr = packed.shape[0]
    WORDS: tl.constexpr = packed.shape[1]
    lift = ((-zero.to(tl.int32) + _LIFT) * 0x01010101)[:, None]
    low = (packed & 0x0F0F0F0F) + lift
    high = (packed >> 4 & 0x0F0F0F0F) + lift
    steps = tl.reshape(tl.join(_bytes(low), _bytes(high)), (OUTPUTS, WORDS // RUN_WORDS, RUN_WORDS, 4, 2))
    return tl.reshape(tl.permute(steps, (0, 1, 4, 2, 3)), (OUTPUTS, WORDS * 8))


@triton.jit
def _shuffled(by_output: tl.tensor, OUTPUTS: tl.constexpr) -> tl.tensor:
    """`[OUTPUTS, any]`, in an order in which NVIDIA's matrix instructions give each thread four neighbours."""
    REST: tl.constexpr = by_output.numel // OUTPUTS
    parts = tl.permute(tl.reshape(by_output, (OUTPUTS // 32, 8, 2, 2, REST)), (2, 0, 3, 1, 4))
    return tl.reshape(parts, (OUTPUTS, REST))


@triton.jit
def _starts(layers: tl.tuple, PART: tl.constexpr, is_up: tl.tensor) -> tl.tensor:
    """Of the gate's or the up's tensor. They are chosen as integers: for AMD, Triton 3.6 fails on pointers."""
    gate, up = layers[0][PART], layers[len(layers) - 1][PART]
    if len(layers) == 2:
        gate = tl.where(is_up, up.to(tl.int64), gate.to(tl.int64)).to(gate.dtype)
    return gate


@triton.jit
def _weight_pointers(
    layers: tl.tuple, first_column: tl.tensor, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr
) -> tl.tensor:
    """In lines of 4 words of 8 outputs. Eight threads read one together, and so use each bank of shared memory once."""
    OUTPUTS: tl.constexpr = len(layers) * BLOCK_N
    line, within = tl.arange(0, OUTPUTS * BLOCK_K // 256)[:, None], tl.arange(0, 32)[None, :]
    place = line * 8 % OUTPUTS
    word = line * 8 // OUTPUTS * 4 + within // 8
    pointers = _starts(layers, 0, place >= BLOCK_N) + (
        first_column + place % BLOCK_N + within % 8 + word * layers[0][3]
    )
    return tl.max_contiguous(tl.multiple_of(pointers, [4, 16]), [1, 8])


@triton.jit
def _load_weights(pointers: tl.tensor, OUTPUTS: tl.constexpr) -> tl.tensor:
    """Those lines as shuffled `[OUTPUTS, words]`."""
    lines = tl.reshape(tl.load(pointers), (pointers.numel // OUTPUTS // 4, OUTPUTS // 8, 4, 8))
    return _shuffled(tl.permute(lines, (1, 3, 0, 2)), OUTPUTS)


@triton.jit
def _word_pointers(layers: tl.tuple, PART: tl.constexpr, first_column: tl.tensor, BLOCK_N: tl.constexpr) -> tl.tensor:
    """To a tile's scales or zeros, 32 bits at a time, since Triton fetches nothing narrower ahead."""
    WORDS: tl.constexpr = BLOCK_N * layers[0][PART].dtype.element_ty.primitive_bitwidth // 32
    word = tl.arange(0, len(layers) * WORDS)
    pointers = _starts(layers, PART, word >= WORDS) + first_column
    return pointers.to(tl.pointer_type(tl.float32)) + word % WORDS


@triton.jit
def _load_words(pointers: tl.tensor, offset: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """The values in those words, `offset` values further on, as a shuffled vector."""
    EACH: tl.constexpr = 32 // TYPE.primitive_bitwidth
    OUTPUTS: tl.constexpr = pointers.numel * EACH
    values = tl.load(pointers + offset // EACH).to(tl.int32, bitcast=True)
    if EACH == 4:
        values = _bytes(values)
    elif EACH == 2:
        values = tl.join(values.to(tl.int16), (values >> 16).to(tl.int16))
    return tl.reshape(_shuffled(values, OUTPUTS), (OUTPUTS,)).to(TYPE, bitcast=True)


@triton.jit
def int8_tile(
    x: tl.tensor,
    x_scales: tl.tensor,
    layers: tl.tuple,
    first_column: tl.tensor,
    start: int,
    stop: int,
    GROUP: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    RUN_WORDS: tl.constexpr,
    STAGES: tl.constexpr,
) -> tl.tensor:
    """One tile of `x @ W.T` in float32. `x` and `x_scales` point at each row's first code and first scale.

    Tiles divide the widths, and an up's outputs come after its gate's. The rows are padded to whole tiles.
    """
    OUTPUTS: tl.constexpr = len(layers) * BLOCK_N
    ROWS: tl.constexpr = x.shape[0]
    stride = layers[0][3]
    padded_rows = tl.num_programs(0) * ROWS
    qweight = _weight_pointers(layers, first_column, BLOCK_N, BLOCK_K)
    scales = _word_pointers(layers, 1, first_column, BLOCK_N)
    zeros = _word_pointers(layers, 2, first_column, BLOCK_N)
    x = x[:, None] + tl.arange(0, BLOCK_K)[None, :]

    origin = tl.full((OUTPUTS, ROWS), _ORIGIN_BITS, tl.int32)
    total = tl.zeros((OUTPUTS, ROWS), tl.float32)
    for block in tl.range(start // BLOCK_K, stop // BLOCK_K, num_stages=STAGES):
        values = tl.trans(tl.load(x + block * BLOCK_K))
        packed = _load_weights(qweight + block * (BLOCK_K // 8) * stride, OUTPUTS)
        at = block // (GROUP // BLOCK_K) * stride
        zero = _load_words(zeros, at, tl.uint8)
        scale = _load_words(scales, at, layers[0][1].dtype.element_ty).to(tl.float32)
        x_scale = tl.load(x_scales + 2 * block * padded_rows)
        x_bias = tl.load(x_scales + (2 * block + 1) * padded_rows)

        steps = _lifted_steps(packed, zero, RUN_WORDS)
        sums = tl.dot(steps, values, origin, out_dtype=tl.int32).to(tl.float32, bitcast=True)
        total = tl.fma(tl.fma(sums, x_scale[None, :], x_bias[None, :]), scale[:, None], total)
    total = tl.permute(tl.reshape(total, (2, OUTPUTS // 32, 2, 8, ROWS)), (4, 1, 3, 0, 2))
    return tl.reshape(total, (ROWS, OUTPUTS))


def round_inputs(
    x: Tensor, norm_weight: Tensor | None, eps: float, offset: float, block: int, tile_rows: int, chip: Chip
) -> tuple[Tensor, Tensor]:
    """The codes and scales of `x` `[rows, inputs]` after its norm, if it has one. Rows that pad a tile are not set."""
    rows, inputs = x.shape
    padded_rows = round_up(rows, tile_rows)
    codes = x.new_empty((padded_rows, inputs), dtype=torch.int8)
    scales = x.new_empty((inputs // block, 2, padded_rows), dtype=torch.float32)
    tensors = x, None if norm_weight is None else aligned(norm_weight), codes, scales
    grid = rows, ceil_div(inputs, _CHUNK)
    launch(round_kernel, grid, *tensors, padded_rows, inputs, eps, offset, block, run_words(chip), _CHUNK)
    return codes, scales


def rounded(x: Tensor, block: int) -> Tensor:
    """The reference for what those codes and scales stand for, in float32."""
    blocks = x.float().unflatten(-1, (-1, block))
    scales = blocks.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 127
    return ((blocks / scales).round() * scales).flatten(-2)
