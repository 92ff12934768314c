"""LoRA adapters' updates to the results of the layers that they adapt."""

from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from accelerate_awq.custom_ops.ops.activations import ACTIVATIONS
from accelerate_awq.custom_ops.ops.registry import Op, register_op, run_part
from accelerate_awq.custom_ops.ops.samples import Arguments, LayerShape, Samples

NO_ADAPTER = -1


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
    adapter_ids: Tensor | None,
) -> list[Tensor]:
    """An optional `rms_norm`, then `base + x @ A.T @ B.T * scaling` for the result of each of several layers on it.

    All have one rank. With an `activation` the layers are a gate and an up, and the result is `activation(gate) * up`.
    With `adapter_ids`, each A and B is a stack of adapters, and each row of `x` takes the one that it names, or
    none for `NO_ADAPTER`.
    """
    if norm_weight is not None:
        x = run_part("rms_norm", x, norm_weight, eps, offset, None)
    results = [
        base + _update(x.to(a.dtype), a, b, adapter_ids) * scaling
        for base, a, b, scaling in zip(bases, lora_a, lora_b, scalings, strict=True)
    ]
    results = results if activation is None else [ACTIVATIONS[activation](results[0]) * results[1]]
    return [result.to(x.dtype).contiguous() for result in results]


def _update(x: Tensor, a: Tensor, b: Tensor, adapter_ids: Tensor | None) -> Tensor:
    if adapter_ids is None:
        return F.linear(F.linear(x, a), b)
    low = torch.einsum("ti,ari->tar", x.reshape(-1, x.shape[-1]), a)
    is_own = adapter_ids[:, None] == torch.arange(a.shape[0], device=a.device)
    update = torch.einsum("tar,aor->to", low.where(is_own[:, :, None], 0), b)
    return update.reshape(*x.shape[:-1], b.shape[1])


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
    adapters: int | None = None,
) -> Arguments:
    """PEFT keeps adapters in float32, unless it is told not to."""
    stack = () if adapters is None else (adapters,)

    def weight(outputs: int, inputs: int) -> Tensor:
        return (samples.floats(*stack, outputs, inputs) * inputs**-0.5).to(
            torch.float32 if in_float32 else samples.dtype
        )

    return (
        *(samples.floats(rows, inputs), None if offset is None else samples.floats(inputs), 1e-5, offset or 0.0),
        [samples.floats(rows, width) for width in widths],
        *([weight(rank, inputs) for _ in widths], [weight(width, rank) for width in widths]),
        *([2.0 / (1 + index) for index in range(len(widths))], activation),
        None if adapters is None else samples.integers(adapters + 1, rows) + NO_ADAPTER,
    )


def model_inputs(samples: Samples, layer: LayerShape) -> Iterator[Arguments]:
    widths = [layer.intermediate] * 2
    yield make_inputs(samples, 3, layer.hidden, widths, 16, activation="silu")
    yield make_inputs(samples, 5, layer.hidden, widths, 16, activation="silu", in_float32=False, adapters=3)


add_lora = register_op(
    Op(
        name="add_lora",
        reference=reference,
        fake=_fake,
        row_wise=("x", "bases", "adapter_ids"),
        make_inputs=make_inputs,
        example_inputs=lambda samples: make_inputs(samples, 5, 100, [72, 16], 8, adapters=2),
        model_inputs=model_inputs,
    )
)
