"""The recurrence of a gated delta net or of Mamba. `state_slots.py` says where its states are kept."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from accelerate_awq.custom_ops.ops.registry import Op, register_op
from accelerate_awq.custom_ops.ops.samples import Arguments, Heads, LayerShape, Samples
from accelerate_awq.custom_ops.ops.state_slots import first_states, keeping_slot_zero, make_slots, owners

L2_EPS = 1e-6


def reference(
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

    current = first_states(states, read_slots).view(-1, heads, key_dim, value_dim)
    with keeping_slot_zero(states):
        if tokens == len(read_slots):
            result, _ = advance(current, slice(None))
        else:
            outputs = []
            for at, seq in enumerate(owners(value, query_start_loc)[1].split(1)):
                output, current[seq] = advance(current[seq], slice(at, at + 1))
                outputs.append(output)
            result = torch.cat(outputs)
    return (result * scale).to(value.dtype).contiguous()


def make_inputs(
    samples: Samples,
    query_lens: Sequence[int],
    heads: Heads,
    value_dim: int,
    beta: bool = True,
    decays: tuple[bool, bool] = (False, False),
) -> Arguments:
    """`decays` says whether each row of a state has its own, and each column. One with `beta` norms its keys."""
    tokens, count, size = sum(query_lens), heads.queries, heads.queries * heads.width * value_dim
    return (
        *(samples.floats(tokens, heads.keys, heads.width) for _ in range(2)),
        samples.floats(tokens, count, value_dim),
        -samples.floats(tokens, count, heads.width ** decays[0], value_dim ** decays[1]).float().square(),
        samples.floats(tokens, count).sigmoid() if beta else None,
        samples.floats(3 * len(query_lens) + 1, size).float(),
        *(*make_slots(samples, query_lens), beta, heads.width**-0.5),
    )


def model_inputs(samples: Samples, layer: LayerShape) -> Iterator[Arguments]:
    yield make_inputs(samples, [1, 9, 2], layer.heads, 128)


gated_delta_rule = register_op(
    Op(
        name="gated_delta_rule",
        reference=reference,
        fake=lambda value: value.new_empty(value.shape),
        mutates=("states",),
        make_inputs=make_inputs,
        example_inputs=lambda samples: make_inputs(samples, [1, 5], Heads(4, 2, 32, 32), 24),
        model_inputs=model_inputs,
    )
)
