"""What the ops share that carry a state from token to token.

The `T` tokens of `n` sequences are packed as in `paged_attention`. Sequence `i` starts from the slot
`read_slots[i]` (int32 `[n]`) of `states`. The state after token `t` is stored in `write_slots[t]` (int32 `[T]`).
Slot 0 stands for no state: it reads as zeros, and nothing is stored in it. Any other slot is written at most once, and
is then not read. So a call can be repeated.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from accelerate_awq.custom_ops.ops.samples import Samples


def owners(x: Tensor, query_start_loc: Tensor) -> tuple[Tensor, Tensor]:
    """The number of each token of `x`, and that of its sequence."""
    token = torch.arange(x.shape[0], device=x.device)
    return token, (token[:, None] >= query_start_loc[1:]).sum(1)


def first_states(states: Tensor, read_slots: Tensor) -> Tensor:
    return states[read_slots].where((read_slots > 0).view(-1, *[1] * (states.ndim - 1)), 0)


@contextmanager
def keeping_slot_zero(states: Tensor) -> Iterator[None]:
    """Undoes the writes to it. To leave them out would take shapes that depend on values."""
    before = states[0].clone()
    yield
    states[0] = before


def make_slots(samples: Samples, query_lens: Sequence[int]) -> tuple[Tensor, ...]:
    """The second sequence is new. Some tokens store a state, up to twice as many as there are sequences."""
    seqs, tokens = len(query_lens), sum(query_lens)
    slots = torch.randperm(3 * seqs, generator=samples.generator) + 1
    read_slots = slots[:seqs]
    read_slots[1:2] = 0
    storing = torch.randperm(tokens, generator=samples.generator)[: 2 * seqs]
    write_slots = torch.zeros(tokens, dtype=torch.int64)
    write_slots[storing] = slots[seqs : seqs + len(storing)]
    query_start_loc = torch.tensor([0, *query_lens]).cumsum(0)
    return tuple(x.to(samples.device, torch.int32) for x in (read_slots, write_slots, query_start_loc))
