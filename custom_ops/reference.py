"""Each op in plain PyTorch: its specification, and what runs where a device has no kernel.

A function's signature is its op's schema. Nothing here reads a value on the host, so all of it can be captured in a
CUDA graph. Fused ops call the simple *ops*, so a device's kernels for those are used inside them.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from accelerate_awq.custom_ops.layouts import DENSE, Packed, layout_named
from accelerate_awq.custom_ops.registry import device_for

_ops = torch.ops.accelerate_awq

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
}


def awq_matmul(
    x: Tensor,
    words: Tensor,
    scales: Tensor,
    zeros: Tensor,
    bias: Tensor | None,
    layout: str,
    group_size: int,
    out_features: int,
) -> Tensor:
    """`x @ W.T + bias` for a packed 4-bit `W`, summed in float32 and returned in `x`'s dtype."""
    weight = layout_named(layout).unpack(Packed(words, scales, zeros), group_size, out_features)
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    result = torch.cat([F.linear(wide, slab.dequantize().to(wide.dtype)) for slab in weight.slabs()], dim=-1)
    return (result if bias is None else result + bias).to(x.dtype)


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
        result[pair] = _ops.awq_matmul(rows[pair], *expert, None, layout, group_size, out_features)
    return result.unflatten(0, chosen.shape)


def rotary(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Rotate channel `i` with channel `i + R / 2` in the first `R` channels of each head.

    `query` and `key` are `[B, heads, T, D]`; `cos` and `sin` are `[B or 1, T, R]`. The results are contiguous.
    """

    def rotate(heads: Tensor) -> Tensor:
        turning = heads[..., : cos.shape[-1]].float()
        first, second = turning.chunk(2, dim=-1)
        turned = turning * cos[:, None] + torch.cat((-second, first), dim=-1) * sin[:, None]
        return torch.cat((turned.to(heads.dtype), heads[..., cos.shape[-1] :]), dim=-1).contiguous()

    return rotate(query), rotate(key)


def rms_norm(x: Tensor, weight: Tensor, eps: float, offset: float, residual: Tensor | None) -> Tensor:
    """`x / rms(x) * (weight + offset) + residual`. The offset is 0 in Llama and 1 in Gemma."""
    wide = x.float()
    normed = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps) * (weight.float() + offset)
    return (normed if residual is None else normed + residual).to(x.dtype).contiguous()


def decode_attention(
    query: Tensor, keys: Tensor, values: Tensor, mask: Tensor, position: Tensor, scale: float, softcap: float
) -> Tensor:
    """One token's attention over a cache, as `[B, 1, heads, D]`.

    `query` is `[B, heads, 1, D]`, the cache `[B, kv_heads, S, D]`, and `mask` is `[B or 1, 1, 1, S]` and true where
    visible. The mask hides every slot after `position` (int64 `[1]`), so a kernel need not read them.
    A `softcap` of 0 means none. A cache with one row serves all `B`, which are then tokens of one text.

    An int32 `mask` makes it paged attention. The cache is then one pool `[1, kv_heads, N, D]` for all rows, and the
    mask says where in the pool each of a row's `S` slots lies, or -1 to hide it.
    """
    batch, heads, _, width = query.shape
    if mask.dtype == torch.int32:
        places, mask = mask.flatten().clamp(min=0), mask >= 0
        keys, values = (x[0].index_select(1, places).unflatten(1, (batch, -1)).transpose(0, 1) for x in (keys, values))
    keys, values = (cache.expand(batch, -1, -1, -1) for cache in (keys, values))
    grouped = query.reshape(batch, keys.shape[1], -1, width)  # heads that share K and V act as rows of one head
    if softcap:
        scores = torch.tanh(grouped.float() @ keys.float().mT * (scale / softcap)) * softcap
        mixed = scores.masked_fill(~mask, -torch.inf).softmax(-1).to(values.dtype) @ values
    else:
        mixed = F.scaled_dot_product_attention(grouped, keys, values, attn_mask=mask, scale=scale)
    return mixed.reshape(batch, 1, heads, width).contiguous()


def _part(function: Callable[..., Tensor], *args: Any) -> Tensor:
    """Call `function`'s op if the device has a kernel for it; otherwise `function`, in which Inductor can fuse."""
    if device_for(args[0].device).kernel_for(function.__name__, args):
        function = getattr(_ops, function.__name__)
    return function(*args)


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
        x = _part(rms_norm, x, norm_weight, eps, offset, None)
    if layout == DENSE:
        return [F.linear(x, weight, bias) for weight, bias in zip(weights, biases, strict=True)]
    return [
        _ops.awq_matmul(x, *tensors, layout, group_size, width)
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
        projected = _ops.awq_matmul(x, weight, scales, zeros, bias, layout, group_size, out_features)
    return (projected + residual).contiguous()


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


def rotary_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_norm: Tensor | None,
    key_norm: Tensor | None,
    eps: float,
    offset: float,
    cos: Tensor | None,
    sin: Tensor | None,
    keys: Tensor,
    values: Tensor,
    mask: Tensor,
    position: Tensor,
    scale: float,
    softcap: float,
) -> Tensor:
    """Optional norms on each head, optional `rotary`, a write to the cache at `position`, and `decode_attention`.

    `query`, `key`, `value` and the result are `[B, 1, heads * D]`, as the projections give and take them.
    If it is paged, each row's slot at `position` must be visible, and belong to no other row.
    """
    query, key, value = (flat.unflatten(-1, (-1, keys.shape[-1])).transpose(1, 2) for flat in (query, key, value))
    if query_norm is not None:
        query = _part(rms_norm, query, query_norm, eps, offset, None)
    if key_norm is not None:
        key = _part(rms_norm, key, key_norm, eps, offset, None)
    if cos is not None:
        query, key = _ops.rotary(query, key, cos, sin)
    places = position
    if mask.dtype == torch.int32:
        places, key, value = mask.index_select(3, position).flatten().long(), key.transpose(0, 2), value.transpose(0, 2)
    keys.index_copy_(2, places, key)
    values.index_copy_(2, places, value)
    return _part(decode_attention, query, keys, values, mask, position, scale, softcap).flatten(2)
