"""Up to three 4-bit layers on one input, with a norm before and a bias, gate or residual after.

No kernel uses atomics or reads what its own launch wrote: a split sum goes to `partials`, and `finish_kernel` adds it.
`qweight`, `scales`, `zeros`, `biases`, `STRIDES` and `WIDTHS` have an entry for each layer, `outs` one for each result.
"""

import triton
import triton.language as tl

from accelerate_awq.custom_ops.triton.dot_products import dot_tile, warp_group_tile
from accelerate_awq.custom_ops.triton.experts import expert_of
from accelerate_awq.custom_ops.triton.int8_products import int8_tile
from accelerate_awq.custom_ops.triton.norm import inverse_rms
from accelerate_awq.custom_ops.triton.overlap import await_inputs
from accelerate_awq.custom_ops.triton.products import gemv_tile, load_steps, scaled
from accelerate_awq.custom_ops.triton.warp_products import thread_row, warp_tile


@triton.jit
def locate(WIDTHS: tl.constexpr, COUNT: tl.constexpr, BLOCK_N: tl.constexpr) -> tl.tuple:
    """Which of the first `COUNT` layers this block works on, and the first of its columns."""
    tile = tl.program_id(1)
    slot = tile * 0
    for index in tl.static_range(COUNT - 1):
        is_later = (slot == index) & (tile * BLOCK_N >= WIDTHS[index])
        tile -= tl.where(is_later, (WIDTHS[index] + BLOCK_N - 1) // BLOCK_N, 0)
        slot += tl.where(is_later, 1, 0)
    return slot, tile * BLOCK_N


@triton.jit
def pick(options: tl.tuple, slot: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    chosen = options[0]
    for index in tl.static_range(1, COUNT):
        chosen = tl.where(slot == index, options[index], chosen)
    return chosen


@triton.jit
def _layer(
    qweight: tl.tuple,
    scales: tl.tuple,
    zeros: tl.tuple,
    STRIDES: tl.tuple,
    WIDTHS: tl.tuple,
    slot: tl.tensor,
    COUNT: tl.constexpr,
) -> tl.tuple:
    tensors = pick(qweight, slot, COUNT), pick(scales, slot, COUNT), pick(zeros, slot, COUNT)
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


@triton.jit
def _keep_partial(
    total: tl.tensor,
    up: tl.tensor,
    partials: tl.tensor,
    slot: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    rows: int,
    WIDTHS: tl.constexpr,
    STARTS: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> None:
    RESULTS: tl.constexpr = len(WIDTHS) if ACTIVATION is None else 1
    partials += (tl.program_id(2) * rows + row[:, None]) * STARTS[len(WIDTHS)] + column[None, :]
    inside = (row[:, None] < rows) & (column[None, :] < pick(WIDTHS, slot, RESULTS))
    tl.store(partials + pick(STARTS, slot, RESULTS), total, inside)
    if ACTIVATION is not None:
        tl.store(partials + STARTS[1], up, inside)


@triton.jit
def _sides(total: tl.tensor, BLOCK_N: tl.constexpr) -> tl.tuple:
    """The gate's and the up's part of a tile, or all of it twice."""
    up = total
    if total.shape[1] > BLOCK_N:
        total, up = tl.split(tl.permute(tl.reshape(total, (total.shape[0], 2, BLOCK_N)), (0, 2, 1)))
    return total, up


@triton.jit
def _rows_at(within: tl.tensor, grouped: tl.tensor, BLOCK_M: tl.constexpr) -> tl.tensor:
    """The rows of the result that lie at these places within this block."""
    row = tl.program_id(0).to(tl.int64) * BLOCK_M + within
    if grouped is not None:
        row = tl.load(grouped + row)
    return row


@triton.jit
def _of_expert(layers: tl.tuple, expert: tl.tensor, inputs: int, GROUP: tl.constexpr) -> tl.tuple:
    own: tl.tuple = ()
    for side in tl.static_range(len(layers)):
        qweight, scales, zeros, stride, width = layers[side]
        groups = expert * (inputs // GROUP) * stride
        own += ((qweight + groups * (GROUP // 8), scales + groups, zeros + groups, stride, width),)
    return own


@triton.jit(do_not_specialize=["rows", "experts"])
def project_kernel(
    x: tl.tensor,
    x_scales: tl.tensor,
    norm_weight: tl.tensor,
    qweight: tl.tuple,
    scales: tl.tuple,
    zeros: tl.tuple,
    biases: tl.tuple,
    residual: tl.tensor,
    outs: tl.tuple,
    partials: tl.tensor,
    chosen: tl.tensor,
    grouped: tl.tensor,
    rows: int,
    experts: int,
    inputs: int,
    span: int,
    eps: float,
    OFFSET: tl.constexpr,
    SHARING: tl.constexpr,
    GROUP: tl.constexpr,
    STRIDES: tl.constexpr,
    WIDTHS: tl.constexpr,
    STARTS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    DOT_TYPE: tl.constexpr,
    PTX: tl.constexpr,
    KIND: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    WARPS: tl.constexpr,
    NORM_BLOCK: tl.constexpr,
    RUN_WORDS: tl.constexpr,
    STAGES: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    """The grid is blocks of rows, tiles of outputs, and spans of inputs. Only a block of one row may have a norm.

    With experts, a row of the result is one token with one of its `chosen` experts, and `SHARING` such rows have the
    same row of `x`. `grouped` then lists each block's rows, which have one expert, and pads them with `rows`.

    Only the kind "int8" has `x_scales`. `inputs` and `span` are no constants, so that layers and splits that differ
    only in them share a binary.
    """
    await_inputs(OVERLAPS)
    slot, first_column = locate(WIDTHS, len(outs), BLOCK_N)
    column = first_column + tl.arange(0, BLOCK_N)
    start = tl.program_id(2) * span
    stop = tl.minimum(start + span, inputs)
    layers: tl.tuple = (_layer(qweight, scales, zeros, STRIDES, WIDTHS, slot, len(outs)),)
    if ACTIVATION is not None:
        layers = layers[0], (qweight[1], scales[1], zeros[1], STRIDES[1], WIDTHS[1])

    first_row, row = _rows_at(0, grouped, BLOCK_M), _rows_at(tl.arange(0, BLOCK_M), grouped, BLOCK_M)
    if chosen is not None:
        if first_row >= rows:
            return
        layers = _of_expert(layers, expert_of(tl.load(chosen + first_row), experts), inputs, GROUP)
    first_input = x + first_row // SHARING * inputs
    factor = 1.0 if norm_weight is None else inverse_rms(first_input, eps, inputs, NORM_BLOCK)

    if KIND == "gemv":
        total = (
            gemv_tile(first_input, norm_weight, OFFSET, layers[0], column, start, stop, GROUP, BLOCK_K, PTX) * factor
        )
        up = total
        if ACTIVATION is not None:
            up = (
                gemv_tile(first_input, norm_weight, OFFSET, layers[1], column, start, stop, GROUP, BLOCK_K, PTX)
                * factor
            )
    elif KIND == "dot":
        x += row // SHARING * inputs
        total = dot_tile(x, row < rows, layers[0], column, start, stop, GROUP, BLOCK_K, DOT_TYPE, PTX)
        up = total
        if ACTIVATION is not None:
            up = dot_tile(x, row < rows, layers[1], column, start, stop, GROUP, BLOCK_K, DOT_TYPE, PTX)
    elif KIND == "int8":
        total = int8_tile(
            x + row * inputs,
            x_scales + row,
            layers,
            first_column,
            start,
            stop,
            GROUP,
            BLOCK_N,
            BLOCK_K,
            RUN_WORDS,
            STAGES,
        )
        total, up = _sides(total, BLOCK_N)
    elif KIND == "warp group":
        x += tl.minimum(row, rows - 1) // SHARING * inputs
        total = warp_group_tile(x, layers, first_column, start, stop, GROUP, BLOCK_N, BLOCK_K, DOT_TYPE, PTX)
        total, up = _sides(total, BLOCK_N)
    else:
        x += tl.minimum(_rows_at(thread_row(WARPS) % BLOCK_M, grouped, BLOCK_M), rows - 1) // SHARING * inputs
        total = warp_tile(
            x,
            norm_weight,
            OFFSET,
            factor,
            layers,
            first_column,
            start,
            stop,
            GROUP,
            BLOCK_M,
            BLOCK_N,
            BLOCK_K,
            STAGES > 1,
            DOT_TYPE,
            PTX,
        )
        total, up = _sides(total, BLOCK_N)

    if partials is None:
        _emit(total, up, biases, residual, outs, slot, row, column, rows, WIDTHS, ACTIVATION)
    else:
        _keep_partial(total, up, partials, slot, row, column, rows, WIDTHS, STARTS, ACTIVATION)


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
    OVERLAPS: tl.constexpr,
) -> None:
    """Add `partials` `[splits, rows, all layers' outputs]` in a fixed order, and end as `project_kernel` would have."""
    await_inputs(OVERLAPS)
    slot, first_column = locate(WIDTHS, len(outs), BLOCK_N)
    column = first_column + tl.arange(0, BLOCK_N)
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
    qweight: tl.tuple,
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
    slot, first_column = locate(WIDTHS, len(qweight), BLOCK_N)
    column = first_column + tl.arange(0, BLOCK_N)
    layer = _layer(qweight, scales, zeros, STRIDES, WIDTHS, slot, len(qweight))
    first = tl.program_id(0) * BLOCK_K
    steps, scale = load_steps(layer, column, first, GROUP, BLOCK_K, TYPE, False)
    dense += (pick(STARTS, slot, len(qweight)) + column[:, None]).to(tl.int64) * INPUTS
    tl.store(dense + first + tl.arange(0, BLOCK_K)[None, :], scaled(steps, scale, TYPE), column[:, None] < layer[4])
