"""A 4-bit linear layer in a mixture of experts."""

from collections.abc import Iterator

import torch
from torch import Tensor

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
) -> Tensor:
    """`awq_matmul` of each token with each of its `chosen` experts (int64 `[T, k]`), as `[T, k, N]`.

    `x` is `[T, 1 or k, K]`, and the experts' packed tensors are stacked. No other expert is read.
    """
    rows, picks = x.expand(*chosen.shape, -1).flatten(0, 1), chosen.flatten()
    result = x.new_empty((len(picks), out_features))
    for pair in range(len(picks)):
        expert = [stack.index_select(0, picks[pair : pair + 1])[0] for stack in (qweight, scales, zeros)]
        result[pair] = run_part("awq_matmul", rows[pair], *expert, None, layout, group_size, out_features)
    return result.unflatten(0, chosen.shape)


def make_inputs(
    samples: Samples, tokens: int, inputs: int, outputs: int, group_size: int, shared: bool = True
) -> Arguments:
    """Each token takes two of five experts, with one input for both if `shared`."""
    stacks = zip(*(samples.layer(inputs, outputs, group_size, False)[:3] for _ in range(5)), strict=True)
    chosen = torch.rand((tokens, 5), generator=samples.generator).argsort(1)[:, :2].contiguous().to(samples.device)
    x = samples.floats(tokens, 1 if shared else 2, inputs)
    return x, chosen, *map(torch.stack, stacks), samples.layout, group_size, outputs


def model_inputs(samples: Samples, layer: LayerShape) -> Iterator[Arguments]:
    yield make_inputs(samples, 1, layer.hidden, 512, layer.group_size)


expert_matmul = register_op(
    Op(
        name="expert_matmul",
        reference=reference,
        fake=lambda x, chosen, out_features: x.new_empty((*chosen.shape, out_features)),
        can_inline=False,
        row_wise=("x", "chosen"),
        make_inputs=make_inputs,
        example_inputs=lambda samples: make_inputs(samples, 3, 128, 72, 64),
        model_inputs=model_inputs,
    )
)
