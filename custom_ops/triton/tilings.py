"""Which tilings are worth timing for a projection. The first is the default, and the last needs no special hardware."""

import math
from dataclasses import replace

import torch

from accelerate_awq.custom_ops.chips import Chip
from accelerate_awq.custom_ops.packing import ceil_div
from accelerate_awq.custom_ops.triton.projection import MAX_SPLITS, Projection, Tiling

ROW_LIMITS = (1, 4, 16, 32, 64, 128, 256, 512, 1024, 2048)


def row_limit(rows: int) -> int:
    """The top of the range of rows that shares a tiling. All beyond the last range share one more."""
    return next((limit for limit in ROW_LIMITS if rows <= limit), 2 * ROW_LIMITS[-1])


def tilings(call: Projection, chip: Chip) -> list[Tiling]:
    rows = row_limit(call.rows)
    step = math.gcd(call.group, 64)
    dequantize = Tiling("dequantize", 0, 4096 // step, step, warps=128 // chip.lanes)
    has_dot = _has_dot(call, chip)
    if rows == 1:
        found = _gemvs(call, chip, rows) + (
            _small_dots(call, chip, 16)[:1] if has_dot and call.norm_weight is None else []
        )
    elif not has_dot:
        found = _gemvs(call, chip, rows)[:2] if rows <= 16 else []
    elif rows <= 32:
        found = _small_dots(call, chip, max(rows, 16)) + (_gemvs(call, chip, rows)[:1] if rows <= 4 else [])
    else:
        found = _large_dots(call, chip, rows)
        if rows > 512:  # unpacking once, for a library's matmul, now beats unpacking in every tile
            found.insert(0, dequantize)
    return list(dict.fromkeys([*found, dequantize]))


def may_win(tiling: Tiling, call: Projection, chip: Chip) -> bool:
    """With few rows a product costs what reading the weight does, and a 16-bit copy is nine times that."""
    return tiling.kind != "dequantize" or call.rows > (64 if _has_dot(call, chip) else 4)


def _has_dot(call: Projection, chip: Chip) -> bool:
    return chip.has_matrix_units and call.x.dtype != torch.float32


def _gemvs(call: Projection, chip: Chip, rows: int) -> list[Tiling]:
    """A thread takes 4 outputs of 32 inputs, so a narrower tile reaches further along the inputs."""

    def gemv(outputs: int, threads: int, may_split: bool) -> Tiling:
        inputs = threads * 4 // outputs * 32
        splits = _splits(call, chip, rows * 2 * threads // 256, outputs, inputs) if may_split else 1
        return Tiling("gemv", 1, outputs, inputs, splits, threads // chip.lanes)

    # With a norm inside there is no split, which keeps a decoder layer within eight launches.
    may_split = call.norm_weight is None and call.activation is None
    is_wide = sum(call.result_widths) * rows >= 32 * 2 * chip.processors
    found = [gemv(32, 128, False), gemv(16, 128, False), gemv(32, 256, may_split), gemv(64, 128, may_split)]
    if not is_wide:
        found.insert(0, gemv(32, 128, True) if may_split and call.inputs >= 2048 else found[1])
    return found


def _small_dots(call: Projection, chip: Chip, rows: int) -> list[Tiling]:
    inputs = 64 if chip.is_rdna and rows > 16 else 128
    wide = _dot(call, chip, rows, 64, inputs)
    return [wide, replace(wide, splits=1 if wide.splits > 1 else 2, stages=4), _dot(call, chip, rows, 32, inputs)]


def _large_dots(call: Projection, chip: Chip, rows: int) -> list[Tiling]:
    small = _dot(call, chip, 64, 64, 64)
    large = _dot(call, chip, min(rows, 128), 128, 64)
    fills_the_chip = rows // large.rows * ceil_div(sum(call.result_widths), large.outputs) >= chip.processors
    return [large, small] if fills_the_chip else [small, large]


def _dot(call: Projection, chip: Chip, rows: int, outputs: int, inputs: int) -> Tiling:
    """The nearest tile in which a step has one scale, a thread loads 128 bits of it, and the sums fit in registers."""
    inputs = math.gcd(call.group, inputs)
    outputs = max(outputs, 4096 // inputs)
    threads = min(outputs * inputs // 32, outputs // 16 * chip.lanes)
    # A gated block holds two tiles, and RDNA's matrix instructions need twice the registers for their operands.
    sums = 64 >> (call.activation is not None) >> chip.is_rdna
    rows = min(rows, max(sums * threads // outputs, 16))
    blocks = ceil_div(row_limit(call.rows), rows)
    splits = _splits(call, chip, blocks * (1 if rows <= 32 else 2), outputs, 256)
    return Tiling("dot", rows, outputs, inputs, splits, threads // chip.lanes, 3)


def _splits(call: Projection, chip: Chip, blocks_per_tile: int, outputs: int, fewest_inputs: int) -> int:
    """Enough for four blocks on each processor, if each still has `fewest_inputs` to sum."""
    blocks = max(blocks_per_tile, 1) * ceil_div(sum(call.result_widths), outputs)
    return max(1, min(4 * chip.processors // blocks, call.inputs // fewest_inputs, MAX_SPLITS))
