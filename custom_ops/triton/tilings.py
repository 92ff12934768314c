"""Which tilings are worth timing for a projection. The first is the default, and the last needs no special hardware."""

import math
from dataclasses import replace

import torch

from accelerate_awq.custom_ops.chips import Chip
from accelerate_awq.custom_ops.packing import ceil_div
from accelerate_awq.custom_ops.triton.projection import Job, Tiling

ROW_LIMITS = (1, 4, 16, 32, 64, 128, 256, 512, 1024, 2048)
_MOST_SPLITS = 8


def row_limit(rows: int) -> int:
    """The top of the range of rows that shares a tiling. All beyond the last range share one more."""
    return next((limit for limit in ROW_LIMITS if rows <= limit), 2 * ROW_LIMITS[-1])


def tilings(job: Job, chip: Chip) -> list[Tiling]:
    rows = row_limit(job.rows)
    step = math.gcd(job.group, 64)
    dequantize = Tiling("dequantize", 0, 4096 // step, step, warps=128 // chip.lanes)
    has_dot = chip.has_matrix_units and job.x.dtype != torch.float32
    if rows == 1:
        found = _gemvs(job, chip, rows) + (_small_dots(job, chip, 16)[:1] if has_dot and job.gain is None else [])
    elif not has_dot:
        found = _gemvs(job, chip, rows)[:2] if rows <= 16 else []
    elif rows <= 32:
        found = _small_dots(job, chip, max(rows, 16)) + (_gemvs(job, chip, rows)[:1] if rows <= 4 else [])
    else:
        found = _large_dots(job, chip, rows)
        if rows > 512:  # unpacking once, for a library's matmul, now beats unpacking in every tile
            found.insert(0, dequantize)
    return list(dict.fromkeys([*found, dequantize]))


def _gemvs(job: Job, chip: Chip, rows: int) -> list[Tiling]:
    """A thread takes 4 outputs of 32 inputs, so a narrower tile reaches further along the inputs."""

    def gemv(outputs: int, threads: int, may_split: bool) -> Tiling:
        inputs = threads * 4 // outputs * 32
        splits = _splits(job, chip, rows * 2 * threads // 256, outputs, inputs) if may_split else 1
        return Tiling("gemv", 1, outputs, inputs, splits, threads // chip.lanes)

    # With a norm inside there is no split, which keeps a decoder layer within eight launches.
    may_split = job.gain is None and job.activation is None
    is_wide = sum(job.result_widths) * rows >= 32 * 2 * chip.processors
    found = [gemv(32, 128, False), gemv(16, 128, False), gemv(32, 256, may_split), gemv(64, 128, may_split)]
    if not is_wide:
        found.insert(0, gemv(32, 128, True) if may_split and job.inputs >= 2048 else found[1])
    return found


def _small_dots(job: Job, chip: Chip, rows: int) -> list[Tiling]:
    inputs = 64 if chip.is_rdna and rows > 16 else 128
    wide = _dot(job, chip, rows, 64, inputs)
    return [wide, replace(wide, splits=1 if wide.splits > 1 else 2, stages=4), _dot(job, chip, rows, 32, inputs)]


def _large_dots(job: Job, chip: Chip, rows: int) -> list[Tiling]:
    small = _dot(job, chip, 64, 64, 64)
    large = _dot(job, chip, min(rows, 128), 128, 64)
    fills_the_chip = rows // large.rows * ceil_div(sum(job.result_widths), large.outputs) >= chip.processors
    return [large, small] if fills_the_chip else [small, large]


def _dot(job: Job, chip: Chip, rows: int, outputs: int, inputs: int) -> Tiling:
    """The nearest tile in which a step has one scale, a thread loads 128 bits of it, and the sums fit in registers."""
    inputs = math.gcd(job.group, inputs)
    outputs = max(outputs, 4096 // inputs)
    threads = min(outputs * inputs // 32, outputs // 16 * chip.lanes)
    # A gated block holds two tiles, and RDNA's matrix instructions need twice the registers for their operands.
    sums = 64 >> (job.activation is not None) >> chip.is_rdna
    rows = min(rows, max(sums * threads // outputs, 16))
    blocks = ceil_div(row_limit(job.rows), rows)
    splits = _splits(job, chip, blocks * (1 if rows <= 32 else 2), outputs, 256)
    return Tiling("dot", rows, outputs, inputs, splits, threads // chip.lanes, 3)


def _splits(job: Job, chip: Chip, blocks_per_tile: int, outputs: int, fewest_inputs: int) -> int:
    """Enough for four blocks on each processor, if each still has `fewest_inputs` to sum."""
    blocks = max(blocks_per_tile, 1) * ceil_div(sum(job.result_widths), outputs)
    return max(1, min(4 * chip.processors // blocks, job.inputs // fewest_inputs, _MOST_SPLITS))
