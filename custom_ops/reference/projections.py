"""Linear layers, fused with what comes before and after them."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from accelerate_awq.custom_ops.layouts import DENSE
from accelerate_awq.custom_ops.reference.simple import awq_matmul, rms_norm, run_part

_ops = torch.ops.accelerate_awq

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
}


def expert_matmul(
    x: Tensor,
    chosen: Tensor,
    words: Tensor,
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
        expert = [stack.index_select(0, picks[pair : pair + 1])[0] for stack in (words, scales, zeros)]
        result[pair] = run_part(awq_matmul, rows[pair], *expert, None, layout, group_size, out_features)
    return result.unflatten(0, chosen.shape)


def expert_gated(
    x: Tensor,
    chosen: Tensor,
    words: Tensor,
    scales: Tensor,
    zeros: Tensor,
    layout: str,
    group_size: int,
    out_features: int,
    activation: str,
) -> Tensor:
    """`activation(gate) * up`, where gate and up are the halves of an `expert_matmul`."""
    gate, up = run_part(expert_matmul, x, chosen, words, scales, zeros, layout, group_size, out_features).chunk(2, -1)
    return ACTIVATIONS[activation](gate) * up


def top_experts(scores: Tensor, k: int, softmax: bool, normalize: bool) -> tuple[Tensor, Tensor]:
    """The best `k` scores in each row, or their shares of a float32 softmax, and their places.

    With `normalize` they are then divided by their sum.
    """
    shares, chosen = (scores.softmax(-1, dtype=torch.float32) if softmax else scores).topk(k)
    if normalize:
        shares = shares / shares.sum(-1, keepdim=True)
    return shares.contiguous(), chosen.contiguous()


def norm_linears(
    x: Tensor,
    norm_weight: Tensor | None,
    eps: float,
    offset: float,
    weights: Sequence[Tensor],
    scales: Sequence[Tensor],
    zeros: Sequence[Tensor],
    biases: Sequence[Tensor | None],
    layout: str,
    group_size: int,
    out_features: Sequence[int],
) -> list[Tensor]:
    """An optional `rms_norm`, then several linear layers on its result. Dense layers have no scales or zeros."""
    if norm_weight is not None:
        x = run_part(rms_norm, x, norm_weight, eps, offset, None)
    if layout == DENSE:
        return [F.linear(x, weight, bias) for weight, bias in zip(weights, biases, strict=True)]
    return [
        run_part(awq_matmul, x, *tensors, layout, group_size, width)
        for *tensors, width in zip(weights, scales, zeros, biases, out_features, strict=True)
    ]


def norm_gated(
    x: Tensor,
    norm_weight: Tensor | None,
    eps: float,
    offset: float,
    weights: Sequence[Tensor],
    scales: Sequence[Tensor],
    zeros: Sequence[Tensor],
    biases: Sequence[Tensor | None],
    layout: str,
    group_size: int,
    out_features: Sequence[int],
    activation: str,
) -> Tensor:
    """`activation(gate) * up`, where gate and up are two `norm_linears`, or the halves of one."""
    parts = norm_linears(x, norm_weight, eps, offset, weights, scales, zeros, biases, layout, group_size, out_features)
    gate, up = parts if len(parts) == 2 else parts[0].chunk(2, dim=-1)
    return ACTIVATIONS[activation](gate) * up


def linear_residual(
    x: Tensor,
    residual: Tensor,
    weight: Tensor,
    scales: Tensor | None,
    zeros: Tensor | None,
    bias: Tensor | None,
    layout: str,
    group_size: int,
    out_features: int,
) -> Tensor:
    """A linear layer, packed or dense, plus `residual`."""
    if layout == DENSE:
        projected = F.linear(x, weight, bias)
    else:
        projected = run_part(awq_matmul, x, weight, scales, zeros, bias, layout, group_size, out_features)
    return (projected + residual).contiguous()


def add_lora(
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
        x = run_part(rms_norm, x, norm_weight, eps, offset, None)
    results = [
        base + F.linear(F.linear(x.to(a.dtype), a), b) * scaling
        for base, a, b, scaling in zip(bases, lora_a, lora_b, scalings, strict=True)
    ]
    results = results if activation is None else [ACTIVATIONS[activation](results[0]) * results[1]]
    return [result.to(x.dtype).contiguous() for result in results]


def screened_head(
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
    return _ops.norm_linears(x, norm_weight, eps, offset, [weight], [], [], [bias], DENSE, 0, [len(weight)])[0].float()
