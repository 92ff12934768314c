"""Multi-head latent attention, as in DeepSeek-V2 and V3, over a paged cache of the latents."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from accelerate_awq.custom_ops.ops.paged_batch import PagedBatch
from accelerate_awq.custom_ops.ops.registry import Op, register_op
from accelerate_awq.custom_ops.ops.samples import Arguments, LayerShape, Samples


class LatentHeads(NamedTuple):
    """The number of heads, and numbers of channels."""

    queries: int
    latent: int
    key: int  # without the rotary ones
    rotary: int
    value: int


def reference(
    query: Tensor,
    latent: Tensor,
    rotary_key: Tensor,
    key_weight: Tensor,
    value_weight: Tensor,
    latent_cache: Tensor,
    rotary_cache: Tensor,
    slot_mapping: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    query_start_loc: Tensor,
    scale: float,
) -> Tensor:
    """A write to the cache, and causal attention over that. The tokens are packed as for `paged_attention`.

    Each token has a `latent` `[T, 1, L]` and a `rotary_key` `[T, 1, R]`, which all heads share. For head `h`, its key
    is `key_weight[h] @ latent` and then the rotary key, and its value is `latent @ value_weight[h]`. The weights are
    `[heads, K, L]` and `[heads, L, V]`, `query` is `[T, 1, heads * (K + R)]`, and the result is `[T, 1, heads * V]`.
    The caches are `[1, blocks, block_size, L]` and `[1, blocks, block_size, R]`.

    No key or value is ever computed: one weight is applied to the query, and the other to the mix of the latents.
    """
    heads, key_dim, latent_dim = key_weight.shape
    block_size, dtype = latent_cache.shape[2], query.dtype
    latents, rotary_keys = latent_cache.flatten(1, 2), rotary_cache.flatten(1, 2)
    latents.index_copy_(1, slot_mapping, latent.transpose(0, 1))
    rotary_keys.index_copy_(1, slot_mapping, rotary_key.transpose(0, 1))

    def read(slots: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        held = latents.index_select(1, slots)
        return torch.cat((held, rotary_keys.index_select(1, slots)), dim=-1), held

    if query.is_cpu and dtype != torch.float64:  # where few processors multiply 16-bit floats
        query, key_weight, value_weight = query.float(), key_weight.float(), value_weight.float()
    query = query.reshape(query.shape[0], heads, -1)
    absorbed = torch.einsum("thk,hkl->thl", query[..., :key_dim], key_weight)
    query = torch.cat((absorbed, query[..., key_dim:]), dim=-1).unsqueeze(2)

    batch = PagedBatch(slot_mapping, block_table, seq_lens, query_start_loc)
    seq, lengths = batch.places()
    mixed = batch.attend(query, read, block_size, seq, batch.columns(block_size) < lengths, scale)
    values = torch.einsum("thl,hlv->thv", mixed.view(-1, heads, latent_dim), value_weight)
    return values.reshape(query.shape[0], 1, -1).to(dtype).contiguous()


def make_inputs(
    samples: Samples, query_lens: Sequence[int], seq_lens: Sequence[int], heads: LatentHeads, block_size: int = 16
) -> Arguments:
    tokens = sum(query_lens)
    batch = PagedBatch.scattered(samples, query_lens, seq_lens, block_size)
    blocks = batch.block_table.numel()
    return (
        samples.floats(tokens, 1, heads.queries * (heads.key + heads.rotary)),
        samples.floats(tokens, 1, heads.latent),
        samples.floats(tokens, 1, heads.rotary),
        samples.floats(heads.queries, heads.key, heads.latent) * heads.latent**-0.5,
        samples.floats(heads.queries, heads.latent, heads.value) * heads.latent**-0.5,
        samples.floats(1, blocks, block_size, heads.latent),
        samples.floats(1, blocks, block_size, heads.rotary),
        *batch,
        (heads.key + heads.rotary) ** -0.5,
    )


def model_inputs(samples: Samples, layer: LayerShape) -> Iterator[Arguments]:
    heads = LatentHeads(16, layer.latent_dim, 128, layer.latent_dim // 8, 128)
    for query_lens in ([1], [1, 7], [1, 70]):
        yield make_inputs(samples, query_lens, [700, 200][: len(query_lens)], heads)


latent_attention = register_op(
    Op(
        name="latent_attention",
        reference=reference,
        fake=lambda query, value_weight: query.new_empty((*query.shape[:2], len(value_weight) * value_weight.shape[2])),
        mutates=("latent_cache", "rotary_cache"),
        make_inputs=make_inputs,
        example_inputs=lambda samples: make_inputs(samples, [1, 5], [40, 21], LatentHeads(3, 64, 24, 16, 40)),
        model_inputs=model_inputs,
    )
)
