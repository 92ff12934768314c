"""The ops that carry a state from token to token.

The `T` tokens of `n` sequences are packed as in `paged_attention`. Sequence `i` starts from the slot
`read_slots[i]` (int32 `[n]`) of `states`. The state after token `t` is stored in `write_slots[t]` (int32 `[T]`).
Slot 0 stands for no state: it reads as zeros, and nothing is stored in it. Any other slot is written at most once, and
is then not read. So a call can be repeated.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor

L2_EPS = 1e-6


def causal_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    states: Tensor,
    read_slots: Tensor,
    write_slots: Tensor,
    query_start_loc: Tensor,
    silu: bool,
) -> Tensor:
    """Each channel's weighted sum over its last `K` tokens, then optionally SiLU.

    `x` and the result are `[T, C]`, and `weight` is `[C, K]`. `states` `[slots, K, C]` holds the last inputs.
    """
    taps, (token, seq) = weight.shape[1], owners(x, query_start_loc)
    history = torch.cat((x, _first_states(states, read_slots).flatten(0, 1).to(x.dtype)))
    start = query_start_loc[seq][:, None]
    rows = token[:, None] + 1 - taps + torch.arange(taps, device=x.device)
    rows_in_state = len(x) + (seq[:, None] + 1) * taps + rows - start
    windows = history[rows.where(rows >= start, rows_in_state)]
    with _keeping_slot_zero(states):
        states.index_copy_(0, write_slots.long(), windows.to(states.dtype))
    wide = torch.promote_types(x.dtype, torch.float32)
    result = (windows.to(wide) * weight.T).sum(1)
    result = result if bias is None else result + bias
    return (F.silu(result) if silu else result).to(x.dtype).contiguous()


def gated_delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    beta: Tensor | None,
    states: Tensor,
    read_slots: Tensor,
    write_slots: Tensor,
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
    v, decay, targets = value.float()[:, :, None], log_decay.float().exp(), write_slots.long()

    def advance(state: Tensor, rows: slice) -> tuple[Tensor, Tensor]:
        state = state * decay[rows]
        change = v[rows] if beta is None else (v[rows] - k[rows].mT @ state) * beta[rows, :, None, None]
        state = torch.addcmul(state, k[rows], change)
        states.index_copy_(0, targets[rows], state.flatten(1))
        return (q[rows].mT @ state)[:, :, 0], state

    current = _first_states(states, read_slots).view(-1, heads, key_dim, value_dim)
    with _keeping_slot_zero(states):
        if tokens == len(read_slots):
            result, _ = advance(current, slice(None))
        else:
            outputs = []
            for at, seq in enumerate(owners(value, query_start_loc)[1].split(1)):
                output, current[seq] = advance(current[seq], slice(at, at + 1))
                outputs.append(output)
            result = torch.cat(outputs)
    return (result * scale).to(value.dtype).contiguous()


def owners(x: Tensor, query_start_loc: Tensor) -> tuple[Tensor, Tensor]:
    """The number of each token of `x`, and that of its sequence."""
    token = torch.arange(x.shape[0], device=x.device)
    return token, (token[:, None] >= query_start_loc[1:]).sum(1)


def _first_states(states: Tensor, read_slots: Tensor) -> Tensor:
    return states[read_slots].where((read_slots > 0).view(-1, *[1] * (states.ndim - 1)), 0)


@contextmanager
def _keeping_slot_zero(states: Tensor) -> Iterator[None]:
    """Undoes the writes to it. To leave them out would take shapes that depend on values."""
    before = states[0].clone()
    yield
    states[0] = before
