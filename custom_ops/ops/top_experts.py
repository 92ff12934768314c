"""A router's choice of experts."""

from collections.abc import Iterator

import torch
from torch import Tensor

from accelerate_awq.custom_ops.ops.registry import Op, register_op
from accelerate_awq.custom_ops.ops.samples import Arguments, LayerShape, Samples


def reference(scores: Tensor, k: int, softmax: bool, normalize: bool) -> tuple[Tensor, Tensor]:
    """The best `k` scores in each row, or their shares of a float32 softmax, and their places.

    With `normalize` they are then divided by their sum.
    """
    shares, chosen = (scores.softmax(-1, dtype=torch.float32) if softmax else scores).topk(k)
    if normalize:
        shares = shares / shares.sum(-1, keepdim=True)
    return shares.contiguous(), chosen.contiguous()


def _fake(scores: Tensor, k: int, softmax: bool) -> tuple[Tensor, Tensor]:
    shares = scores.new_empty((*scores.shape[:-1], k))
    return shares.float() if softmax else shares, shares.long()


def make_inputs(
    samples: Samples, tokens: int, experts: int, k: int, softmax: bool = True, normalize: bool = True
) -> Arguments:
    """No two of the best are equal."""
    ranks = torch.rand((tokens, experts), generator=samples.generator).argsort(1)
    return (2 - ranks / 8).to(samples.device, samples.dtype), k, softmax, normalize


def model_inputs(samples: Samples, layer: LayerShape) -> Iterator[Arguments]:
    yield make_inputs(samples, 3, 60, 4)


top_experts = register_op(
    Op(
        name="top_experts",
        reference=reference,
        fake=_fake,
        row_wise=("scores",),
        make_inputs=make_inputs,
        example_inputs=lambda samples: make_inputs(samples, 3, 20, 4),
        model_inputs=model_inputs,
    )
)
