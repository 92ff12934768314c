"""A linear layer with a 4-bit weight. Devices of other packages rely on its arguments."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from accelerate_awq.custom_ops.ops.arguments import OpCall
from accelerate_awq.custom_ops.ops.registry import Gradient, Op, register_op
from accelerate_awq.custom_ops.ops.samples import Arguments, LayerShape, Samples
from accelerate_awq.custom_ops.weights.layouts import Packed, layout_named


def reference(
    x: Tensor,
    qweight: Tensor,
    scales: Tensor,
    zeros: Tensor,
    bias: Tensor | None,
    layout: str,
    group_size: int,
    out_features: int,
) -> Tensor:
    """`x @ W.T + bias` for a packed 4-bit `W`, summed in float32 and returned in `x`'s dtype."""
    weight = layout_named(layout).unpack(Packed(qweight, scales, zeros), group_size, out_features)
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    result = torch.cat([F.linear(wide, slab.dequantize().to(wide.dtype)) for slab in weight.slabs()], dim=-1)
    return (result if bias is None else result + bias).to(x.dtype)


def _keep_weight(ctx: Any, inputs: Arguments, output: Tensor) -> None:
    call = OpCall("awq_matmul", inputs)
    ctx.save_for_backward(call.qweight, call.scales, call.zeros)
    ctx.layout = call.layout
    ctx.group_size = call.group_size
    ctx.out_features = call.out_features


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """Only the input has a gradient: a 4-bit layer is frozen."""
    weight = layout_named(ctx.layout).unpack(Packed(*ctx.saved_tensors), ctx.group_size, ctx.out_features)
    return grad @ weight.dequantize().to(grad.dtype), *[None] * 7


def make_inputs(
    samples: Samples, rows: int, inputs: int, outputs: int, group_size: int, bias: bool = True
) -> Arguments:
    return (
        samples.floats(rows, inputs),
        *samples.layer(inputs, outputs, group_size, bias),
        samples.layout,
        group_size,
        outputs,
    )


def model_inputs(samples: Samples, layer: LayerShape) -> Iterator[Arguments]:
    yield make_inputs(samples, 20, layer.hidden, layer.hidden, layer.group_size)


awq_matmul = register_op(
    Op(
        name="awq_matmul",
        reference=reference,
        fake=lambda x, out_features: x.new_empty((*x.shape[:-1], out_features)),
        gradient=Gradient(_keep_weight, _backward),
        row_wise=("x",),
        make_inputs=make_inputs,
        example_inputs=lambda samples: make_inputs(samples, 3, 128, 72, 64),
        model_inputs=model_inputs,
    )
)
