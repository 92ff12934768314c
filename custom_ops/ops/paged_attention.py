"""Attention over a paged KV cache."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from accelerate_awq.custom_ops.ops.paged_batch import PagedBatch
from accelerate_awq.custom_ops.ops.registry import Op, register_op, run_part
from accelerate_awq.custom_ops.ops.rounded_cache import MEAN_SPAN, KeyStatistics, RoundedCache, slot_words
from accelerate_awq.custom_ops.ops.samples import Arguments, Heads, LayerShape, Samples
from accelerate_awq.custom_ops.weights.packing import ceil_div


def reference(
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    query_norm: Tensor | None,
    key_norm: Tensor | None,
    eps: float,
    offset: float,
    cos: Tensor | None,
    sin: Tensor | None,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    query_start_loc: Tensor,
    sinks: Tensor | None,
    scale: float,
    softcap: float,
    sliding_window: int,
    chunk_size: int,
    last_visible: Tensor | None,
    key_gains: Tensor | None,
    key_means: Tensor | None,
) -> Tensor:
    """Optional norms on each head, optional `rotary`, a write to the KV cache, and causal attention over that.

    The `T` tokens of `n` sequences are packed: sequence `i` has those from `query_start_loc[i]` (int32 `[n + 1]`) to
    the next, and they are the last of its `seq_lens[i]` (int32 `[n]`). If `T` equals `n`, each has one.

    `query`, `key`, `value` and the result are `[T, 1, heads * D]`; `cos` and `sin` are `[T, 1, R]`. The caches are
    `[kv_heads, blocks, block_size, D]`. `block_table` (int32 `[n, width]`) lists each sequence's blocks, and
    `slot_mapping` (int64 `[T]`) is `block * block_size + offset` of each new token. No other slot matters.

    `sinks` (`[heads]`) are scores that join the softmax and have no value. A token sees the last `sliding_window`
    tokens, and only those in its own run of `chunk_size`. For these two and `softcap`, 0 means none.

    With `last_visible` (int32 `[T]`) a token also sees the later ones of its sequence up to that position, as those of
    one image see each other. A number below its own position adds nothing.

    Without `key` and `value` nothing is written: the tokens' slots must hold those of another layer or model.

    With `key_gains` and `key_means` the caches are rounded, as `rounded_cache.py` says. The new tokens are too.
    """
    block_size, dtype = key_cache.shape[2], query.dtype
    cache: _UnroundedCache | RoundedCache = _UnroundedCache(key_cache, value_cache)
    if key_gains is not None and key_means is not None:
        cache = RoundedCache(key_cache, value_cache, KeyStatistics(key_gains, key_means))
        query, key, query_norm, key_norm, cos, sin = map(_widened, (query, key, query_norm, key_norm, cos, sin))
    batch = PagedBatch(slot_mapping, block_table, seq_lens, query_start_loc)
    seq, lengths = batch.places()

    query = _split_heads(query, cache.head_dim)
    if key is None or value is None:
        query, _ = _norm_and_rotate(query, query, query_norm, None, eps, offset, cos, sin)
    else:
        key, value = _split_heads(key, cache.head_dim), _split_heads(value, cache.head_dim)
        query, key = _norm_and_rotate(query, key, query_norm, key_norm, eps, offset, cos, sin)
        cache.write(slot_mapping, lengths[:, 0] - 1, key.squeeze(2).transpose(0, 1), value.squeeze(2).transpose(0, 1))

    column = batch.columns(block_size)
    visible = column < lengths
    if last_visible is not None and seq is not None:
        visible |= (column <= last_visible[:, None]) & (column < seq_lens[seq, None])
    if sliding_window:
        visible &= column >= lengths - sliding_window
    if chunk_size:
        visible &= column >= (lengths - 1) // chunk_size * chunk_size
    return batch.attend(query, cache.read, block_size, seq, visible, scale, sinks, softcap).to(dtype)


class _UnroundedCache(NamedTuple):
    """With the methods of `RoundedCache`."""

    keys: Tensor
    values: Tensor

    @property
    def head_dim(self) -> int:
        return self.keys.shape[3]

    def write(self, slots: Tensor, positions: Tensor, keys: Tensor, values: Tensor) -> None:
        self.keys.flatten(1, 2).index_copy_(1, slots, keys)
        self.values.flatten(1, 2).index_copy_(1, slots, values)

    def read(self, slots: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        return self.keys.flatten(1, 2).index_select(1, slots), self.values.flatten(1, 2).index_select(1, slots)


def _widened(tensor: Any) -> Any:
    return None if tensor is None else tensor.float()


def _split_heads(flat: Tensor, head_dim: int) -> Tensor:
    return flat.reshape(flat.shape[0], flat.shape[2] // head_dim, 1, head_dim)


def _norm_and_rotate(
    query: Tensor,
    key: Tensor,
    query_norm: Tensor | None,
    key_norm: Tensor | None,
    eps: float,
    offset: float,
    cos: Tensor | None,
    sin: Tensor | None,
) -> tuple[Tensor, Tensor]:
    if query_norm is not None:
        query = run_part("rms_norm", query, query_norm, eps, offset, None)
    if key_norm is not None:
        key = run_part("rms_norm", key, key_norm, eps, offset, None)
    return (query, key) if cos is None else run_part("rotary", query, key, cos, sin)


def make_inputs(
    samples: Samples,
    query_lens: Sequence[int],
    seq_lens: Sequence[int],
    heads: Heads,
    softcap: float = 0.0,
    offset: float | None = None,
    sinks: bool = False,
    sliding_window: int = 0,
    chunk_size: int = 0,
    block_size: int = 16,
    span: int = 0,
    writes: bool = True,
    cache_bits: int = 0,
) -> Arguments:
    """The blocks are scattered over the cache. An `offset` of None leaves out the norms.

    The tokens of every other run of `span` positions see each other.
    """
    tokens = sum(query_lens)
    batch = PagedBatch.scattered(samples, query_lens, seq_lens, block_size)
    last_visible = None
    if span:
        runs = torch.cat([torch.arange(n - count, n) for count, n in zip(query_lens, seq_lens, strict=True)]) // span
        last_visible = (runs % 2 * ((runs + 1) * span - 1)).to(samples.device, torch.int32)
    arguments = (
        samples.floats(tokens, 1, heads.queries * heads.width),
        *(samples.floats(tokens, 1, heads.keys * heads.width) if writes else None for _ in range(2)),
        *(None if offset is None else samples.floats(heads.width) * 0.5 for _ in range(2)),
        *(1e-5, offset or 0.0),
        *(samples.angles(tokens, 1, heads) if heads.rotated else (None, None)),
    )
    caches = [samples.floats(heads.keys, batch.block_table.numel(), block_size, heads.width) for _ in range(2)]
    statistics: tuple[Tensor | None, ...] = (None, None)
    if cache_bits:
        *caches, statistics = _rounded(
            samples, caches[0], caches[1], cache_bits, min(ceil_div(max(seq_lens), MEAN_SPAN), 2)
        )
    return (
        *arguments,
        *caches,
        *batch,
        samples.floats(heads.queries) if sinks else None,
        *(heads.width**-0.5, softcap, sliding_window, chunk_size, last_visible),
        *statistics,
    )


def _rounded(samples: Samples, keys: Tensor, values: Tensor, bits: int, spans: int) -> RoundedCache:
    kv_heads, blocks, block_size, head_dim = keys.shape
    gains, means = (samples.floats(kv_heads, head_dim) / 4).exp(), samples.floats(kv_heads, spans, head_dim) / 4
    empty = (keys.new_empty((*keys.shape[:3], slot_words(head_dim, bits)), dtype=torch.int32) for _ in range(2))
    cache = RoundedCache(next(empty), next(empty), KeyStatistics(gains, means))
    slots = torch.arange(blocks * block_size, device=keys.device)
    cache.write(slots, slots * 0, keys.flatten(1, 2), values.flatten(1, 2))
    return cache


def model_inputs(samples: Samples, layer: LayerShape) -> Iterator[Arguments]:
    options = (layer.heads, layer.softcap, layer.head_norm, layer.has_sinks, layer.sliding_window)
    for query_lens in ([1], [1] * 4, [1, 7], [1, 70, 40]):
        seq_lens = [700, 200, 40, 9][: len(query_lens)]
        yield make_inputs(samples, query_lens, seq_lens, *options)
    for query_lens in ([1], [1, 70]):
        yield make_inputs(samples, query_lens, [700, 200][: len(query_lens)], *options, cache_bits=layer.cache_bits)


paged_attention = register_op(
    Op(
        name="paged_attention",
        reference=reference,
        fake=lambda query: query.new_empty(query.shape),
        mutates=("key_cache", "value_cache"),
        rounds_writes=lambda args: args[-1] is not None,
        make_inputs=make_inputs,
        example_inputs=lambda samples: make_inputs(samples, [1, 5], [40, 21], Heads(4, 2, 32, 32)),
        model_inputs=model_inputs,
    )
)
