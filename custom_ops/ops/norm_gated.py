"""A norm and the gate and up projections of an MLP, with their activation."""

from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from accelerate_awq.custom_ops.ops.activations import ACTIVATIONS
from accelerate_awq.custom_ops.ops.norm_linears import make_inputs as norm_linears_inputs
from accelerate_awq.custom_ops.ops.norm_linears import reference as norm_linears
from accelerate_awq.custom_ops.ops.registry import Op, register_op
from accelerate_awq.custom_ops.ops.samples import Arguments, LayerShape, Samples


def reference(
    x: Tensor,
    norm_weight: Tensor | None,
    eps: float,
    offset: float,
    weights: Sequence[Tensor],
    scales: Sequence[Tensor],
    zeros: Sequence[Tensor],
    biases: Sequence[Tensor | None],
    layout: str,
    group_size: int,
    out_features: Sequence[int],
    activation: str,
) -> Tensor:
    """`activation(gate) * up`, where gate and up are two `norm_linears`, or the halves of one."""
    parts = norm_linears(x, norm_weight, eps, offset, weights, scales, zeros, biases, layout, group_size, out_features)
    gate, up = parts if len(parts) == 2 else parts[0].chunk(2, dim=-1)
    return ACTIVATIONS[activation](gate) * up


def make_inputs(samples: Samples, *sizes: Any, activation: str = "silu", **options: Any) -> Arguments:
    return *norm_linears_inputs(samples, *sizes, **options), activation


def model_inputs(samples: Samples, layer: LayerShape) -> Iterator[Arguments]:
    for rows in layer.row_counts:
        yield make_inputs(samples, rows, layer.hidden, [layer.intermediate] * 2, layer.group_size, bias=False)


norm_gated = register_op(
    Op(
        name="norm_gated",
        reference=reference,
        fake=lambda x, out_features: x.new_empty((*x.shape[:-1], sum(out_features) // 2)),
        row_wise=("x",),
        make_inputs=make_inputs,
        example_inputs=lambda samples: make_inputs(samples, 3, 128, [72, 72], 64),
        model_inputs=model_inputs,
    )
)
