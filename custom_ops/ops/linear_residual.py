"""A linear layer whose result is added to the residual stream."""

from collections.abc import Iterator

import torch.nn.functional as F
from torch import Tensor

from accelerate_awq.custom_ops.ops.awq_matmul import make_inputs as awq_matmul_inputs
from accelerate_awq.custom_ops.ops.registry import Op, register_op, run_part
from accelerate_awq.custom_ops.ops.samples import Arguments, LayerShape, Samples
from accelerate_awq.custom_ops.weights.layouts import DENSE


def reference(
    x: Tensor,
    residual: Tensor,
    weight: Tensor,
    scales: Tensor | None,
    zeros: Tensor | None,
    bias: Tensor | None,
    layout: str,
    group_size: int,
    out_features: int,
) -> Tensor:
    """A linear layer, packed or dense, plus `residual`."""
    if layout == DENSE:
        projected = F.linear(x, weight, bias)
    else:
        projected = run_part("awq_matmul", x, weight, scales, zeros, bias, layout, group_size, out_features)
    return (projected + residual).contiguous()


def make_inputs(
    samples: Samples, rows: int, inputs: int, outputs: int, group_size: int, bias: bool = True
) -> Arguments:
    x, *rest = awq_matmul_inputs(samples, rows, inputs, outputs, group_size, bias)
    return x, samples.floats(rows, outputs), *rest


def model_inputs(samples: Samples, layer: LayerShape) -> Iterator[Arguments]:
    for rows in layer.row_counts:
        yield make_inputs(samples, rows, layer.intermediate, layer.hidden, layer.group_size, bias=False)


linear_residual = register_op(
    Op(
        name="linear_residual",
        reference=reference,
        fake=lambda residual: residual.new_empty(residual.shape),
        row_wise=("x", "residual"),
        make_inputs=make_inputs,
        example_inputs=lambda samples: make_inputs(samples, 3, 128, 72, 64),
        model_inputs=model_inputs,
    )
)
