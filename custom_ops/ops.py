"""The `torch.library` ops. Each runs its device's kernel where one accepts the call, and its reference otherwise."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from accelerate_awq.custom_ops import reference
from accelerate_awq.custom_ops.devices import device_for
from accelerate_awq.custom_ops.layouts import Packed, layout_named

_library = torch.library.Library("accelerate_awq", "DEF")
# Every body takes any strides. Unless Inductor knows, it makes each layer a copy of the angles and the mask.
_TAGS = (torch.Tag.pt2_compliant_tag, torch.Tag.flexible_layout)

REFERENCES: dict[Any, Callable[..., Any]] = {}
"""Every op, with its reference. The two share a name."""


def _define(function: Callable[..., Any], fake: Callable[..., Any], mutates: Sequence[str] = ()) -> Any:
    name = function.__name__
    _library.define(name + torch.library.infer_schema(function, mutates_args=mutates), tags=_TAGS)

    def run(*args: Any) -> Any:
        return (device_for(args[0].device).kernel_for(name, args) or function)(*args)

    _library.impl(name, run, "CompositeExplicitAutograd")
    op = getattr(torch.ops.accelerate_awq, name).default
    torch.library.register_fake(op, fake, lib=_library)
    REFERENCES[op] = function
    return op


def _like(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape)


def _like_query(query: Tensor, *rest: Any) -> Tensor:
    """Saying that the sizes agree leaves the compiler two symbols, not four for each layer."""
    keys, values, mask = rest[8:11]
    for buffer in (keys, values) if mask.dtype == torch.bool else ():
        torch._check(buffer.shape[0] == query.shape[0])
        torch._check(buffer.shape[2] == mask.shape[3])
    return _like(query)


def _with_width(x: Tensor, width: int) -> Tensor:
    return x.new_empty((*x.shape[:-1], width))


awq_matmul = _define(reference.awq_matmul, lambda x, *rest: _with_width(x, rest[-1]))
expert_matmul = _define(reference.expert_matmul, lambda x, chosen, *rest: x.new_empty((*chosen.shape, rest[-1])))
rotary = _define(reference.rotary, lambda query, key, *_: (_like(query), _like(key)))
rms_norm = _define(reference.rms_norm, _like)
decode_attention = _define(reference.decode_attention, lambda query, *_: _like(query.transpose(1, 2)))

norm_linears = _define(reference.norm_linears, lambda x, *rest: [_with_width(x, width) for width in rest[-1]])
norm_gated = _define(reference.norm_gated, lambda x, *rest: _with_width(x, sum(rest[-2]) // 2))
linear_residual = _define(reference.linear_residual, lambda x, residual, *_: _like(residual))
screened_head = _define(reference.screened_head, lambda x, *rest: _with_width(x, len(rest[3])).float())
rotary_attention = _define(reference.rotary_attention, _like_query, mutates=("keys", "values"))


def _keep_weight(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[1:4])
    ctx.layout, ctx.group_size, ctx.out_features = inputs[5:]


def _awq_matmul_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """Only the input has a gradient: a 4-bit layer is frozen."""
    weight = layout_named(ctx.layout).unpack(Packed(*ctx.saved_tensors), ctx.group_size, ctx.out_features)
    return grad @ weight.dequantize().to(grad.dtype), *[None] * 7


def _keep_angles(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[2:])


def _rotary_backward(ctx: Any, query_grad: Tensor, key_grad: Tensor) -> tuple[Tensor | None, ...]:
    """The transpose of a rotary is a rotary, with the halves of `sin` swapped and negated."""
    cos, sin = ctx.saved_tensors
    return *rotary(query_grad, key_grad, cos, -sin.roll(sin.shape[-1] // 2, dims=-1)), None, None


torch.library.register_autograd(awq_matmul, _awq_matmul_backward, setup_context=_keep_weight, lib=_library)
torch.library.register_autograd(rotary, _rotary_backward, setup_context=_keep_angles, lib=_library)
