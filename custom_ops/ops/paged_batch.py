"""What the references of the attention ops share: where a packed batch's tokens lie, and attention over their slots."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from accelerate_awq.custom_ops.ops.samples import Samples
from accelerate_awq.custom_ops.weights.packing import ceil_div

# From slots and their positions, to keys and values `[kv_heads, slots, channels]`.
ReadCache = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


class PagedBatch(NamedTuple):
    """These arguments of `paged_attention`, in its order."""

    slot_mapping: Tensor
    block_table: Tensor
    seq_lens: Tensor
    query_start_loc: Tensor

    @staticmethod
    def scattered(
        samples: Samples, query_lens: Sequence[int], seq_lens: Sequence[int], block_size: int
    ) -> "PagedBatch":
        """A sample, over a cache with as many blocks as its table has entries."""
        width = ceil_div(max(seq_lens), block_size)
        table = torch.randperm(len(seq_lens) * width, generator=samples.generator).view(-1, width)
        slots = (table[:, :, None] * block_size + torch.arange(block_size)).flatten(1)
        new = [own[length - count : length] for own, count, length in zip(slots, query_lens, seq_lens, strict=True)]
        numbers = (table, torch.tensor(seq_lens), torch.tensor([0, *query_lens]).cumsum(0))
        return PagedBatch(torch.cat(new).to(samples.device), *(x.to(samples.device, torch.int32) for x in numbers))

    def places(self) -> tuple[Tensor | None, Tensor]:
        """Each token's sequence, or None if each sequence has one. And `[T, 1]`, the text's length up to the token."""
        tokens, seqs = self.slot_mapping.shape[0], self.seq_lens.shape[0]
        if isinstance(tokens, int) and isinstance(seqs, int) and tokens == seqs:
            return None, self.seq_lens.unsqueeze(1)
        token = torch.arange(tokens, device=self.seq_lens.device)
        seq = (token[:, None] >= self.query_start_loc[1:]).sum(1)
        return seq, (self.seq_lens[seq] - self.query_start_loc[seq + 1] + token + 1)[:, None]

    def columns(self, block_size: int) -> Tensor:
        """The positions that the table has room for."""
        return torch.arange(self.block_table.shape[1] * block_size, device=self.block_table.device)

    def attend(
        self,
        query: Tensor,
        read: ReadCache,
        block_size: int,
        seq: Tensor | None,
        visible: Tensor,
        scale: float,
        sinks: Tensor | None = None,
        softcap: float = 0.0,
    ) -> Tensor:
        """From `[T, heads, 1, channels]` to `[T, 1, heads * channels]`. `visible` is `[T, columns]`."""
        tokens = query.shape[0]
        column = self.columns(block_size)
        slots = column[:block_size].add(self.block_table.unsqueeze(2), alpha=block_size).flatten(1)
        if self.seq_lens.shape[0] == 1 < tokens:  # one copy of the keys serves all tokens
            query = query.transpose(0, 2)
            mask = visible[None, None]
            slots = slots.where(visible.any(0), self.slot_mapping[:1])
        else:
            mask = visible.view(tokens, 1, 1, -1)
            slots = (slots if seq is None else slots[seq]).where(visible, self.slot_mapping.unsqueeze(1))
        held = read(slots.flatten(), column.expand_as(slots).flatten())
        keys, values = (states.unflatten(1, slots.shape).transpose(0, 1) for states in held)
        return _attend(query, keys, values, mask, sinks, scale, softcap).view(tokens, 1, -1)


def _attend(
    query: Tensor, keys: Tensor, values: Tensor, mask: Tensor, sinks: Tensor | None, scale: float, softcap: float
) -> Tensor:
    """From `[B, heads, T, D]` to `[B, T, heads, D]`, under a `mask` `[B or 1, 1, T, S]`."""
    (batch, heads, tokens, head_dim), dtype = query.shape, query.dtype
    if query.is_cpu and dtype != torch.float64:  # where few processors multiply 16-bit floats
        query, keys, values = query.float(), keys.float(), values.float()
    group = heads // keys.shape[1]
    grouped = query.reshape(batch, keys.shape[1], -1, head_dim)  # the heads of a GQA group act as rows of one head
    mask = mask if tokens == 1 else mask.repeat(1, 1, group, 1)
    if softcap or sinks is not None:
        scores = grouped.float() @ keys.float().mT * scale
        scores = (torch.tanh(scores / softcap) * softcap if softcap else scores).masked_fill(~mask, -torch.inf)
        if sinks is not None:
            column = sinks.float().repeat_interleave(tokens).view(1, keys.shape[1], -1, 1)
            scores = torch.cat((scores, column.expand(batch, -1, -1, -1)), dim=-1)
        mixed = scores.softmax(-1)[..., : keys.shape[2]].to(values.dtype) @ values
    else:
        mixed = F.scaled_dot_product_attention(grouped, keys, values, attn_mask=mask, scale=scale)
    return mixed.reshape(batch, heads, tokens, -1).transpose(1, 2).to(dtype=dtype).contiguous()
