"""`latent_attention`: torch's batched products with the two weights, and our kernel between them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
import triton
from torch import Tensor

from accelerate_awq.custom_ops.ops.arguments import OpCall
from accelerate_awq.custom_ops.ops.latent_attention import LatentHeads
from accelerate_awq.custom_ops.ops.samples import Arguments, Samples
from accelerate_awq.custom_ops.runtime.chips import Chip
from accelerate_awq.custom_ops.triton.attention import (
    Sizes,
    Tiling,
    check_tensors,
    combine,
    partial_results,
    split_to_fill,
)
from accelerate_awq.custom_ops.triton.attention_tuning import probed_lengths, resized_calls
from accelerate_awq.custom_ops.triton.latent_kernels import attend_to_latents_kernel, store_latents_kernel
from accelerate_awq.custom_ops.triton.launching import (
    aligned,
    dot_options,
    dot_type,
    launch,
    overlap_options,
    overlapping_if,
)
from accelerate_awq.custom_ops.tuning.probes import Shape, all_floats, dtypes_of
from accelerate_awq.custom_ops.tuning.tuner import TunableKernel
from accelerate_awq.custom_ops.weights.layouts import ROWS

_WIDEST_LATENT = 512


def _heads_of(call: OpCall) -> LatentHeads:
    count, key, latent = call.key_weight.shape
    return LatentHeads(count, latent, key, call.rotary_cache.shape[-1], call.value_weight.shape[-1])


def _sizes_of(call: OpCall) -> Sizes:
    """As those of attention with one KV head, which is the latent."""
    heads, block_size = _heads_of(call), call.latent_cache.shape[2]
    return Sizes(len(call.query), len(call.seq_lens), heads.queries, 1, heads.latent, heads.rotary, block_size, 0)


def _tilings(call: OpCall, chip: Chip) -> list[Tiling]:
    size = _sizes_of(call)
    vector = split_to_fill(size, chip, 1, 8, 4)
    if chip.is_rdna or not chip.has_matrix_units or call.query.dtype == torch.float32:  # `tl.dot` would spill
        return [vector]
    slots = 16 if chip.is_cdna else 32
    dots = [Tiling(16, slots)] if size.is_long else [split_to_fill(size, chip, 16, slots, each) for each in (1, 2)]
    if size.is_long and chip.backend == "cuda":
        dots.insert(0, Tiling(32, 32))
    return list(dict.fromkeys([*(replace(tiling, warps=8) for tiling in dots), vector]))


def _check_shapes(call: OpCall) -> None:
    """The kernels trust these, and a wrong one would reach outside a tensor."""
    heads, size = _heads_of(call), _sizes_of(call)
    slots = (1, call.latent_cache.shape[1], size.block_size)
    expected = {
        "query": (size.tokens, 1, heads.queries * (heads.key + heads.rotary)),
        "latent": (size.tokens, 1, heads.latent),
        "rotary_key": (size.tokens, 1, heads.rotary),
        "value_weight": (heads.queries, heads.latent, heads.value),
        "latent_cache": (*slots, heads.latent),
        "rotary_cache": (*slots, heads.rotary),
        "slot_mapping": (size.tokens,),
        "block_table": (size.seqs, call.block_table.shape[-1]),
        "seq_lens": (size.seqs,),
        "query_start_loc": (size.seqs + 1,),
    }
    check_tensors(call, expected)


def _by_head(x: Tensor, weight: Tensor) -> Tensor:
    """From `[tokens, heads, inputs]` to a contiguous `[tokens, heads, outputs]`."""
    out = x.new_empty((len(x), len(weight), weight.shape[2]))
    torch.bmm(x.transpose(0, 1), weight, out=out.transpose(0, 1))
    return out


def _attend(call: OpCall, tiling: Tiling, chip: Chip) -> Tensor:
    _check_shapes(call)
    heads, size = _heads_of(call), _sizes_of(call)
    chip = overlapping_if(size.is_short, chip)
    caches = call.latent_cache, call.rotary_cache
    shared = {
        "num_slots": call.latent_cache.shape[1] * size.block_size,
        "LATENT_DIM": heads.latent,
        "ROTARY_DIM": heads.rotary,
        "BLOCK_L": max(triton.next_power_of_2(heads.latent), 16),
        "BLOCK_R": max(triton.next_power_of_2(heads.rotary), 16),
        **overlap_options(chip),
    }
    new = map(aligned, (call.latent, call.rotary_key, call.slot_mapping))
    launch(store_latents_kernel, (size.tokens,), *caches, *new, **shared)

    query = aligned(call.query).view(size.tokens, heads.queries, -1)
    absorbed = _by_head(query[..., : heads.key], call.key_weight)
    mixed = torch.empty_like(absorbed)
    parts, stats = partial_results(mixed, size, tiling)
    launch(
        attend_to_latents_kernel,
        (size.row_blocks(tiling.rows), tiling.splits),
        *caches,
        absorbed,
        query,
        *map(aligned, (call.block_table, call.seq_lens, call.query_start_loc)),
        out=parts,
        stats=stats,
        num_seqs=size.seqs,
        table_width=call.block_table.shape[1],
        scale=call.scale,
        IS_DECODE=size.is_decode,
        HEADS=heads.queries,
        KEY_DIM=heads.key,
        BLOCK_SIZE=size.block_size,
        DOT_TYPE=dot_type(query.dtype),
        BLOCK_M=tiling.rows,
        BLOCK_N=tiling.slots,
        **shared,
        **dot_options(chip, tiling.warps, 2),
    )
    if stats is not None:
        combine(parts, stats, mixed, chip)
    return _by_head(mixed, call.value_weight).view(size.tokens, 1, -1)


class LatentAttentions(TunableKernel):
    def accepts(self, args: Arguments) -> bool:
        call = OpCall(self.op, args)
        caches = call.latent_cache, call.rotary_cache
        floats = call.latent, call.rotary_key, call.key_weight, call.value_weight, *caches
        alike = all_floats(call.query) and all(tensor.dtype == call.query.dtype for tensor in floats)
        return alike and all(map(Tensor.is_contiguous, caches)) and _heads_of(call).latent <= _WIDEST_LATENT

    def shape(self, args: Arguments) -> Shape:
        call = OpCall(self.op, args)
        size = _sizes_of(call)
        wording = "{1} heads over latents of {2}, " + (
            "batch to {0}" if size.is_decode else "prompts of {0} tokens or so"
        )
        return Shape(wording, (size.bucket, *_heads_of(call), size.block_size), dtypes_of(call.query))

    def validate(self, args: Arguments) -> None:
        _check_shapes(OpCall(self.op, args))

    def probe(self, args: Arguments) -> Arguments:
        call = OpCall(self.op, args)
        size, device = _sizes_of(call), call.query.device
        samples = Samples(device, call.query.dtype, ROWS.name)
        return samples.latent_attention(*probed_lengths(size, device), _heads_of(call), size.block_size)

    def other_sizes(self, args: Arguments, tokens: int, seqs: int) -> Iterator[Arguments]:
        return resized_calls(OpCall(self.op, args), ("query", "latent", "rotary_key"), tokens, seqs)

    def candidates(self, args: Arguments, chip: Chip) -> Sequence[Tiling]:
        return _tilings(OpCall(self.op, args), chip)

    def may_win(self, config: Any, chip: Chip, args: Arguments) -> bool:
        """Without `tl.dot`, each head reads the latents for itself."""
        return bool(config.rows > 1)

    def run(self, config: Any, chip: Chip, args: Arguments) -> Tensor:
        return _attend(OpCall(self.op, args), config, chip)


KERNELS = [LatentAttentions("latent_attention")]
