"""A sum or a mean over one dimension.

torch orders the additions by all the sizes and strides, and by the number of threads. In a kernel for this
op, the sizes of the other dimensions do not change the order.
"""

from collections.abc import Iterator

from torch import Tensor

from accelerate_awq.custom_ops.ops.registry import Op, register_op
from accelerate_awq.custom_ops.ops.samples import Arguments, LayerShape, Samples


def reference(x: Tensor, dim: int, keepdim: bool, mean: bool) -> Tensor:
    """`x.sum(dim, keepdim)` or `x.mean(dim, keepdim)`, computed in float32."""
    total = x.float().sum(dim, keepdim)
    if mean:
        total = total / x.shape[dim]
    return total.type_as(x).contiguous()


def make_inputs(samples: Samples, shape: tuple[int, ...], dim: int, mean: bool = False) -> Arguments:
    """A mean keeps its dimension."""
    return samples.floats(*shape), dim, mean, mean


def model_inputs(samples: Samples, layer: LayerShape) -> Iterator[Arguments]:
    yield make_inputs(samples, (5, layer.hidden), -1, mean=True)
    yield make_inputs(samples, (5, 4, layer.hidden), 1)


ordered_sum = register_op(
    Op(
        name="ordered_sum",
        reference=reference,
        fake=lambda x, dim, keepdim: x.sum(dim, keepdim).contiguous(),
        make_inputs=make_inputs,
        example_inputs=lambda samples: make_inputs(samples, (3, 4, 100), 1),
        model_inputs=model_inputs,
    )
)
