"""Which tilings are worth timing for a projection. The first is the default, and the last needs no special hardware."""

import math
from dataclasses import replace

import torch

from accelerate_awq.custom_ops.runtime.chips import Chip
from accelerate_awq.custom_ops.triton.projection import MAX_SPLITS, Projection, Tiling
from accelerate_awq.custom_ops.weights.packing import ceil_div

ROW_LIMITS = (1, 8, 16, 32, 64, 128, 256, 512, 1024, 2048)

_WARP_OUTPUTS = 32
_WARPS_ON_PROCESSOR = 24  # with 80 registers for each thread


def row_limit(rows: int) -> int:
    """The top of the range of rows that shares a tiling. All beyond the last range share one more."""
    return next((limit for limit in ROW_LIMITS if rows <= limit), 2 * ROW_LIMITS[-1])


def row_counts(most: int) -> list[int]:
    """One number of rows in each range, up to `most`."""
    return [*(limit for limit in ROW_LIMITS if limit < most), most]


def tilings(call: Projection, chip: Chip) -> list[Tiling]:
    rows = row_limit(call.rows)
    step = math.gcd(call.group, 64)
    dequantize = Tiling("dequantize", 0, 4096 // step, step, warps=128 // chip.lanes)
    has_dot = _has_dot(call, chip)
    if rows <= 8 and _has_warp_tiles(call, chip):
        found = _warp_tiles(call, chip, rows, 1)
        found += [] if rows == 1 else _matrix_tiles(call, chip, 16)[::2]
    elif rows == 1:
        found = _gemvs(call, chip, rows)
        found += _matrix_tiles(call, chip, 16)[:1] if has_dot and call.norm_weight is None else []
    elif not has_dot:
        found = _gemvs(call, chip, rows)[:2] if rows <= 16 else []
    else:
        found = _matrix_tiles(call, chip, max(rows, 16))
        found += _gemvs(call, chip, rows)[:1] if rows <= 8 else []
        if rows > 512:  # unpacking once, for a library's matmul, now beats unpacking in every tile
            found.insert(0, dequantize)
    if call.may_round:  # never the default, so only a timing chooses one
        found += _int8_tiles(call, chip, rows)
    return list(dict.fromkeys([*found, dequantize]))


def expert_tilings(call: Projection, chip: Chip) -> list[Tiling]:
    """Tiles of one row take each token's experts by themselves. All others take an expert's tokens together."""
    tokens = row_limit(len(call.x))
    pairs = tokens * call.row_shape[1]
    rows = pairs / call.experts  # of one expert, on average
    gemvs = [Tiling("gemv", 1, outputs, 128 * 128 // outputs, warps=128 // chip.lanes) for outputs in (32, 64)]
    if not _has_dot(call, chip):
        return gemvs
    has_warps = _has_warp_tiles(call, chip)
    alone = _warp_tiles(call, chip, 1, pairs) if has_warps else gemvs
    if tokens == 1:
        found = alone
    elif rows <= 8:
        few = _warp_tiles(call, chip, 8, min(pairs, call.experts))[:1] if has_warps else []
        together = [*few, _matrix_tile(call, chip, 16)]
        found = [alone[0], *together] if rows <= 0.5 else [*together, alone[0]]
    else:
        block = 32 if rows <= 32 else 64
        found = [_matrix_tile(call, chip, block), _matrix_tile(call, chip, 2 * block)]
    return list(dict.fromkeys([*(replace(tiling, splits=1) for tiling in found), gemvs[0]]))


def may_win(tiling: Tiling, call: Projection, chip: Chip) -> bool:
    """With few rows a product costs what reading the weight does, and a 16-bit copy is nine times that."""
    if call.chosen is not None:
        return tiling.kind != "gemv" or call.rows <= call.experts or not _has_dot(call, chip)
    return tiling.kind != "dequantize" or call.rows > (64 if _has_dot(call, chip) else 4)


def _has_dot(call: Projection, chip: Chip) -> bool:
    return chip.has_matrix_units and call.x.dtype != torch.float32


def _has_warp_tiles(call: Projection, chip: Chip) -> bool:
    return chip.backend == "cuda" and _has_dot(call, chip) and _divides(_WARP_OUTPUTS, call)


def _has_warp_groups(call: Projection, chip: Chip) -> bool:
    is_whole = _divides(4 * _WARP_OUTPUTS // call.sides, call) and call.group % 64 == 0
    return chip.target == "sm_90" and _has_dot(call, chip) and is_whole


def _divides(outputs: int, call: Projection) -> bool:
    return all(width % outputs == 0 for width in call.result_widths)


def _warp_tiles(call: Projection, chip: Chip, rows: int, blocks_per_tile: int) -> list[Tiling]:
    """By default as many warps share the inputs as have work, and as let all blocks be on the chip at once."""
    step, tiles = math.gcd(call.group, 128), sum(call.result_widths) // _WARP_OUTPUTS
    room = _WARPS_ON_PROCESSOR // ceil_div(blocks_per_tile * tiles, chip.processors) // call.sides

    def tile(behind: int, splits: int = 1, registers: int = 80) -> Tiling:
        abreast = max(4 // (behind * call.sides), 1)
        if not _divides(abreast * _WARP_OUTPUTS, call):
            behind, abreast = behind * abreast, 1
        warps = behind * abreast * call.sides
        return Tiling(
            "warp", rows, abreast * _WARP_OUTPUTS, behind * step, splits, warps, 1, registers + 16 * (rows > 1)
        )

    behind = next((count for count in (16, 8, 4, 2) if count <= room and count * step < 2 * call.inputs), 1)
    found = [tile(behind), replace(tile(behind), stages=2)]
    if rows == 1 and behind * step < call.inputs:
        found.append(tile(2 * behind, registers=64))
    elif behind > 1:
        found.append(tile(behind // 2))
    if call.norm_weight is None and call.activation is None and call.inputs > 32 * step:
        found.append(tile(4, _splits(call, chip, ceil_div(blocks_per_tile, 2), 2 * _WARP_OUTPUTS, 4 * step)))
    return found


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


def _matrix_tiles(call: Projection, chip: Chip, rows: int) -> list[Tiling]:
    if _has_warp_groups(call, chip):
        tile = _matrix_tile(call, chip, min(rows, 64))
        others = [_dot(call, chip, rows, 64, 128)] if rows <= 32 else [_matrix_tile(call, chip, min(rows, 128))]
        others += [_dot(call, chip, 32, 64, 128)] * (rows == 64)
        longer = replace(tile, inputs=math.gcd(call.group, 128), stages=3, registers=255)
        return [tile, replace(tile, splits=ceil_div(tile.splits, 2)), *others, *[longer] * (rows > 32)]
    if rows <= 32:
        wide = _matrix_tile(call, chip, rows)
        narrow = _dot(call, chip, rows, 32, wide.inputs)
        return [wide, replace(wide, splits=1 if wide.splits > 1 else 2, stages=4), narrow]
    small, large = _dot(call, chip, 64, 64, 64), _dot(call, chip, min(rows, 128), 128, 64)
    fills_the_chip = rows // large.rows * ceil_div(sum(call.result_widths), large.outputs) >= chip.processors
    return [large, small] if fills_the_chip else [small, large]


def _matrix_tile(call: Projection, chip: Chip, rows: int) -> Tiling:
    if _has_warp_groups(call, chip):
        outputs, inputs = 4 * _WARP_OUTPUTS // call.sides, math.gcd(call.group, 128 if rows <= 32 else 64)
        splits = _splits(call, chip, ceil_div(row_limit(call.rows), rows), outputs, 256)
        return Tiling("warp group", rows, outputs, inputs, splits, 4, 4, 168 if rows <= 64 else 255)
    return _dot(call, chip, rows, 64, 128 if rows <= (16 if chip.is_rdna else 32) else 64)


def _dot(call: Projection, chip: Chip, rows: int, outputs: int, inputs: int) -> Tiling:
    """The nearest tile in which a step has one scale, a thread loads 128 bits of it, and the sums fit in registers."""
    inputs = math.gcd(call.group, inputs)
    outputs = max(outputs, 4096 // inputs)
    threads = min(outputs * inputs // 32, outputs // 16 * chip.lanes)
    # A gated block holds two tiles, and RDNA's matrix instructions need twice the registers for their operands.
    sums = 64 // call.sides >> chip.is_rdna
    rows = min(rows, max(sums * threads // outputs, 16))
    blocks = ceil_div(row_limit(call.rows), rows)
    splits = _splits(call, chip, blocks * (1 if rows <= 32 else 2), outputs, 256)
    return Tiling("dot", rows, outputs, inputs, splits, threads // chip.lanes, 3)


def _int8_tiles(call: Projection, chip: Chip, rows: int) -> list[Tiling]:
    """A thread holds each sum twice, as an integer and as a float. So it has at most 64 of them."""
    if not _has_dot(call, chip) or call.group != call.group_size:
        return []
    inputs = math.gcd(call.group, 128)
    most_rows = 32 if chip.is_rdna or chip.target == "sm_100" else 64  # which need more registers for a sum

    def tile(tile_rows: int, all_outputs: int) -> Tiling:
        threads = max(all_outputs, 128) if chip.backend == "cuda" else 2 * all_outputs
        warps = min(threads, all_outputs * inputs // 32) // chip.lanes  # each thread loads 128 bits
        outputs = all_outputs // call.sides
        splits = _splits(call, chip, 2 * ceil_div(rows, tile_rows), outputs, 512)
        return Tiling("int8", tile_rows, outputs, inputs, splits, warps, 3)

    widths = [width for width in (128, 64) if _divides(width // call.sides, call)]
    if not widths:
        return []
    first = tile(min(rows, most_rows), widths[0])
    if rows > 128 and _divides(256 // call.sides, call) and not chip.is_rdna:  # which reads the inputs half as often
        return [first, tile(most_rows, 256)]
    return [first, replace(first, splits=1), tile(32, widths[0])]


def _splits(call: Projection, chip: Chip, blocks_per_tile: int, outputs: int, fewest_inputs: int) -> int:
    """Enough for four blocks on each processor, if each still has `fewest_inputs` to sum."""
    blocks = max(blocks_per_tile, 1) * ceil_div(sum(call.result_widths), outputs)
    return max(1, min(4 * chip.processors // blocks, call.inputs // fewest_inputs, MAX_SPLITS))
