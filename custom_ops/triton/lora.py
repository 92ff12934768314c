"""`add_lora` in two launches: down to the adapters' rank, split over the inputs, and up to the layers' outputs."""

import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from accelerate_awq.custom_ops.ops.add_lora import NO_ADAPTER
from accelerate_awq.custom_ops.ops.arguments import OpCall
from accelerate_awq.custom_ops.ops.samples import Arguments
from accelerate_awq.custom_ops.runtime.chips import Chip
from accelerate_awq.custom_ops.runtime.tensor_trees import map_tensors
from accelerate_awq.custom_ops.triton.launching import aligned, launch, register_options
from accelerate_awq.custom_ops.triton.projection_kernels import activate, locate, pick
from accelerate_awq.custom_ops.tuning.probes import Noise, Shape, all_floats, dtypes_of
from accelerate_awq.custom_ops.tuning.tuner import TunableKernel
from accelerate_awq.custom_ops.weights.packing import ceil_div, round_up

_SIDE = tl.constexpr(16)  # rows and ranks in a block: the least that `tl.dot` takes
_STEP = tl.constexpr(32)  # inputs
_COLUMNS = tl.constexpr(64)
_MAX_SPLITS = tl.constexpr(16)
_PROBED_ROWS = 19


@triton.jit
def _adapters_of(adapter_ids: tl.tensor, row: tl.tensor, rows: int, adapters: int) -> tl.tensor:
    """A row without an adapter, or past the end, gets the number `adapters`."""
    if adapter_ids is None:
        ids = tl.where(row < rows, 0, adapters)
    else:
        ids = tl.load(adapter_ids + row, row < rows, other=-1).to(tl.int32)
    return tl.where(ids < 0, adapters, ids)


@triton.jit(do_not_specialize=["rows", "adapters"])
def shrink_kernel(
    x: tl.tensor,
    norm_weight: tl.tensor,
    lora_a: tl.tuple,
    scalings: tl.tuple,
    adapter_ids: tl.tensor,
    parts: tl.tensor,
    squares: tl.tensor,
    rows: int,
    adapters: int,
    inputs: int,
    span: int,
    offset: float,
    RANK: tl.constexpr,
) -> None:
    """`parts` is `[splits, rows, layers, RANK]`. `squares` `[splits, rows]` is for the norm, applied later.

    A block of rows has a program for each adapter, which reads nothing more if none of the rows is its own.
    """
    adapter = tl.program_id(0) % adapters
    row = ((tl.program_id(0) // adapters).to(tl.int64) * _SIDE + tl.arange(0, _SIDE))[:, None]
    is_own = _adapters_of(adapter_ids, row, rows, adapters) == adapter
    slot = tl.program_id(1) % len(lora_a)
    rank = (tl.program_id(1) // len(lora_a) * _SIDE + tl.arange(0, _SIDE))[None, :]
    weight = pick(lora_a, slot, len(lora_a)) + adapter.to(tl.int64) * RANK * inputs
    start = tl.program_id(2) * span
    stop = tl.minimum(start + span * tl.max(is_own.to(tl.int32)), inputs)
    total, squared = tl.zeros((_SIDE, _SIDE), tl.float32), tl.zeros((_SIDE, _STEP), tl.float32)
    for first in range(start, stop, _STEP):
        k = first + tl.arange(0, _STEP)
        values = tl.load(x + row * inputs + k[None, :], is_own & (k[None, :] < inputs), other=0).to(tl.float32)
        if norm_weight is not None:
            squared += values * values
            values *= tl.load(norm_weight + k[None, :], k[None, :] < inputs, other=0).to(tl.float32) + offset
        weights = tl.load(weight + rank * inputs + k[:, None], (rank < RANK) & (k[:, None] < inputs), other=0)
        total = tl.dot(values, weights.to(tl.float32), total, input_precision="ieee")
    part = tl.program_id(2) * rows + row
    total *= pick(scalings, slot, len(lora_a))
    tl.store(parts + (part * len(lora_a) + slot) * RANK + rank, total, is_own & (rank < RANK))
    if norm_weight is not None:
        tl.store(squares + part, tl.sum(squared, 1, keep_dims=True), is_own & (tl.program_id(1) == 0))


@triton.jit
def _update(
    stack: tl.tensor,
    ids: tl.tensor,
    adapters: int,
    parts: tl.tensor,
    is_part: tl.tensor,
    factor: tl.tensor,
    column: tl.tensor,
    width: tl.tensor,
    RANK: tl.constexpr,
) -> tl.tensor:
    """One product for each adapter that the block's rows have."""
    total = tl.zeros((_SIDE, _COLUMNS), tl.float32)
    for first in range(0, RANK, _SIDE):
        rank = first + tl.arange(0, _SIDE)
        low = tl.sum(tl.load(parts[:, :, None] + rank, is_part[:, :, None] & (rank < RANK), other=0), 0) * factor
        adapter = tl.min(ids, 0)
        while adapter < adapters:
            at = (adapter.to(tl.int64) * width + column) * RANK + rank[:, None]
            weights = tl.load(stack + at, (column < width) & (rank[:, None] < RANK), other=0)
            product = tl.dot(low, weights.to(tl.float32), input_precision="ieee")
            total += tl.where(ids[:, None] == adapter, product, 0.0)
            adapter = tl.min(tl.where(ids > adapter, ids, adapters), 0)
    return total


@triton.jit(do_not_specialize=["rows", "adapters", "splits"])
def expand_kernel(
    parts: tl.tensor,
    squares: tl.tensor,
    bases: tl.tuple,
    lora_b: tl.tuple,
    adapter_ids: tl.tensor,
    outs: tl.tuple,
    rows: int,
    adapters: int,
    splits: int,
    inputs: float,
    eps: float,
    RANK: tl.constexpr,
    WIDTHS: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> None:
    slot, first_column = locate(WIDTHS, len(outs), _COLUMNS)
    column = first_column + tl.arange(0, _COLUMNS)
    row, split = tl.program_id(0).to(tl.int64) * _SIDE + tl.arange(0, _SIDE), tl.arange(0, _MAX_SPLITS)[:, None]
    ids = _adapters_of(adapter_ids, row, rows, adapters)
    part, is_part, factor = split * rows + row, (split < splits) & (ids < adapters), 1.0
    if squares is not None:
        mean_square = tl.sum(tl.load(squares + part, is_part, other=0), 0) / inputs
        factor = tl.rsqrt(tl.where(ids < adapters, mean_square + eps, 1.0))[:, None]
    width, column = pick(WIDTHS, slot, len(outs)), column[None, :]
    at, inside = row[:, None] * width + column, (row[:, None] < rows) & (column < width)
    parts += (part * len(bases) + slot) * RANK
    total = _update(pick(lora_b, slot, len(outs)), ids, adapters, parts, is_part, factor, column, width, RANK)
    total += tl.load(pick(bases, slot, len(outs)) + at, inside, other=0).to(tl.float32)
    if ACTIVATION is not None:
        up = _update(lora_b[1], ids, adapters, parts + RANK, is_part, factor, column, width, RANK)
        up += tl.load(bases[1] + at, inside, other=0).to(tl.float32)
        total = activate(total, ACTIVATION) * up
    tl.store(pick(outs, slot, len(outs)) + at, total, inside)


class Adapters(TunableKernel):
    def accepts(self, args: Arguments) -> bool:
        call = OpCall(self.op, args)
        alike = all(len(set(dtypes_of(*each))) == 1 for each in ([call.x, *call.bases], call.lora_a, call.lora_b))
        return alike and all_floats(call.x, call.norm_weight, call.lora_a[0], call.lora_b[0])

    def shape(self, args: Arguments) -> Shape:
        call = OpCall(self.op, args)
        sizes = (*call.lora_a[0].shape[-2:], "+".join(str(b.shape[-2]) for b in call.lora_b), call.activation)
        dtypes = dtypes_of(call.x, call.norm_weight, call.lora_a[0], call.lora_b[0], call.adapter_ids)
        return Shape("rank {}, {} to {}", sizes, dtypes)

    def validate(self, args: Arguments) -> None:
        """The kernels trust these, and a wrong one would reach outside a tensor."""
        call = OpCall(self.op, args)
        (*leading, inputs), rank = call.x.shape, call.lora_a[0].shape[-2]
        stack = [] if call.adapter_ids is None else [len(call.lora_a[0])]
        expected: list[tuple[Tensor | None, Sequence[int]]] = [(call.norm_weight, [inputs])]
        expected.append((call.adapter_ids, [math.prod(leading)]))
        for base, a, b, _ in zip(call.bases, call.lora_a, call.lora_b, call.scalings, strict=True):
            width = (call.lora_b[0] if call.activation else b).shape[-2]
            expected += [(base, [*leading, width]), (a, [*stack, rank, inputs]), (b, [*stack, width, rank])]
        for tensor, shape in expected:
            if tensor is not None and (list(tensor.shape) != shape or tensor.device != call.x.device):
                found = f"a tensor of shape {list(tensor.shape)} on {tensor.device}"
                raise RuntimeError(f"{found} does not fit: expected {shape} on {call.x.device}")
        if call.activation and len(call.bases) != 2:
            raise RuntimeError(f"an activation takes a gate and an up, not {len(call.bases)} layers")

    def probe(self, args: Arguments) -> Arguments:
        """An adapter that has not been trained is all zeros, so the weights are made up too."""
        call, noise = OpCall(self.op, args), Noise(args[0].device)
        rows = map_tensors(lambda x: noise.like(x, _PROBED_ROWS, x.shape[-1]), {"x": call.x, "bases": call.bases})
        weights = {"lora_a": call.lora_a, "lora_b": call.lora_b}
        weights = map_tensors(lambda weight: noise.like(weight) / weight.shape[-1] ** 0.5, weights)
        scalings = [1 / (1 + index) for index in range(len(call.bases))]
        if call.adapter_ids is not None:
            ids = torch.arange(_PROBED_ROWS, dtype=call.adapter_ids.dtype, device=call.x.device)
            rows["adapter_ids"] = ids % (len(call.lora_a[0]) + 1) + NO_ADAPTER
        return call.replace(**rows, **weights, norm_weight=noise.like(call.norm_weight), scalings=scalings)

    def run(self, config: object, chip: Chip, args: Arguments) -> list[Tensor]:
        self.validate(args)
        call = OpCall(self.op, args)
        x, (rank, inputs), count = aligned(call.x), call.lora_a[0].shape[-2:], len(call.bases)
        rows, widths = x.numel() // inputs, tuple(b.shape[-2] for b in call.lora_b)
        ids, adapters = (None, 1) if call.adapter_ids is None else (aligned(call.adapter_ids), len(call.lora_a[0]))
        outs = tuple(base.new_empty(base.shape) for base in call.bases[: 1 if call.activation else None])
        grid = ceil_div(rows, _SIDE.value), count * ceil_div(rank, _SIDE.value)
        wanted = min(ceil_div(4 * chip.processors, max(grid[0], 1) * grid[1]), _MAX_SPLITS.value)
        splits = ceil_div(inputs, span := round_up(ceil_div(inputs, wanted), _STEP.value))
        norm_weight = None if call.norm_weight is None else aligned(call.norm_weight)
        parts = x.new_empty((splits, rows, count, rank), dtype=torch.float32)
        squares = None if norm_weight is None else parts.new_empty((splits, rows))
        lora_a, lora_b, bases = (tuple(map(aligned, each)) for each in (call.lora_a, call.lora_b, call.bases))
        launch(
            *(shrink_kernel, (grid[0] * adapters, grid[1], splits), x, norm_weight, lora_a),
            *(
                tuple(map(float, call.scalings)),
                ids,
                parts,
                squares,
                rows,
                adapters,
                inputs,
                span,
                float(call.offset),
                rank,
            ),
        )
        launch(
            *(expand_kernel, (grid[0], sum(ceil_div(out.shape[-1], _COLUMNS.value) for out in outs)), parts, squares),
            *(bases, lora_b, ids, outs, rows, adapters, splits, float(inputs), float(call.eps)),
            *(rank, widths, call.activation),
            **register_options(chip, warps=4, registers=255),
        )
        return list(outs)


KERNELS = [Adapters("add_lora")]
