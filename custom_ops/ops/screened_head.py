"""The LM head, pruned to the logits that can be among the best."""

from collections.abc import Iterator

import torch
from torch import Tensor

from accelerate_awq.custom_ops.ops.arguments import OpCall
from accelerate_awq.custom_ops.ops.norm_linears import norm_linears
from accelerate_awq.custom_ops.ops.registry import Op, register_op
from accelerate_awq.custom_ops.ops.samples import Arguments, LayerShape, Samples
from accelerate_awq.custom_ops.weights.layouts import DENSE
from accelerate_awq.custom_ops.weights.screen import Screen


def reference(
    x: Tensor,
    norm_weight: Tensor | None,
    eps: float,
    offset: float,
    weight: Tensor,
    bias: Tensor | None,
    codes: Tensor,
    bounds: Tensor,
    columns: Tensor,
    lowered: Tensor | None,
    k: int,
) -> Tensor:
    """The logits of a dense `norm_linears`, widened to float32, for a caller who needs only the best `k` in each row.

    A kernel may give -inf for any logit that lies under the `k`-th best of those that `lowered` does not mark.
    `codes`, `bounds` and `columns` are the weight's `Screen`, from which it can tell without reading the weight.
    """
    return norm_linears(x, norm_weight, eps, offset, [weight], [], [], [bias], DENSE, 0, [len(weight)])[0].float()


def _best_logits(logits: Tensor, args: Arguments) -> Tensor:
    call = OpCall("screened_head", args)
    counted = logits if call.lowered is None else logits.masked_fill(call.lowered, -torch.inf)
    return counted.topk(call.k).values


def make_inputs(samples: Samples, rows: int, inputs: int, outputs: int, k: int) -> Arguments:
    weight = samples.floats(outputs, inputs) * inputs**-0.5
    return samples.floats(rows, inputs), samples.floats(inputs), 1e-5, 0.0, weight, None, *Screen.of(weight), None, k


def model_inputs(samples: Samples, layer: LayerShape) -> Iterator[Arguments]:
    yield make_inputs(samples, 1, layer.hidden, 4000, 20)


screened_head = register_op(
    Op(
        name="screened_head",
        reference=reference,
        fake=lambda x, weight: x.new_empty((*x.shape[:-1], len(weight)), dtype=torch.float32),
        compared=_best_logits,
        make_inputs=make_inputs,
        example_inputs=lambda samples: make_inputs(samples, 3, 96, 300, 5),
        model_inputs=model_inputs,
    )
)
