"""`add_lora` in two launches: down to the adapters' rank, split over the inputs, and up to the layers' outputs."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from accelerate_awq.custom_ops.device_registry import FLOAT_TYPES
from accelerate_awq.custom_ops.ops.arguments import OpCall
from accelerate_awq.custom_ops.ops.samples import Arguments
from accelerate_awq.custom_ops.runtime.chips import Chip
from accelerate_awq.custom_ops.runtime.tensor_trees import map_tensors, tensors_in
from accelerate_awq.custom_ops.triton.launching import aligned, launch
from accelerate_awq.custom_ops.triton.projection_kernels import activate, locate, pick
from accelerate_awq.custom_ops.tuning.probes import Noise, Shape, dtypes_of
from accelerate_awq.custom_ops.tuning.tuner import TunableKernel
from accelerate_awq.custom_ops.weights.packing import ceil_div, round_up

_SIDE = tl.constexpr(16)  # rows and ranks in a block: the least that `tl.dot` takes
_STEP = tl.constexpr(32)  # inputs
_COLUMNS = tl.constexpr(64)
_MAX_SPLITS = tl.constexpr(16)
_PROBED_ROWS = 19


@triton.jit(do_not_specialize=["rows"])
def shrink_kernel(
    x: tl.tensor,
    norm_weight: tl.tensor,
    lora_a: tl.tuple,
    scalings: tl.tuple,
    parts: tl.tensor,
    squares: tl.tensor,
    rows: int,
    inputs: int,
    span: int,
    offset: float,
    RANK: tl.constexpr,
) -> None:
    """`parts` is `[splits, rows, layers, RANK]`. `squares` `[splits, rows]` is for the norm, applied later."""
    row = (tl.program_id(0).to(tl.int64) * _SIDE + tl.arange(0, _SIDE))[:, None]
    slot, rank = (
        tl.program_id(1) % len(lora_a),
        (tl.program_id(1) // len(lora_a) * _SIDE + tl.arange(0, _SIDE))[None, :],
    )
    start, weight = tl.program_id(2) * span, pick(lora_a, slot, len(lora_a))
    total, squared = tl.zeros((_SIDE, _SIDE), tl.float32), tl.zeros((_SIDE, _STEP), tl.float32)
    for first in range(start, tl.minimum(start + span, inputs), _STEP):
        k = first + tl.arange(0, _STEP)
        values = tl.load(x + row * inputs + k[None, :], (row < rows) & (k[None, :] < inputs), other=0).to(tl.float32)
        if norm_weight is not None:
            squared += values * values
            values *= tl.load(norm_weight + k[None, :], k[None, :] < inputs, other=0).to(tl.float32) + offset
        weights = tl.load(weight + rank * inputs + k[:, None], (rank < RANK) & (k[:, None] < inputs), other=0)
        total = tl.dot(values, weights.to(tl.float32), total, input_precision="ieee")
    part = tl.program_id(2) * rows + row
    total *= pick(scalings, slot, len(lora_a))
    tl.store(parts + (part * len(lora_a) + slot) * RANK + rank, total, (row < rows) & (rank < RANK))
    if norm_weight is not None:
        tl.store(squares + part, tl.sum(squared, 1, keep_dims=True), (row < rows) & (tl.program_id(1) == 0))


@triton.jit
def _updated(
    base: tl.tensor,
    weight: tl.tensor,
    parts: tl.tensor,
    is_part: tl.tensor,
    factor: tl.tensor,
    column: tl.tensor,
    is_column: tl.tensor,
    inside: tl.tensor,
    RANK: tl.constexpr,
) -> tl.tensor:
    total = tl.zeros((_SIDE, _COLUMNS), tl.float32)
    for first in range(0, RANK, _SIDE):
        rank = first + tl.arange(0, _SIDE)
        low = tl.sum(tl.load(parts[:, :, None] + rank, is_part[:, :, None] & (rank < RANK), other=0), 0)
        weights = tl.load(weight + column * RANK + rank[:, None], is_column & (rank[:, None] < RANK), other=0)
        total = tl.dot(low * factor, weights.to(tl.float32), total, input_precision="ieee")
    return total + tl.load(base, inside, other=0).to(tl.float32)


@triton.jit(do_not_specialize=["rows", "splits"])
def expand_kernel(
    parts: tl.tensor,
    squares: tl.tensor,
    bases: tl.tuple,
    lora_b: tl.tuple,
    outs: tl.tuple,
    rows: int,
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
    part, is_part, factor = split * rows + row, (split < splits) & (row < rows), 1.0
    if squares is not None:
        factor = tl.rsqrt(tl.sum(tl.load(squares + part, is_part, other=0), 0) / inputs + eps)[:, None]
    width, column = pick(WIDTHS, slot, len(outs)), column[None, :]
    at, inside = row[:, None] * width + column, (row[:, None] < rows) & (column < width)
    parts += (part * len(bases) + slot) * RANK
    base, weight = pick(bases, slot, len(outs)), pick(lora_b, slot, len(outs))
    total = _updated(base + at, weight, parts, is_part, factor, column, column < width, inside, RANK)
    if ACTIVATION is not None:
        up = _updated(bases[1] + at, lora_b[1], parts + RANK, is_part, factor, column, column < width, inside, RANK)
        total = activate(total, ACTIVATION) * up
    tl.store(pick(outs, slot, len(outs)) + at, total, inside)


class Adapters(TunableKernel):
    def accepts(self, args: Arguments) -> bool:
        call = OpCall(self.op, args)
        alike = all(len(set(dtypes_of(*each))) == 1 for each in ([call.x, *call.bases], call.lora_a, call.lora_b))
        return alike and all(tensor.dtype in FLOAT_TYPES for tensor in tensors_in(args))

    def shape(self, args: Arguments) -> Shape:
        call = OpCall(self.op, args)
        sizes = (*call.lora_a[0].shape, "+".join(str(len(b)) for b in call.lora_b), call.activation)
        return Shape("rank {}, {} to {}", sizes, dtypes_of(call.x, call.norm_weight, call.lora_a[0], call.lora_b[0]))

    def validate(self, args: Arguments) -> None:
        """The kernels trust these, and a wrong one would reach outside a tensor."""
        call = OpCall(self.op, args)
        (*leading, inputs), rank = call.x.shape, len(call.lora_a[0])
        expected: list[tuple[Tensor | None, Sequence[int]]] = [(call.norm_weight, [inputs])]
        for base, a, b, _ in zip(call.bases, call.lora_a, call.lora_b, call.scalings, strict=True):
            width = len(call.lora_b[0] if call.activation else b)
            expected += [(base, [*leading, width]), (a, [rank, inputs]), (b, [width, rank])]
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
        weights = map_tensors(lambda weight: noise.like(weight) / weight.shape[1] ** 0.5, weights)
        scalings = [1 / (1 + index) for index in range(len(call.bases))]
        return call.replace(**rows, **weights, norm_weight=noise.like(call.norm_weight), scalings=scalings)

    def run(self, config: object, chip: Chip, args: Arguments) -> list[Tensor]:
        self.validate(args)
        call = OpCall(self.op, args)
        x, (rank, inputs), count = aligned(call.x), call.lora_a[0].shape, len(call.bases)
        rows, widths = x.numel() // inputs, tuple(len(b) for b in call.lora_b)
        outs = tuple(base.new_empty(base.shape) for base in call.bases[: 1 if call.activation else None])
        grid = ceil_div(rows, _SIDE.value), count * ceil_div(rank, _SIDE.value)
        wanted = min(ceil_div(4 * chip.processors, max(grid[0], 1) * grid[1]), _MAX_SPLITS.value)
        splits = ceil_div(inputs, span := round_up(ceil_div(inputs, wanted), _STEP.value))
        norm_weight = None if call.norm_weight is None else aligned(call.norm_weight)
        parts = x.new_empty((splits, rows, count, rank), dtype=torch.float32)
        squares = None if norm_weight is None else parts.new_empty((splits, rows))
        lora_a, lora_b, bases = (tuple(map(aligned, each)) for each in (call.lora_a, call.lora_b, call.bases))
        launch(
            *(shrink_kernel, (*grid, splits), x, norm_weight, lora_a, tuple(map(float, call.scalings))),
            *(parts, squares, rows, inputs, span, float(call.offset), rank),
        )
        launch(
            *(expand_kernel, (grid[0], sum(ceil_div(out.shape[-1], _COLUMNS.value) for out in outs)), parts, squares),
            *(bases, lora_b, outs, rows, splits, float(inputs), float(call.eps), rank, widths, call.activation),
            num_stages=1,
        )
        return list(outs)


KERNELS = [Adapters("add_lora")]
