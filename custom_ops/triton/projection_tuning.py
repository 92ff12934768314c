"""The matmul kernels as the tuner sees them."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from accelerate_awq.custom_ops.ops import OPS
from accelerate_awq.custom_ops.ops.arguments import OpCall
from accelerate_awq.custom_ops.ops.samples import Arguments
from accelerate_awq.custom_ops.runtime.chips import Chip
from accelerate_awq.custom_ops.triton import int8_products, projection
from accelerate_awq.custom_ops.triton.row_wise import WIDEST_ROW
from accelerate_awq.custom_ops.triton.tilings import expert_tilings, may_win, row_counts, row_limit, tilings
from accelerate_awq.custom_ops.tuning.probes import Noise, Shape, all_floats, dtypes_of
from accelerate_awq.custom_ops.tuning.tuner import TunableKernel
from accelerate_awq.custom_ops.weights.layouts import ROWS, ROWS_INT8
from accelerate_awq.custom_ops.weights.packing import ceil_div

_MAX_PROBED_ROWS = 2048
_MAX_PROBED_PAIRS = 1024  # of a token and an expert


class Projections(TunableKernel):
    def accepts(self, args: Arguments) -> bool:
        call = projection.Projection.of(self.op, args)
        if (
            call.layout not in (ROWS.name, ROWS_INT8.name)
            or len(call.widths) > 3
            or (call.norm_weight is not None and call.inputs > WIDEST_ROW)
        ):
            return False
        alike = len(set(dtypes_of(*call.scales))) == len(set(dtypes_of(*call.biases))) == 1
        return alike and all_floats(call.x, call.norm_weight, call.scales[0], call.biases[0], call.residual)

    def shape(self, args: Arguments) -> Shape:
        call = projection.Projection.of(self.op, args)
        sizes = (
            call.x.shape[-1],
            "+".join(map(str, call.widths)),
            call.group_size,
            row_limit(call.rows),
            call.activation,
        )
        wording = "{} to {}, group {}, rows to {}" + ", {}" * (call.activation is not None)
        if call.may_round:
            wording += ", int8 allowed"
        return Shape(wording, sizes, dtypes_of(call.x, call.norm_weight, call.scales[0], call.biases[0], call.residual))

    def validate(self, args: Arguments) -> None:
        projection.check_shapes(projection.Projection.of(self.op, args))

    def probe(self, args: Arguments) -> Arguments:
        """The layer's own weights, on small enough inputs that no gate overflows."""
        call, noise = projection.Projection.of(self.op, args), Noise(args[0].device)
        rows = min(call.rows, _MAX_PROBED_ROWS)
        changes = {"x": noise.like(call.x, rows, call.x.shape[-1])}
        if call.residual is not None:
            changes["residual"] = noise.like(call.residual, rows, call.widths[0])
        elif call.norm_weight is not None:
            changes["norm_weight"] = noise.like(call.norm_weight)
        return OpCall(self.op, args).replace(**changes)

    def as_rounded_by(self, config: Any, args: Arguments) -> Arguments | None:
        if config.kind != "int8":
            return None
        call = projection.Projection.of(self.op, args)
        x = call.x.float()
        changes: dict[str, Any] = {}
        if call.norm_weight is not None:
            x = OPS["rms_norm"].reference(x, call.norm_weight.float(), call.eps, call.offset, None)
            changes["norm_weight"] = None
        return OpCall(self.op, args).replace(x=int8_products.rounded(x, config.inputs).to(call.x.dtype), **changes)

    def other_sizes(self, args: Arguments, tokens: int, seqs: int) -> Iterator[Arguments]:
        call = OpCall(self.op, args)
        for rows in row_counts(tokens):
            names = ("x", "residual") if self.op == "linear_residual" else ("x",)
            yield call.replace(**{name: args[0].new_empty((rows, getattr(call, name).shape[-1])) for name in names})

    def candidates(self, args: Arguments, chip: Chip) -> Sequence[projection.Tiling]:
        return tilings(projection.Projection.of(self.op, args), chip)

    def may_win(self, config: Any, chip: Chip, args: Arguments) -> bool:
        return may_win(config, projection.Projection.of(self.op, args), chip)

    def run(self, config: Any, chip: Chip, args: Arguments) -> Any:
        results = projection.project(projection.Projection.of(self.op, args), config, chip)
        return results if self.op == "norm_linears" else results[0]


class Experts(Projections):
    def accepts(self, args: Arguments) -> bool:
        return super().accepts(args) and OpCall(self.op, args).chosen.dtype == torch.int64

    def shape(self, args: Arguments) -> Shape:
        call = OpCall(self.op, args)
        tokens, inputs_each, inputs = call.x.shape
        activation = projection.Projection.of(self.op, args).activation
        sizes = (call.chosen.shape[1], len(call.qweight), inputs, call.out_features, call.group_size, row_limit(tokens))
        wording = "{} of {} experts, {} to {}, group {}, tokens to {}" + ", {}" * (activation is not None)
        return Shape(wording, (*sizes, activation, inputs_each), dtypes_of(call.x, call.scales))

    def probe(self, args: Arguments) -> Arguments:
        """Of a long prompt only a part, for as many fewer experts: the reference takes one pair at a time."""
        call, noise = OpCall(self.op, args), Noise(args[0].device)
        tokens, each = call.chosen.shape
        probed = min(tokens, ceil_div(_MAX_PROBED_PAIRS, each))
        experts = max(len(call.qweight) * probed // tokens, 1)
        chosen = noise.like(call.x, probed, max(experts, each)).argsort(stable=True)[:, :each] % experts
        stacks = {name: getattr(call, name)[:experts] for name in ("qweight", "scales", "zeros")}
        return call.replace(x=noise.like(call.x, probed, *call.x.shape[1:]), chosen=chosen, **stacks)

    def other_sizes(self, args: Arguments, tokens: int, seqs: int) -> Iterator[Arguments]:
        call = OpCall(self.op, args)
        for rows in row_counts(tokens):
            yield call.replace(x=call.x.new_empty((rows, *call.x.shape[1:])), chosen=call.chosen[:1].expand(rows, -1))

    def candidates(self, args: Arguments, chip: Chip) -> Sequence[projection.Tiling]:
        return expert_tilings(projection.Projection.of(self.op, args), chip)


KERNELS = [
    Projections("awq_matmul"),
    Projections("norm_linears"),
    Projections("norm_gated"),
    Projections("linear_residual"),
    Experts("expert_matmul"),
    Experts("expert_gated"),
]
