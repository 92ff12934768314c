"""`screened_head`: its launches, and how the tuner holds them against reading the head whole."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import triton
from torch import Tensor

from accelerate_awq.custom_ops.device_registry import FLOAT_TYPES
from accelerate_awq.custom_ops.ops.arguments import OpCall
from accelerate_awq.custom_ops.ops.samples import Arguments
from accelerate_awq.custom_ops.runtime.chips import Chip
from accelerate_awq.custom_ops.triton import screening_kernels as kernels
from accelerate_awq.custom_ops.triton.launching import aligned, launch, overlap_options, register_options
from accelerate_awq.custom_ops.tuning.probes import Noise, Shape, dtypes_of
from accelerate_awq.custom_ops.tuning.tuner import REFERENCE, TunableKernel
from accelerate_awq.custom_ops.weights.packing import ceil_div

_WIDEST = 16384
_SQUARES = 8  # of outputs, in a tile
_TOKENS = 128  # among which a block looks for survivors
_PROBED_K = 32


class Screens(TunableKernel):
    def accepts(self, args: Arguments) -> bool:
        call = OpCall(self.op, args)
        inputs = call.weight.shape[1]
        fits = inputs % kernels.SIDE.value == 0 and inputs <= _WIDEST and call.k <= kernels.GROUPS.value
        return bool(fits and call.x.dtype in FLOAT_TYPES and call.x.dtype == call.weight.dtype)

    def shape(self, args: Arguments) -> Shape:
        call = OpCall(self.op, args)
        outputs, inputs = call.weight.shape
        sizes = inputs, outputs, call.x.shape[:-1].numel(), call.lowered is None
        return Shape("{} to {}, batch {}", sizes, dtypes_of(call.x, call.norm_weight, call.bias))

    def validate(self, args: Arguments) -> None:
        _check_shapes(OpCall(self.op, args))

    def probe(self, args: Arguments) -> Arguments:
        """Logits of noise have no clear best, so many tokens survive: it is the screen's hard case."""
        call = OpCall(self.op, args)
        lowered = None if call.lowered is None else torch.zeros_like(call.lowered)
        return call.replace(x=Noise(call.x.device).like(call.x), lowered=lowered, k=min(_PROBED_K, len(call.weight)))

    def other_sizes(self, args: Arguments, tokens: int, seqs: int) -> Iterator[Arguments]:
        call = OpCall(self.op, args)
        yield call.replace(lowered=None)
        yield call.replace(lowered=call.x.new_empty((*call.x.shape[:-1], len(call.weight)), dtype=torch.bool))

    def candidates(self, args: Arguments, chip: Chip) -> Sequence[str]:
        return ["screened", REFERENCE]

    def run(self, config: Any, chip: Chip, args: Arguments) -> Tensor:
        return screen(OpCall(self.op, args), chip)


def _check_shapes(call: OpCall) -> None:
    """The kernels trust these, and a wrong one would read outside a tensor."""
    (outputs, inputs), rows, side = call.weight.shape, call.x.shape[:-1], kernels.SIDE.value
    expected = {
        "x": (*rows, inputs),
        "norm_weight": (inputs,),
        "bias": (outputs,),
        "codes": (ceil_div(outputs, side), inputs // side, 3, side, 4),
        "bounds": (3, outputs),
        "columns": (2, inputs),
        "lowered": (*rows, outputs),
    }
    for name, shape in expected.items():
        tensor = getattr(call, name)
        if tensor is not None and (tensor.shape != shape or tensor.device != call.weight.device):
            raise RuntimeError(f"{name} has the shape {list(tensor.shape)} on {tensor.device}, expected {list(shape)}")


def screen(call: OpCall, chip: Chip) -> Tensor:
    _check_shapes(call)
    call = OpCall(call.op, tuple(aligned(item) if isinstance(item, Tensor) else item for item in call.args))
    outputs, inputs = call.weight.shape
    x = call.x.view(-1, inputs)
    rows, tiles = len(x), ceil_div(outputs, _SQUARES * kernels.SIDE.value)
    normed = torch.empty_like(x)
    factors, sums, ceilings, floors, out = (
        x.new_empty((rows, width), dtype=torch.float32) for width in (inputs, 4, outputs, tiles, outputs)
    )
    shared = {"INPUTS": inputs, "BLOCK": triton.next_power_of_2(inputs)} | overlap_options(chip)
    launch(
        kernels.prepare_kernel,
        (rows,),
        *(x, call.norm_weight, call.columns, normed, factors, sums, call.eps, call.offset),
        **shared,
    )
    launch(
        kernels.bound_kernel,
        (rows, tiles),
        *(normed, factors, sums, call.weight, call.bias, call.codes.view(torch.int32), call.bounds, call.lowered),
        *(ceilings, floors),
        OUTPUTS=outputs,
        ROUNDING=torch.finfo(x.dtype).eps,
        SQUARES=_SQUARES,
        **shared,
        **register_options(chip, _SQUARES * 32 // chip.lanes, 80),
    )
    launch(
        kernels.survivors_kernel,
        (rows, ceil_div(outputs, _TOKENS)),
        *(normed, call.weight, call.bias, ceilings, floors, out, call.k),
        OUTPUTS=outputs,
        TILES=tiles,
        TOKENS=_TOKENS,
        **shared,
    )
    return out.view(*call.x.shape[:-1], outputs)


KERNELS = [Screens("screened_head")]
