"""The experts' gate and up projections, with their activation."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from accelerate_awq.custom_ops.ops.activations import ACTIVATIONS
from accelerate_awq.custom_ops.ops.expert_matmul import make_inputs as expert_matmul_inputs
from accelerate_awq.custom_ops.ops.registry import Op, register_op, run_part
from accelerate_awq.custom_ops.ops.samples import Arguments, LayerShape, Samples


def reference(
    x: Tensor,
    chosen: Tensor,
    qweight: Tensor,
    scales: Tensor,
    zeros: Tensor,
    layout: str,
    group_size: int,
    out_features: int,
    activation: str,
) -> Tensor:
    """`activation(gate) * up`, where gate and up are the halves of an `expert_matmul`."""
    gate, up = run_part("expert_matmul", x, chosen, qweight, scales, zeros, layout, group_size, out_features).chunk(
        2, -1
    )
    return ACTIVATIONS[activation](gate) * up


def make_inputs(samples: Samples, *sizes: Any, activation: str = "silu") -> Arguments:
    return *expert_matmul_inputs(samples, *sizes), activation


def model_inputs(samples: Samples, layer: LayerShape) -> Iterator[Arguments]:
    for tokens in (16, 100):
        yield make_inputs(samples, tokens, layer.hidden, 512, layer.group_size)


expert_gated = register_op(
    Op(
        name="expert_gated",
        reference=reference,
        fake=lambda x, chosen, out_features: x.new_empty((*chosen.shape, out_features // 2)),
        row_wise=("x", "chosen"),
        make_inputs=make_inputs,
        example_inputs=lambda samples: make_inputs(samples, 3, 128, 128, 64),
        model_inputs=model_inputs,
    )
)
