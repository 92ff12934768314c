"""The rotary embedding of queries and keys."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from accelerate_awq.custom_ops.ops.arguments import OpCall
from accelerate_awq.custom_ops.ops.registry import Gradient, Op, register_op
from accelerate_awq.custom_ops.ops.samples import Arguments, Heads, LayerShape, Samples


def reference(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Rotate channel `i` with channel `i + R / 2` in the first `R` channels of each head.

    `query` and `key` are `[B, heads, T, D]`; `cos` and `sin` are `[B or 1, T, R]`. The results are contiguous.
    """
    width, cos, sin = cos.shape[-1], cos.unsqueeze(1).float(), sin.unsqueeze(1).float()

    def rotate(heads: Tensor) -> Tensor:
        if width < heads.shape[-1]:
            return torch.cat((rotate(heads[..., :width]), heads[..., width:]), dim=-1).contiguous()
        first, second = (wide := heads.float()).chunk(2, dim=-1)
        return (wide * cos + torch.cat((-second, first), dim=-1) * sin).type_as(heads).contiguous()

    return rotate(query), rotate(key)


def _keep_angles(ctx: Any, inputs: Arguments, output: tuple[Tensor, Tensor]) -> None:
    call = OpCall("rotary", inputs)
    ctx.save_for_backward(call.cos, call.sin)


def _backward(ctx: Any, query_grad: Tensor, key_grad: Tensor) -> tuple[Tensor | None, ...]:
    """The transpose of a rotary is a rotary, with the halves of `sin` swapped and negated."""
    cos, sin = ctx.saved_tensors
    return *rotary(query_grad, key_grad, cos, -sin.roll(sin.shape[-1] // 2, dims=-1)), None, None


def make_inputs(samples: Samples, batch: int, tokens: int, heads: Heads, shared_angles: bool = False) -> Arguments:
    query, key = (samples.floats(batch, tokens, n, heads.width).transpose(1, 2) for n in (heads.queries, heads.keys))
    return query, key, *samples.angles(1 if shared_angles else batch, tokens, heads)


def model_inputs(samples: Samples, layer: LayerShape) -> Iterator[Arguments]:
    yield make_inputs(samples, 2, 9, layer.heads)


rotary = register_op(
    Op(
        name="rotary",
        reference=reference,
        fake=lambda query, key: (query.new_empty(query.shape), key.new_empty(key.shape)),
        gradient=Gradient(_keep_angles, _backward),
        make_inputs=make_inputs,
        example_inputs=lambda samples: make_inputs(samples, 2, 3, Heads(4, 2, 32, 32)),
        model_inputs=model_inputs,
    )
)
