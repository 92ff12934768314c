"""The attention kernels as the tuner sees them."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from accelerate_awq.custom_ops.ops.arguments import OpCall
from accelerate_awq.custom_ops.ops.samples import Arguments, Heads, Samples
from accelerate_awq.custom_ops.runtime.chips import Chip
from accelerate_awq.custom_ops.triton import attention
from accelerate_awq.custom_ops.tuning.probes import Shape, all_floats, dtypes_of
from accelerate_awq.custom_ops.tuning.tuner import TunableKernel
from accelerate_awq.custom_ops.weights.layouts import ROWS

_WIDEST_HEAD = 256
_MAX_PROBED_SLOTS = 1 << 17  # of all rows and heads together


def probed_lengths(size: attention.Sizes, device: torch.device) -> tuple[list[int], list[int]]:
    """Of the queries and of the sequences."""
    tokens = min(size.bucket, 64) if device.type == "cpu" else size.bucket
    query_lens = [1] * tokens if size.is_decode else [1, tokens - 1] if tokens <= 64 else [tokens]
    cached = max(64, min(128 if device.type == "cpu" else 1024, _MAX_PROBED_SLOTS // (tokens * size.kv_heads)))
    return query_lens, [cached - index % 23 + count for index, count in enumerate(query_lens)]


def resized_calls(call: OpCall, by_token: Sequence[str], tokens: int, seqs: int) -> Iterator[Arguments]:
    """One for each bucket. `by_token` names the arguments, beside the slots, that have a row for each token."""
    for count, rows in attention.buckets(tokens, seqs):
        lengths = dict.fromkeys((*by_token, "slot_mapping"), count)
        lengths |= {"block_table": rows, "seq_lens": rows, "query_start_loc": rows + 1}
        given = {name: tensor for name in lengths if (tensor := getattr(call, name)) is not None}
        yield call.replace(**{name: x.new_empty((lengths[name], *x.shape[1:])) for name, x in given.items()})


class Attentions(TunableKernel):
    def accepts(self, args: Arguments) -> bool:
        call = OpCall(self.op, args)
        cache_type = call.query.dtype if call.key_gains is None else torch.int32
        alike = all(states is None or states.dtype == call.query.dtype for states in (call.key, call.value))
        alike &= call.key_cache.dtype == call.value_cache.dtype == cache_type
        in_place = call.key_cache.is_contiguous() and call.value_cache.is_contiguous()
        are_floats = all_floats(
            call.query, call.query_norm, call.key_norm, call.cos, call.sinks, call.key_gains, call.key_means
        )
        return bool(alike and in_place and are_floats and attention.head_dim_of(call) <= _WIDEST_HEAD)

    def shape(self, args: Arguments) -> Shape:
        call = OpCall(self.op, args)
        size = attention.Sizes.of(call)
        options = {name: getattr(call, name) for name in ("softcap", "sliding_window", "chunk_size")}
        wording = "{}/{} heads of {}, " + ("batch to {}" if size.is_decode else "prompts of {} tokens or so")
        wording += "".join(f", {name} {value}" for name, value in options.items() if value)
        wording += ", spans" * (call.last_visible is not None) + ", only reading" * (call.key is None)
        wording += f", cache in {size.cache_bits} bits" * bool(size.cache_bits)
        sizes = (size.heads, size.kv_heads, size.head_dim, size.bucket, size.rotary_dim, size.block_size)
        floats = (call.query, call.query_norm, call.key_norm, call.cos, call.sinks, call.key_gains, call.key_means)
        return Shape(wording, sizes, dtypes_of(*floats))

    def validate(self, args: Arguments) -> None:
        attention.check_shapes(OpCall(self.op, args))

    def probe(self, args: Arguments) -> Arguments:
        """A cache of its own, with sequences of uneven lengths."""
        call = OpCall(self.op, args)
        size, device = attention.Sizes.of(call), call.query.device
        query_lens, seq_lens = probed_lengths(size, device)
        heads = Heads(size.heads, size.kv_heads, size.head_dim, size.rotary_dim)
        made = Samples(device, call.query.dtype, ROWS.name).paged_attention(
            query_lens,
            seq_lens,
            heads,
            call.softcap,
            call.offset,
            True,
            call.sliding_window,
            call.chunk_size,
            size.block_size,
            span=24,
            cache_bits=size.cache_bits,
        )
        pairs = zip(args, made, strict=True)
        return tuple(new.to(old.dtype) if isinstance(old, Tensor) else old and new for old, new in pairs)

    def other_sizes(self, args: Arguments, tokens: int, seqs: int) -> Iterator[Arguments]:
        by_token = ("query", "key", "value", "cos", "sin", "last_visible")
        return resized_calls(OpCall(self.op, args), by_token, tokens, seqs)

    def candidates(self, args: Arguments, chip: Chip) -> Sequence[attention.Tiling]:
        return attention.tilings(OpCall(self.op, args), chip)

    def may_win(self, config: Any, chip: Chip, args: Arguments) -> bool:
        return attention.may_win(config, OpCall(self.op, args))

    def run(self, config: Any, chip: Chip, args: Arguments) -> Tensor:
        return attention.attend(OpCall(self.op, args), config, chip)


KERNELS = [Attentions("paged_attention")]
