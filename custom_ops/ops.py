"""The `torch.library` ops. Each runs its device's kernel where one accepts the call, and its reference otherwise."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from accelerate_awq.custom_ops import reference
from accelerate_awq.custom_ops.arguments import Call
from accelerate_awq.custom_ops.devices import device_for
from accelerate_awq.custom_ops.layouts import Packed, layout_named

_library = torch.library.Library("accelerate_awq", "DEF")
# Every body takes any strides. Unless Inductor knows, it makes each layer a copy of the angles and the mask.
_TAGS = (torch.Tag.pt2_compliant_tag, torch.Tag.flexible_layout)

REFERENCES: dict[Any, Callable[..., Any]] = {}
"""Every op, with its reference. The two share a name."""


def dispatch(name: str, *args: Any) -> Any:
    return (device_for(args[0].device).kernel_for(name, args) or getattr(reference, name))(*args)


def _define(function: Callable[..., Any], fake: Callable[[Call], Any], mutates: Sequence[str] = ()) -> Any:
    name = function.__name__
    _library.define(name + torch.library.infer_schema(function, mutates_args=mutates), tags=_TAGS)
    _library.impl(name, partial(dispatch, name), "CompositeExplicitAutograd")
    op = getattr(torch.ops.accelerate_awq, name).default
    torch.library.register_fake(op, lambda *args: fake(Call(name, args)), lib=_library)
    REFERENCES[op] = function
    return op


def _like(x: Tensor) -> Tensor:
    return x.new_empty(x.shape)


def _with_width(x: Tensor, width: int) -> Tensor:
    return x.new_empty((*x.shape[:-1], width))


def _shares_and_places(call: Call) -> tuple[Tensor, Tensor]:
    shares = _with_width(call.scores, call.k)
    return shares.float() if call.softmax else shares, shares.long()


awq_matmul = _define(reference.awq_matmul, lambda a: _with_width(a.x, a.out_features))
expert_matmul = _define(reference.expert_matmul, lambda a: a.x.new_empty((*a.chosen.shape, a.out_features)))
rotary = _define(reference.rotary, lambda a: (_like(a.query), _like(a.key)))
rms_norm = _define(reference.rms_norm, lambda a: _like(a.x))

norm_linears = _define(reference.norm_linears, lambda a: [_with_width(a.x, width) for width in a.out_features])
norm_gated = _define(reference.norm_gated, lambda a: _with_width(a.x, sum(a.out_features) // 2))
linear_residual = _define(reference.linear_residual, lambda a: _like(a.residual))
expert_gated = _define(reference.expert_gated, lambda a: a.x.new_empty((*a.chosen.shape, a.out_features // 2)))
top_experts = _define(reference.top_experts, _shares_and_places)
add_lora = _define(reference.add_lora, lambda a: [_like(base) for base in a.bases[: 1 if a.activation else None]])
paged_attention = _define(reference.paged_attention, lambda a: _like(a.query), mutates=("key_cache", "value_cache"))
causal_conv = _define(reference.causal_conv, lambda a: _like(a.x), mutates=("states",))
gated_delta_rule = _define(reference.gated_delta_rule, lambda a: _like(a.value), mutates=("states",))
screened_head = _define(reference.screened_head, lambda a: _with_width(a.x, len(a.weight)).float())

feed = _define(reference.feed, lambda a: None, mutates=("input_ids", "history"))
penalize = _define(reference.penalize, lambda a: None, mutates=("logits",))
sample = _define(reference.sample, lambda a: _like(a.seeds))
sample_into = _define(reference.sample_into, lambda a: None, mutates=("tokens",))
checksum = _define(reference.checksum, lambda a: None, mutates=("sums",))


def _keep_weight(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    call = Call("awq_matmul", inputs)
    ctx.save_for_backward(call.words, call.scales, call.zeros)
    ctx.layout, ctx.group_size, ctx.out_features = call.layout, call.group_size, call.out_features


def _awq_matmul_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """Only the input has a gradient: a 4-bit layer is frozen."""
    weight = layout_named(ctx.layout).unpack(Packed(*ctx.saved_tensors), ctx.group_size, ctx.out_features)
    return grad @ weight.dequantize().to(grad.dtype), *[None] * 7


def _keep_angles(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    call = Call("rotary", inputs)
    ctx.save_for_backward(call.cos, call.sin)


def _rotary_backward(ctx: Any, query_grad: Tensor, key_grad: Tensor) -> tuple[Tensor | None, ...]:
    """The transpose of a rotary is a rotary, with the halves of `sin` swapped and negated."""
    cos, sin = ctx.saved_tensors
    return *rotary(query_grad, key_grad, cos, -sin.roll(sin.shape[-1] // 2, dims=-1)), None, None


torch.library.register_autograd(awq_matmul, _awq_matmul_backward, setup_context=_keep_weight, lib=_library)
torch.library.register_autograd(rotary, _rotary_backward, setup_context=_keep_angles, lib=_library)
