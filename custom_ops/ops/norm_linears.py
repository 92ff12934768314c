"""A norm and the linear layers that share its result, such as attention's three projections."""

from collections.abc import Iterator, Sequence

import torch.nn.functional as F
from torch import Tensor

from accelerate_awq.custom_ops.ops.registry import Op, register_op, run_part
from accelerate_awq.custom_ops.ops.samples import Arguments, LayerShape, Samples
from accelerate_awq.custom_ops.weights.layouts import DENSE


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
) -> list[Tensor]:
    """An optional `rms_norm`, then several linear layers on its result. Dense layers have no scales or zeros."""
    if norm_weight is not None:
        x = run_part("rms_norm", x, norm_weight, eps, offset, None)
    if layout == DENSE:
        return [F.linear(x, weight, bias) for weight, bias in zip(weights, biases, strict=True)]
    return [
        run_part("awq_matmul", x, *tensors, layout, group_size, width)
        for *tensors, width in zip(weights, scales, zeros, biases, out_features, strict=True)
    ]


def make_inputs(
    samples: Samples,
    rows: int,
    inputs: int,
    widths: Sequence[int],
    group_size: int,
    bias: bool = True,
    offset: float | None = 0.0,
) -> Arguments:
    """An `offset` of None leaves out the norm."""
    weights, scales, zeros, biases = zip(*(samples.layer(inputs, n, group_size, bias) for n in widths), strict=True)
    packing = ([], []) if samples.layout == DENSE else (list(scales), list(zeros))
    norm = (None if offset is None else samples.floats(inputs), 1e-5, offset or 0.0)
    return (
        samples.floats(rows, inputs),
        *norm,
        list(weights),
        *packing,
        list(biases),
        samples.layout,
        group_size,
        list(widths),
    )


def model_inputs(samples: Samples, layer: LayerShape) -> Iterator[Arguments]:
    heads = layer.heads
    widths = [count * heads.width for count in (heads.queries, heads.keys, heads.keys)]
    for rows in layer.row_counts:
        yield make_inputs(samples, rows, layer.hidden, widths, layer.group_size)


norm_linears = register_op(
    Op(
        name="norm_linears",
        reference=reference,
        fake=lambda x, out_features: [x.new_empty((*x.shape[:-1], width)) for width in out_features],
        row_wise=("x",),
        make_inputs=make_inputs,
        example_inputs=lambda samples: make_inputs(samples, 3, 128, [72, 16], 64),
        model_inputs=model_inputs,
    )
)
