"""Convolution, delta-rule and Mamba layers over a packed batch and the pool of states.

Such a layer takes every token for a step of decoding, and hands its state to one of a few functions that all families
of transformers share by name. A proxy of the layer runs the same code, with those names bound to our ops.
"""

import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache, partial
from types import FunctionType
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.activations import ACT2FN
from transformers.cache_utils import LinearAttentionCacheLayerMixin

from accelerate_awq.custom_ops import ops
from accelerate_awq.model_patches.paged.cache_specs import RecurrentSpec
from accelerate_awq.model_patches.paged.forward_batch import ForwardBatch
from accelerate_awq.model_patches.paged.kv_cache import CacheEntry

_NO_LIMIT = (0.0, math.inf)


class PooledState(NamedTuple):
    """Stands for a layer's state, so that a model fails if it does more with it than pass it on."""

    pool: Tensor
    layer: "StateLayer"

    def clone(self) -> "PooledState":
        return self

    def to(self, dtype: torch.dtype) -> "PooledState":
        if dtype != self.pool.dtype:
            raise NotImplementedError("it rounds its recurrent state")
        return self

    def arguments(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        inputs = self.layer.state_inputs
        return self.pool, inputs["read_slots"], inputs["write_slots"], self.layer.batch.query_start_loc


class StateLayer(LinearAttentionCacheLayerMixin):
    record_past = False

    def __init__(self, entry: CacheEntry[RecurrentSpec], batch: ForwardBatch) -> None:
        self.state_entry = entry
        self.state_inputs = batch.groups[entry.group]
        self.batch = batch
        self.conv_states = {}
        self.recurrent_states = {}
        for state in entry.spec.states:
            of_its_kind = self.conv_states if state.is_conv else self.recurrent_states
            of_its_kind[state.index] = PooledState(entry.tensors[state.name], self)  # type: ignore[assignment]
        self.has_previous_state = {state.index: True for state in entry.spec.states}

    def increase_count(self, state_idx: int) -> None:
        """The engine counts the tokens."""

    def update_conv_state(self, *_: object, **__: object) -> Tensor:
        raise NotImplementedError("it keeps the inputs of a convolution itself")

    def update_recurrent_state(self, recurrent_states: object, *_: object, **__: object) -> PooledState:  # type: ignore[override]
        if not isinstance(recurrent_states, PooledState):
            raise NotImplementedError("it computes its recurrent state itself")
        return recurrent_states

    def note_mamba(self, prefill_differs: bool) -> None:
        """Complete the spec, in an eager step."""
        self.state_entry.spec = replace(self.state_entry.spec, is_mamba=True, prefill_differs=prefill_differs)


def _convolve(
    hidden_states: Tensor,
    conv_state: PooledState,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
) -> Tensor:
    is_silu = activation in ("silu", "swish")
    result = ops.causal_conv(hidden_states.squeeze(2), weight, bias, *conv_state.arguments(), is_silu).unsqueeze(2)
    return result if is_silu or activation is None else ACT2FN[activation](result)


def _delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: PooledState,
    use_qk_l2norm_in_kernel: bool = False,
    **_: object,
) -> tuple[Tensor, PooledState]:
    """`g` has a decay for each head, or for each of its key's channels."""
    log_decay = g.view(-1, value.shape[2], g.shape[3] if g.ndim == 4 else 1, 1)
    tensors = (query.squeeze(1), key.squeeze(1), value.squeeze(1), log_decay, beta.squeeze(1))
    result = ops.gated_delta_rule(*tensors, *initial_state.arguments(), use_qk_l2norm_in_kernel, key.shape[3] ** -0.5)
    return result.unsqueeze(1), initial_state


def _mamba(
    limit: tuple[float, float],
    state: PooledState,
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    z: Tensor | None = None,
    **_: object,
) -> Tensor:
    """Mamba has a step and a decay for each channel. Mamba-2 has heads, and repeats each head's for its channels."""
    if not torch.compiler.is_compiling():
        state.layer.note_mamba(prefill_differs=limit != _NO_LIMIT)
    x = hidden_states.float()
    dt = dt.float() if dt_bias is None else dt.float() + dt_bias
    dt = F.softplus(dt) if dt_softplus else dt
    if limit != _NO_LIMIT:  # transformers applies it only to a prompt
        dt = dt.clamp(*limit).where(state.layer.state_inputs["is_prefill"][:, None, None] > 0, dt)
    if x.ndim == 3:
        tensors = (C, B, x * dt, dt[:, :, :1, None] * A[:, :1, :1])
    else:
        tensors = (C[:, None], B[:, None], (x * dt)[:, None], dt[:, None, None] * A.T)
    result = ops.gated_delta_rule(*tensors, None, *state.arguments(), False, 1.0).view_as(x)
    result = result if D is None else result + x * D
    return (result if z is None else result * F.silu(z)).to(hidden_states.dtype)


def class_with_our_ops(module: nn.Module) -> type:
    """A subclass for `module`'s proxy, or its own class if its `forward` calls none of those functions."""
    base: type = type(module)
    return _subclass(base, tuple(getattr(module, "time_step_limit", None) or _NO_LIMIT))


@cache
def _subclass(base: type[nn.Module], limit: tuple[float, float]) -> type:
    ours: dict[str, Callable[..., object]] = {
        "causal_conv1d_update": _convolve,
        "torch_recurrent_gated_delta_rule": _delta_rule,
        "recurrent_kimi_delta_attention": _delta_rule,
        "mamba_selective_state_update": partial(_mamba, _NO_LIMIT),
        "mamba2_selective_state_update": partial(_mamba, limit),
    }
    forward = _rebound(base.forward, ours, ())
    return base if forward is None else type(base.__name__, (base,), {"forward": forward})


def _rebound(
    decorated: object, ours: Mapping[str, Callable[..., object]], callers: tuple[FunctionType, ...]
) -> FunctionType | None:
    """A copy of the function that reaches `ours`, also through others of its file. None if it would not."""
    if isinstance(decorated, nn.Module):  # the package `kernels` turns functions into modules
        decorated = inspect.getclosurevars(type(decorated).forward).nonlocals.get("func")
    function = inspect.unwrap(decorated) if callable(decorated) else None
    if not isinstance(function, FunctionType) or function in callers:
        return None
    scope = function.__globals__
    if (callers and scope is not callers[0].__globals__) or scope.keys().isdisjoint(ours):
        return None
    names = (name for name in function.__code__.co_names if name in scope)
    found = {name: ours.get(name) or _rebound(scope[name], ours, (*callers, function)) for name in names}
    if not (changes := {name: new for name, new in found.items() if new is not None}):
        return None
    scope = {name: x for name, x in scope.items() if name != "__name__"} | changes  # or Dynamo would read the module
    copy = FunctionType(function.__code__, scope, function.__name__, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy
