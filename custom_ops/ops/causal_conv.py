"""The short convolution of a recurrent layer. `state_slots.py` says where its states are kept."""

from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from accelerate_awq.custom_ops.ops.registry import Op, register_op
from accelerate_awq.custom_ops.ops.samples import Arguments, LayerShape, Samples
from accelerate_awq.custom_ops.ops.state_slots import first_states, keeping_slot_zero, make_slots, owners


def reference(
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
    history = torch.cat((x, first_states(states, read_slots).flatten(0, 1).to(x.dtype)))
    start = query_start_loc[seq][:, None]
    rows = token[:, None] + 1 - taps + torch.arange(taps, device=x.device)
    rows_in_state = len(x) + (seq[:, None] + 1) * taps + rows - start
    windows = history[rows.where(rows >= start, rows_in_state)]
    with keeping_slot_zero(states):
        states.index_copy_(0, write_slots.long(), windows.to(states.dtype))
    wide = torch.promote_types(x.dtype, torch.float32)
    result = (windows.to(wide) * weight.T).sum(1)
    result = result if bias is None else result + bias
    return (F.silu(result) if silu else result).to(x.dtype).contiguous()


def make_inputs(samples: Samples, query_lens: Sequence[int], channels: int, taps: int, bias: bool = True) -> Arguments:
    """One with a bias has an activation too."""
    states = samples.floats(3 * len(query_lens) + 1, taps, channels)
    layer = (samples.floats(channels, taps), samples.floats(channels) if bias else None)
    return samples.floats(sum(query_lens), channels), *layer, states, *make_slots(samples, query_lens), bias


def model_inputs(samples: Samples, layer: LayerShape) -> Iterator[Arguments]:
    yield make_inputs(samples, [1, 9, 2], layer.hidden, 4)


causal_conv = register_op(
    Op(
        name="causal_conv",
        reference=reference,
        fake=lambda x: x.new_empty(x.shape),
        mutates=("states",),
        make_inputs=make_inputs,
        example_inputs=lambda samples: make_inputs(samples, [1, 5], 40, 4),
        model_inputs=model_inputs,
    )
)
