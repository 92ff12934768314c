"""A function of each element.

On a CPU, some versions of torch compute these one way for whole vectors and another for what a loop or a thread leaves
over, so an element's bits depend on its place in the batch. A kernel for this op takes one way for all.
"""

from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from accelerate_awq.custom_ops.ops.activations import ACTIVATIONS
from accelerate_awq.custom_ops.ops.registry import Op, register_op
from accelerate_awq.custom_ops.ops.samples import Arguments, LayerShape, Samples

FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = ACTIVATIONS | {
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "softplus": F.softplus,
    "rsqrt": torch.rsqrt,
    "square": torch.square,
    "cube": lambda x: x.pow(3),
}


def reference(x: Tensor, function: str) -> Tensor:
    """One of `FUNCTIONS`, computed in float32."""
    return FUNCTIONS[function](x.float()).type_as(x).contiguous()


def make_inputs(samples: Samples, rows: int, width: int, function: str) -> Arguments:
    x = samples.floats(rows, width) * 3
    if function == "rsqrt":
        x = x.abs() + 0.01
    return x, function


def model_inputs(samples: Samples, layer: LayerShape) -> Iterator[Arguments]:
    for function in FUNCTIONS:
        yield make_inputs(samples, 5, layer.hidden, function)


pointwise = register_op(
    Op(
        name="pointwise",
        reference=reference,
        fake=lambda x: x.new_empty(x.shape),
        row_wise=("x",),
        make_inputs=make_inputs,
        example_inputs=lambda samples: make_inputs(samples, 3, 100, "softplus"),
        model_inputs=model_inputs,
    )
)
