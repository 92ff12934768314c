"""`paged_attention`: the ways to tile it, and its launches."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
import triton
from torch import Tensor

from accelerate_awq.custom_ops.ops import rounded_cache
from accelerate_awq.custom_ops.ops.arguments import OpCall
from accelerate_awq.custom_ops.runtime.chips import Chip
from accelerate_awq.custom_ops.triton.attention_kernels import (
    attend_kernel,
    combine_kernel,
    store_kernel,
    store_rounded_kernel,
)
from accelerate_awq.custom_ops.triton.launching import (
    aligned,
    dot_options,
    dot_type,
    launch,
    overlap_options,
    overlapping_if,
)
from accelerate_awq.custom_ops.weights.packing import ceil_div

_FEW_SPLITS, _MAX_SPLITS = 4, 32
_SHORT, _LONG = 16, 512  # tokens in a step: about as many as drafts have, and as many as prompts have
_SHORT_UP_TO = 64
_STORED_HEADS = 8


class Sizes(NamedTuple):
    tokens: int
    seqs: int
    heads: int
    kv_heads: int
    head_dim: int
    rotary_dim: int
    block_size: int
    cache_bits: int  # 0 unless it is rounded

    @staticmethod
    def of(call: OpCall) -> "Sizes":
        kv_heads, _, block_size, width = call.key_cache.shape
        head_dim = head_dim_of(call)
        bits = 0 if call.key_gains is None else rounded_cache.bits_of(width, head_dim)
        heads, rotary_dim = call.query.shape[-1] // head_dim, 0 if call.cos is None else call.cos.shape[-1]
        return Sizes(len(call.query), len(call.seq_lens), heads, kv_heads, head_dim, rotary_dim, block_size, bits)

    @property
    def is_decode(self) -> bool:
        return self.tokens == self.seqs

    @property
    def bucket(self) -> int:
        """The number of tokens that stands for this one. Steps with the same share a tiling."""
        if self.is_decode:
            return triton.next_power_of_2(self.tokens)
        return _SHORT if self.tokens <= _SHORT_UP_TO else _LONG

    @property
    def is_long(self) -> bool:
        return not self.is_decode and self.bucket == _LONG

    @property
    def is_short(self) -> bool:
        return self.bucket <= _SHORT

    def row_blocks(self, rows: int) -> int:
        """For each KV head. With prompts, a few more than are needed, since only the device knows their lengths."""
        group = self.heads // self.kv_heads
        return self.seqs * ceil_div(group, rows) if self.is_decode else self.tokens * group // rows + self.seqs


def head_dim_of(call: OpCall) -> int:
    """It reads no size that varies, which would become a constant of a traced graph."""
    return (call.key_cache if call.key_gains is None else call.key_gains).shape[-1]


def buckets(max_tokens: int, max_seqs: int) -> list[tuple[int, int]]:
    """A step's tokens and sequences, for each bucket that such steps can fall in."""
    decoding = [(1 << power, 1 << power) for power in range((max_seqs - 1).bit_length() + 1)]
    return decoding + [(_SHORT, 1)] + [(_LONG, 1)] * (max_tokens > _SHORT_UP_TO)


@dataclass(frozen=True)
class Tiling:
    rows: int  # heads of tokens in a block: a multiple of 16 for `tl.dot`, or 1 without it
    slots: int
    splits: int = 1  # of the keys, as in flash decoding
    warps: int = 4

    def __str__(self) -> str:
        return (
            f"{f'dot of {self.rows} rows' if self.rows > 1 else 'vector'} over {self.slots} slots, split {self.splits}"
        )


def split_to_fill(size: Sizes, chip: Chip, rows: int, slots: int, blocks_per_processor: int) -> Tiling:
    group = size.heads // size.kv_heads
    blocks = size.bucket * ceil_div(group, rows) if size.is_decode else ceil_div(size.bucket * group, rows)
    wanted = triton.next_power_of_2(ceil_div(blocks_per_processor * chip.processors, blocks * size.kv_heads))
    return Tiling(rows, slots, min(wanted, _MAX_SPLITS))


def tilings(call: OpCall, chip: Chip) -> list[Tiling]:
    """The first is the default. None depends on the sequences' lengths, so a longer text builds nothing."""
    size = Sizes.of(call)
    group, slots = size.heads // size.kv_heads, 64 if size.head_dim <= 128 else 32

    if size.cache_bits and size.head_dim > 64:
        slots = 32

    split = partial(split_to_fill, size, chip)
    vector = [split(1, slots // 2, 4), split(1, slots // 2, 1)]
    crowded = chip.is_rdna or (chip.is_cdna and size.head_dim > 128)  # the matrix instructions' operands would spill
    if crowded or not chip.has_matrix_units or call.query.dtype == torch.float32:
        warps = 16 if size.cache_bits and chip.is_rdna else 8
        found = [Tiling(16, 16, warps=warps)] * (size.is_long and size.head_dim <= 128) + vector
    elif size.is_long and size.cache_bits:  # unpacking needs registers too
        tall = Tiling(64, 32 if size.head_dim <= 64 else 16, warps=8)
        found = [tall, Tiling(32, 32)] if size.head_dim <= 128 else [Tiling(16, 16, warps=8)]
    elif size.is_long:
        found = [Tiling(64, 32), Tiling(32, 64)] if size.head_dim <= 128 else [Tiling(16, 32)]
        if chip.target == "sm_90" and size.head_dim <= 128:  # whose `wgmma` keeps the keys out of the registers
            found = [Tiling(64, 64), found[0]]
    else:
        dots = [split(16, slots, 2), split(16, slots // 2, 1)]
        if size.is_decode and 2 * size.bucket * size.kv_heads > chip.processors:  # so there is no launch to combine
            dots = [Tiling(16, slots), *[Tiling(16, 2 * slots)] * (chip.shared_bytes > 128 * 1024), dots[0]]
        found = [vector[0], *dots] if group == 1 and size.is_decode else [*dots, vector[0]]
    return list(dict.fromkeys(found))


def may_win(tiling: Tiling, call: OpCall) -> bool:
    """Without `tl.dot`, each token of a prompt reads the keys for itself."""
    return tiling.rows > 1 or Sizes.of(call).is_decode


def check_shapes(call: OpCall) -> None:
    """The kernels trust these, and a wrong one would reach outside a tensor."""
    tokens, seqs, heads, kv_heads, head_dim, rotary_dim, _, bits = Sizes.of(call)
    expected = {
        "query": (tokens, 1, heads * head_dim),
        **dict.fromkeys(("key", "value"), (tokens, 1, kv_heads * head_dim)),
        **dict.fromkeys(("query_norm", "key_norm"), (head_dim,)),
        **dict.fromkeys(("cos", "sin"), (tokens, 1, min(rotary_dim, head_dim))),
        **dict.fromkeys(("key_cache", "value_cache"), tuple(call.key_cache.shape)),
        **dict.fromkeys(("slot_mapping", "last_visible"), (tokens,)),
        "block_table": (seqs, call.block_table.shape[-1]),
        "seq_lens": (seqs,),
        "query_start_loc": (seqs + 1,),
        "sinks": (heads,),
    }
    if bits:
        if head_dim % rounded_cache.RUN or call.key_means is None:
            raise RuntimeError("a rounded cache needs means, and heads of a multiple of 32")
        slot_words = rounded_cache.slot_words(head_dim, bits)
        expected["key_cache"] = (kv_heads, call.key_cache.shape[1], rounded_cache.SLOTS, slot_words)
        expected["key_gains"] = (kv_heads, head_dim)
        expected["key_means"] = (kv_heads, max(call.key_means.shape[1], 1), head_dim)
    check_tensors(call, expected)
    if (call.key is None) != (call.value is None):
        raise RuntimeError("expected both a key and a value, or neither")
    if heads % kv_heads:
        raise RuntimeError(f"{heads} heads do not fit a cache of shape {list(call.key_cache.shape)}")


def check_tensors(call: OpCall, expected: dict[str, tuple[int, ...]]) -> None:
    for name, shape in expected.items():
        tensor = getattr(call, name)
        if tensor is not None and (tensor.shape != shape or tensor.device != call.query.device):
            raise RuntimeError(f"{name} has the shape {list(tensor.shape)} on {tensor.device}, expected {list(shape)}")


def attend(call: OpCall, tiling: Tiling, chip: Chip) -> Tensor:
    """When decoding over an unrounded cache, attention itself writes the new key. Otherwise a launch before does."""
    check_shapes(call)
    size = Sizes.of(call)
    chip = overlapping_if(size.is_short, chip)
    group, padded = size.heads // size.kv_heads, max(triton.next_power_of_2(size.head_dim), 16)
    out: Tensor = call.query.new_empty(call.query.shape)
    parts, stats = partial_results(out, size, tiling)

    def tensors(*names: str) -> dict[str, Tensor | None]:
        return {name: None if (tensor := getattr(call, name)) is None else aligned(tensor) for name in names}

    shared = {
        **tensors("key", "value", "key_norm", "cos", "sin", "slot_mapping"),
        **{"value_cache": call.value_cache, "num_slots": call.key_cache.shape[1] * size.block_size},
        **{"eps": call.eps, "offset": call.offset},
        **{"KV_HEADS": size.kv_heads, "HEAD_DIM": size.head_dim, "HALF": size.rotary_dim // 2, "BLOCK_D": padded},
        **overlap_options(chip),
    }
    shared_if_rounded = {
        **tensors("key_gains", "key_means", "seq_lens", "query_start_loc"),
        **{"num_seqs": size.seqs, "mean_spans": call.key_means.shape[1] if size.cache_bits else 0},
        "BITS": size.cache_bits,
    }
    grid = (size.tokens, ceil_div(size.kv_heads, _STORED_HEADS))
    if call.key is not None and size.cache_bits:
        launch(store_rounded_kernel, grid, call.key_cache, **shared, **shared_if_rounded, BLOCK_H=_STORED_HEADS)
        shared |= {"key": None, "value": None}
    elif call.key is not None and not size.is_decode:
        launch(store_kernel, grid, call.key_cache, **shared, BLOCK_H=_STORED_HEADS)
    options = dot_options(chip, tiling.warps, 2)
    if size.cache_bits and chip.backend == "cuda":  # or the assembler spills to stay at 128
        options["maxnreg"] = 255
    launch(
        attend_kernel,
        (size.row_blocks(tiling.rows), size.kv_heads, tiling.splits),
        call.key_cache,
        **shared,
        **shared_if_rounded,
        **tensors("query", "query_norm", "sinks", "block_table", "last_visible"),
        out=parts,
        stats=stats,
        table_width=call.block_table.shape[1],
        scale=call.scale,
        SOFTCAP=call.softcap,
        SLIDING_WINDOW=call.sliding_window,
        CHUNK_SIZE=call.chunk_size,
        IS_DECODE=size.is_decode,
        GQA_GROUP=group,
        BLOCK_SIZE=size.block_size,
        SLOT_WIDTH=call.key_cache.shape[3],
        DOT_TYPE=dot_type(call.query.dtype),
        BLOCK_M=tiling.rows,
        BLOCK_N=tiling.slots,
        **options,
    )
    if stats is not None:
        combine(parts, stats, out, chip)
    return out


def partial_results(out: Tensor, size: Sizes, tiling: Tiling) -> tuple[Tensor, Tensor | None]:
    """Where a kernel writes each split's mix, and its peak and total. Without splits that is `out` alone."""
    if tiling.splits == 1:
        return out, None
    shape = (size.tokens * size.heads, tiling.splits)
    return out.new_empty((*shape, size.head_dim), dtype=torch.float32), out.new_empty((*shape, 2), dtype=torch.float32)


def combine(parts: Tensor, stats: Tensor, out: Tensor, chip: Chip) -> None:
    rows, splits, head_dim = parts.shape
    most = _FEW_SPLITS if splits <= _FEW_SPLITS else _MAX_SPLITS
    padded = max(triton.next_power_of_2(head_dim), 16)
    launch(combine_kernel, (rows,), parts, stats, out, splits, head_dim, most, padded, **overlap_options(chip))
