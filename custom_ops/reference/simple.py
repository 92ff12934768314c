"""The simple ops, of which the fused ones are made."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from accelerate_awq.custom_ops.device_registry import device_for
from accelerate_awq.custom_ops.layouts import Packed, layout_named

_ops = torch.ops.accelerate_awq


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


def rotary(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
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


def rms_norm(x: Tensor, weight: Tensor, eps: float, offset: float, residual: Tensor | None) -> Tensor:
    """`x / rms(x) * (weight + offset) + residual`. The offset is 0 in Llama and 1 in Gemma."""
    wide, gain = x.float(), weight.float() + offset if offset else weight.float()
    normed = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps) * gain
    return (normed if residual is None else normed + residual).type_as(x).contiguous()


def run_part(function: Callable[..., Any], *args: Any) -> Any:
    """A simple op inside a fused one.

    Unless the step is replayed, the dispatcher costs as much as a small matmul, and only a tracer or autograd needs it.
    Inductor can fuse a norm or attention that has no kernel, so it is given their references.
    """
    kernel = (device := device_for(args[0].device)).kernel_for(function.__name__, args)
    if not (device.captures_graphs or torch.is_grad_enabled()) and type(args[0]) is Tensor:
        return (kernel or function)(*args)
    is_opaque = kernel is not None or function in (awq_matmul, rotary)
    return (getattr(_ops, function.__name__) if is_opaque else function)(*args)
