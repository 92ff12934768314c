"""LoRA adapters' updates to the results of the layers that they adapt."""

from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from accelerate_awq.custom_ops.ops.activations import ACTIVATIONS
from accelerate_awq.custom_ops.ops.registry import Op, register_op, run_part
from accelerate_awq.custom_ops.ops.samples import Arguments, LayerShape, Samples


def reference(
    x: Tensor,
    norm_weight: Tensor | None,
    eps: float,
    offset: float,
    bases: Sequence[Tensor],
    lora_a: Sequence[Tensor],
    lora_b: Sequence[Tensor],
    scalings: Sequence[float],
    activation: str | None,
) -> list[Tensor]:
    """An optional `rms_norm`, then `base + x @ A.T @ B.T * scaling` for the result of each of several layers on it.

    All have one rank. With an `activation` the layers are a gate and an up, and the result is `activation(gate) * up`.
    """
    if norm_weight is not None:
        x = run_part("rms_norm", x, norm_weight, eps, offset, None)
    results = [
        base + F.linear(F.linear(x.to(a.dtype), a), b) * scaling
        for base, a, b, scaling in zip(bases, lora_a, lora_b, scalings, strict=True)
    ]
    results = results if activation is None else [ACTIVATIONS[activation](results[0]) * results[1]]
    return [result.to(x.dtype).contiguous() for result in results]


def _fake(bases: Sequence[Tensor], activation: str | None) -> list[Tensor]:
    results = [base.new_empty(base.shape) for base in bases]
    return results[:1] if activation else results


def make_inputs(
    samples: Samples,
    rows: int,
    inputs: int,
    widths: Sequence[int],
    rank: int,
    offset: float | None = 0.0,
    activation: str | None = None,
    in_float32: bool = True,
) -> Arguments:
    """PEFT keeps adapters in float32, unless it is told not to."""

    def weight(outputs: int, inputs: int) -> Tensor:
        return (samples.floats(outputs, inputs) * inputs**-0.5).to(torch.float32 if in_float32 else samples.dtype)

    return (
        *(samples.floats(rows, inputs), None if offset is None else samples.floats(inputs), 1e-5, offset or 0.0),
        [samples.floats(rows, width) for width in widths],
        *([weight(rank, inputs) for _ in widths], [weight(width, rank) for width in widths]),
        *([2.0 / (1 + index) for index in range(len(widths))], activation),
    )


def model_inputs(samples: Samples, layer: LayerShape) -> Iterator[Arguments]:
    yield make_inputs(samples, 3, layer.hidden, [layer.intermediate] * 2, 16, activation="silu")


add_lora = register_op(
    Op(
        name="add_lora",
        reference=reference,
        fake=_fake,
        row_wise=("x", "bases"),
        make_inputs=make_inputs,
        example_inputs=lambda samples: make_inputs(samples, 3, 100, [72, 16], 8),
        model_inputs=model_inputs,
    )
)
