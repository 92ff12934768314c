"""The sum of the chosen experts' results."""

from collections.abc import Iterator

from torch import Tensor

from accelerate_awq.custom_ops.ops.registry import Op, register_op
from accelerate_awq.custom_ops.ops.samples import Arguments, LayerShape, Samples


def reference(x: Tensor, shares: Tensor) -> Tensor:
    """`x` `[T, k, N]` times `shares` `[T, k]`, added in float32, as `[T, N]`."""
    return (x.float() * shares[..., None]).sum(1).to(x.dtype)


def make_inputs(samples: Samples, tokens: int, k: int, width: int) -> Arguments:
    return samples.floats(tokens, k, width), samples.floats(tokens, k).softmax(-1)


def model_inputs(samples: Samples, layer: LayerShape) -> Iterator[Arguments]:
    yield make_inputs(samples, 3, 8, layer.hidden)


mix_experts = register_op(
    Op(
        name="mix_experts",
        reference=reference,
        fake=lambda x: x.new_empty((x.shape[0], x.shape[2])),
        row_wise=("x", "shares"),
        make_inputs=make_inputs,
        example_inputs=lambda samples: make_inputs(samples, 3, 2, 72),
        model_inputs=model_inputs,
    )
)
