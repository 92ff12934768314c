"""The ops that carry a state from token to token.

The `T` tokens of `n` sequences are packed as in `paged_attention`. Sequence `i` starts from the slot
`state_indices[i, 0]` of `states` and leaves its last state in `state_indices[i, 1]` (int32 `[n, 2]`), which no sequence
may read. So a call can be repeated. Slot 0 reads as zeros, and takes any number of writes.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

L2_EPS = 1e-6


def causal_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    states: Tensor,
    state_indices: Tensor,
    query_start_loc: Tensor,
    silu: bool,
) -> Tensor:
    """Each channel's weighted sum over its last `K` tokens, then optionally SiLU.

    `x` and the result are `[T, C]`, and `weight` is `[C, K]`. `states` `[slots, K, C]` holds the last inputs.
    """
    taps, (token, seq) = weight.shape[1], owners(x, query_start_loc)
    tap, starts = torch.arange(taps, device=x.device), query_start_loc[:-1]
    history = torch.cat((x, _first_states(states, state_indices).flatten(0, 1).to(x.dtype)))

    def last_inputs(seq: Tensor, stop: Tensor) -> Tensor:
        rows, start = stop[:, None] - taps + tap, starts[seq][:, None]
        return history[rows.where(rows >= start, len(x) + (seq[:, None] + 1) * taps + rows - start)]

    newest = last_inputs(torch.arange(len(starts), device=x.device), query_start_loc[1:])
    states.index_copy_(0, state_indices[:, 1].long(), newest.to(states.dtype))
    wide = torch.promote_types(x.dtype, torch.float32)
    result = (last_inputs(seq, token + 1).to(wide) * weight.T).sum(1)
    result = result if bias is None else result + bias
    return (F.silu(result) if silu else result).to(x.dtype).contiguous()


def gated_delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    beta: Tensor | None,
    states: Tensor,
    state_indices: Tensor,
    query_start_loc: Tensor,
    l2_norm: bool,
    scale: float,
) -> Tensor:
    """For each token and head: `S *= exp(log_decay)`, `S += outer(k, beta * (v - k @ S))`, and `scale * q @ S`.

    Without `beta` (`[T, H]`) the update is `outer(k, v)`, which is Mamba's. With `l2_norm`, `q` and `k` have length 1.

    `query` and `key` are `[T, a divisor of H, Dk]`, `value` and the result `[T, H, Dv]`, and `log_decay` is
    `[T, H, Dk or 1, Dv or 1]`. `states` is float32 `[slots, H * Dk * Dv]`.
    """
    (tokens, heads, value_dim), key_dim = value.shape, key.shape[2]
    q, k = (x.float().repeat_interleave(heads // x.shape[1], 1)[..., None] for x in (query, key))
    if l2_norm:
        q, k = (x * torch.rsqrt(x.square().sum(2, keepdim=True) + L2_EPS) for x in (q, k))
    v, decay, targets = value.float()[:, :, None], log_decay.float().exp(), state_indices[:, 1].long()

    def advance(state: Tensor, rows: slice, slots: Tensor) -> Tensor:
        state = state.view(-1, heads, key_dim, value_dim) * decay[rows]
        change = v[rows] if beta is None else (v[rows] - k[rows].mT @ state) * beta[rows, :, None, None]
        state = torch.addcmul(state, k[rows], change)
        states.index_copy_(0, slots, state.flatten(1))
        return (q[rows].mT @ state)[:, :, 0]

    if tokens == len(targets):
        result = advance(_first_states(states, state_indices), slice(None), targets)
    else:
        states.index_copy_(0, targets, _first_states(states, state_indices))
        slots = targets[owners(value, query_start_loc)[1]].split(1)
        result = torch.cat([advance(states[slot], slice(at, at + 1), slot) for at, slot in enumerate(slots)])
    return (result * scale).to(value.dtype).contiguous()


def owners(x: Tensor, query_start_loc: Tensor) -> tuple[Tensor, Tensor]:
    """The number of each token of `x`, and that of its sequence."""
    token = torch.arange(x.shape[0], device=x.device)
    return token, (token[:, None] >= query_start_loc[1:]).sum(1)


def _first_states(states: Tensor, state_indices: Tensor) -> Tensor:
    sources = state_indices[:, 0]
    return states[sources].where((sources > 0).view(-1, *[1] * (states.ndim - 1)), 0)
