"""The RMS norm, with an optional residual."""

from collections.abc import Iterator

import torch
from torch import Tensor

from accelerate_awq.custom_ops.ops.registry import Op, register_op
from accelerate_awq.custom_ops.ops.samples import Arguments, LayerShape, Samples


def reference(x: Tensor, weight: Tensor, eps: float, offset: float, residual: Tensor | None) -> Tensor:
    """`x / rms(x) * (weight + offset) + residual`. The offset is 0 in Llama and 1 in Gemma."""
    wide, gain = x.float(), weight.float() + offset if offset else weight.float()
    normed = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps) * gain
    return (normed if residual is None else normed + residual).type_as(x).contiguous()


def make_inputs(samples: Samples, rows: int, width: int, offset: float = 0.0, residual: bool = True) -> Arguments:
    return (
        samples.floats(rows, width),
        samples.floats(width),
        1e-5,
        offset,
        samples.floats(rows, width) if residual else None,
    )


def model_inputs(samples: Samples, layer: LayerShape) -> Iterator[Arguments]:
    yield make_inputs(samples, 5, layer.hidden)


rms_norm = register_op(
    Op(
        name="rms_norm",
        reference=reference,
        fake=lambda x: x.new_empty(x.shape),
        row_wise=("x", "residual"),
        make_inputs=make_inputs,
        example_inputs=lambda samples: make_inputs(samples, 3, 100),
        model_inputs=model_inputs,
    )
)
