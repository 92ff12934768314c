"""Up to three 4-bit layers on one input, with a norm before and a bias, gate or residual after.

No kernel uses atomics or reads what its own launch wrote: a split sum goes to `partials`, and `finish_kernel` adds it.
`words`, `scales`, `zeros`, `biases`, `STRIDES` and `WIDTHS` have an entry for each layer, `outs` one for each result.
"""

import triton
import triton.language as tl

from accelerate_awq.custom_ops.triton.norm import inverse_rms
from accelerate_awq.custom_ops.triton.products import dot_tile, gemv_tile, load_steps, scaled


@triton.jit
def locate(WIDTHS: tl.constexpr, COUNT: tl.constexpr, BLOCK_N: tl.constexpr) -> tl.tuple:
    """Which of the first `COUNT` layers this block works on, and which of its columns."""
    tile = tl.program_id(1)
    slot = tile * 0
    for index in tl.static_range(COUNT - 1):
        is_later = (slot == index) & (tile * BLOCK_N >= WIDTHS[index])
        tile -= tl.where(is_later, (WIDTHS[index] + BLOCK_N - 1) // BLOCK_N, 0)
        slot += tl.where(is_later, 1, 0)
    return slot, tile * BLOCK_N + tl.arange(0, BLOCK_N)


@triton.jit
def pick(options: tl.tuple, slot: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    chosen = options[0]
    for index in tl.static_range(1, COUNT):
        chosen = tl.where(slot == index, options[index], chosen)
    return chosen


@triton.jit
def _layer(
    words: tl.tuple,
    scales: tl.tuple,
    zeros: tl.tuple,
    STRIDES: tl.tuple,
    WIDTHS: tl.tuple,
    slot: tl.tensor,
    COUNT: tl.constexpr,
) -> tl.tuple:
    tensors = pick(words, slot, COUNT), pick(scales, slot, COUNT), pick(zeros, slot, COUNT)
    return tensors[0], tensors[1], tensors[2], pick(STRIDES, slot, COUNT), pick(WIDTHS, slot, COUNT)


@triton.jit
def activate(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "silu":
        share = tl.sigmoid(x)
    elif ACTIVATION == "gelu_tanh":
        share = tl.sigmoid(1.5957691216 * (x + 0.044715 * x * x * x))
    else:
        share = 0.5 + 0.5 * tl.erf(x * 0.7071067812)
    return x * share


@triton.jit
def _emit(
    total: tl.tensor,
    up: tl.tensor,
    biases: tl.tuple,
    residual: tl.tensor,
    outs: tl.tuple,
    slot: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    rows: int,
    WIDTHS: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> None:
    width = pick(WIDTHS, slot, len(outs))
    row, column = row[:, None], column[None, :]
    inside = (row < rows) & (column < width)
    if biases is not None:
        total += tl.load(pick(biases, slot, len(outs)) + column, column < width, other=0).to(tl.float32)
    if ACTIVATION is not None:
        if biases is not None:
            up += tl.load(biases[1] + column, column < width, other=0).to(tl.float32)
        total = activate(total, ACTIVATION) * up
    if residual is not None:
        total += tl.load(residual + row * width + column, inside, other=0).to(tl.float32)
    tl.store(pick(outs, slot, len(outs)) + row * width + column, total, inside)


@triton.jit(do_not_specialize=["rows"])
def project_kernel(
    x: tl.tensor,
    norm_weight: tl.tensor,
    words: tl.tuple,
    scales: tl.tuple,
    zeros: tl.tuple,
    biases: tl.tuple,
    residual: tl.tensor,
    outs: tl.tuple,
    partials: tl.tensor,
    rows: int,
    inputs: int,
    span: int,
    eps: float,
    OFFSET: tl.constexpr,
    GROUP: tl.constexpr,
    STRIDES: tl.constexpr,
    WIDTHS: tl.constexpr,
    STARTS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    DOT_TYPE: tl.constexpr,
    PTX: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """The grid is blocks of rows, tiles of outputs, and spans of inputs. A `BLOCK_M` of 1 is the GEMV.

    `inputs` and `span` are no constants, so that layers and splits that differ only in them share a binary.
    """
    slot, column = locate(WIDTHS, len(outs), BLOCK_N)
    first_row = tl.program_id(0).to(tl.int64) * BLOCK_M
    row = first_row + tl.arange(0, BLOCK_M)
    start = tl.program_id(2) * span
    stop = tl.minimum(start + span, inputs)
    layer = _layer(words, scales, zeros, STRIDES, WIDTHS, slot, len(outs))
    if ACTIVATION is not None:
        up_layer = words[1], scales[1], zeros[1], STRIDES[1], WIDTHS[1]

    if BLOCK_M == 1:
        x += first_row * inputs
        factor = 1.0 if norm_weight is None else inverse_rms(x, eps, inputs)
        total = gemv_tile(x, norm_weight, OFFSET, layer, column, start, stop, GROUP, BLOCK_K) * factor
        up = total
        if ACTIVATION is not None:
            up = gemv_tile(x, norm_weight, OFFSET, up_layer, column, start, stop, GROUP, BLOCK_K) * factor
    else:
        total = dot_tile(x + row * inputs, row < rows, layer, column, start, stop, GROUP, BLOCK_K, DOT_TYPE, PTX)
        up = total
        if ACTIVATION is not None:
            up = dot_tile(x + row * inputs, row < rows, up_layer, column, start, stop, GROUP, BLOCK_K, DOT_TYPE, PTX)

    if partials is None:
        _emit(total, up, biases, residual, outs, slot, row, column, rows, WIDTHS, ACTIVATION)
    else:
        partials += (tl.program_id(2) * rows + row[:, None]) * STARTS[len(words)] + column[None, :]
        inside = (row[:, None] < rows) & (column[None, :] < layer[4])
        tl.store(partials + pick(STARTS, slot, len(outs)), total, inside)
        if ACTIVATION is not None:
            tl.store(partials + STARTS[1], up, inside)


@triton.jit(do_not_specialize=["rows", "splits"])
def finish_kernel(
    partials: tl.tensor,
    biases: tl.tuple,
    residual: tl.tensor,
    outs: tl.tuple,
    rows: int,
    splits: int,
    WIDTHS: tl.constexpr,
    STARTS: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Add `partials` `[splits, rows, all layers' outputs]` in a fixed order, and end as `project_kernel` would have."""
    slot, column = locate(WIDTHS, len(outs), BLOCK_N)
    row = tl.program_id(0).to(tl.int64) + tl.arange(0, 1)
    inside = column[None, :] < pick(WIDTHS, slot, len(outs))
    total, up = tl.zeros((1, BLOCK_N), tl.float32), tl.zeros((1, BLOCK_N), tl.float32)
    for split in tl.static_range(MAX_SPLITS):
        inside &= split < splits
        part = partials + (split * rows + row[:, None]) * STARTS[len(WIDTHS)] + column[None, :]
        total += tl.load(part + pick(STARTS, slot, len(outs)), inside, other=0).to(tl.float32)
        if ACTIVATION is not None:
            up += tl.load(part + STARTS[1], inside, other=0).to(tl.float32)
    _emit(total, up, biases, residual, outs, slot, row, column, rows, WIDTHS, ACTIVATION)


@triton.jit
def dequantize_kernel(
    dense: tl.tensor,
    words: tl.tuple,
    scales: tl.tuple,
    zeros: tl.tuple,
    INPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    STRIDES: tl.constexpr,
    WIDTHS: tl.constexpr,
    STARTS: tl.constexpr,
    TYPE: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Write the layers' weights one under another, as `[all outputs, INPUTS]`."""
    slot, column = locate(WIDTHS, len(words), BLOCK_N)
    layer = _layer(words, scales, zeros, STRIDES, WIDTHS, slot, len(words))
    first = tl.program_id(0) * BLOCK_K
    steps, scale = load_steps(layer, column, first, GROUP, BLOCK_K, TYPE, False)
    dense += (pick(STARTS, slot, len(words)) + column[:, None]).to(tl.int64) * INPUTS
    tl.store(dense + first + tl.arange(0, BLOCK_K)[None, :], scaled(steps, scale, TYPE), column[:, None] < layer[4])
