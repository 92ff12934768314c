"""Biases and penalties. A block takes one row, and touches only the logits of the tokens that the row names."""

from typing import Any

import torch
import triton
import triton.language as tl

from accelerate_awq.custom_ops.ops.arguments import OpCall
from accelerate_awq.custom_ops.ops.samples import Arguments, Samples
from accelerate_awq.custom_ops.runtime.chips import Chip
from accelerate_awq.custom_ops.triton.launching import aligned, launch, warp_options
from accelerate_awq.custom_ops.tuning.probes import Shape
from accelerate_awq.custom_ops.tuning.tuner import TunableKernel
from accelerate_awq.custom_ops.weights.layouts import ROWS

_TOKENS = tl.constexpr(1024)  # of the history, at a time
_PAIRED = tl.constexpr(64)  # ids that are compared with each other at a time
_WARPS = 8
_DTYPES = (torch.float32, *[torch.int64] * 3, *[torch.float32] * 3, torch.int64, torch.float32, torch.int64)


@triton.jit
def _add_at(target: tl.tensor, ids: tl.tensor, amounts: tl.tensor, is_used: tl.tensor) -> None:
    """Without atomics: the threads that share an id all write the same sum."""
    is_same = (ids[:, None] == ids[None, :]) & is_used[:, None]
    sums = tl.load(target + ids, is_used, other=0) + tl.sum(tl.where(is_same, amounts[:, None], 0), 0)
    tl.debug_barrier()
    tl.store(target + ids, sums, is_used)
    tl.debug_barrier()


@triton.jit(do_not_specialize=["vocab_size", "width", "num_biases"])
def penalize_kernel(
    logits: tl.tensor,
    token_ids: tl.tensor,
    seq_lens: tl.tensor,
    prompt_lens: tl.tensor,
    repetition_penalty: tl.tensor,
    presence_penalty: tl.tensor,
    frequency_penalty: tl.tensor,
    bias_ids: tl.tensor,
    bias: tl.tensor,
    bias_until: tl.tensor,
    originals: tl.tensor,
    counts: tl.tensor,
    vocab_size: int,
    width: int,
    num_biases: int,
) -> None:
    """All `originals` are read before any logit is written, so a token that repeats is penalised once."""
    row = tl.program_id(0).to(tl.int64)
    logits += row * vocab_size
    counts += row * vocab_size
    token_ids += row * width
    originals += row * width
    seq_len = tl.load(seq_lens + row)
    prompt_len = tl.load(prompt_lens + row)
    repetition = tl.load(repetition_penalty + row)
    presence = tl.load(presence_penalty + row)
    frequency = tl.load(frequency_penalty + row)

    for first in range(0, num_biases, _PAIRED):
        entry = first + tl.arange(0, _PAIRED)
        place = row * num_biases + entry
        is_entry = entry < num_biases
        is_active = is_entry & (seq_len < tl.load(bias_until + place, is_entry, other=0))
        biased = tl.load(bias_ids + place, is_entry, other=0).to(tl.int32)
        _add_at(logits, biased, tl.load(bias + place, is_entry, other=0), is_active)

    needs_counts = (presence != 0) | (frequency != 0)
    length = tl.where(needs_counts | (repetition != 1), tl.minimum(seq_len, width), 0).to(tl.int32)
    counted = tl.where(needs_counts, length, 0)
    for first in range(0, length, _TOKENS):
        at = first + tl.arange(0, _TOKENS)
        ids = tl.load(token_ids + at, at < length, other=0)
        tl.store(originals + at, tl.load(logits + ids, at < length, other=0), at < length)
        tl.store(counts + ids, 0.0, at < counted)
    tl.debug_barrier()

    answer_start = tl.minimum(tl.maximum(prompt_len, 0), counted).to(tl.int32)
    for first in range(answer_start, counted, _PAIRED):
        column = first + tl.arange(0, _PAIRED)
        answer = tl.load(token_ids + column, column < length, other=0).to(tl.int32)
        _add_at(counts, answer, tl.full((_PAIRED,), 1, tl.float32), column < length)

    for first in range(0, length, _TOKENS):
        at = first + tl.arange(0, _TOKENS)
        ids = tl.load(token_ids + at, at < length, other=0)
        said = tl.load(counts + ids, at < counted, other=0)
        scores = tl.load(originals + at, at < length, other=0) - tl.where(said > 0, presence + said * frequency, 0)
        tl.store(logits + ids, tl.where(scores < 0, scores * repetition, tl.div_rn(scores, repetition)), at < length)


class Penalties(TunableKernel):
    def accepts(self, args: Arguments) -> bool:
        return tuple(x.dtype for x in args) == _DTYPES and bool(args[0].is_contiguous())

    def shape(self, args: Arguments) -> Shape:
        return Shape("any size", (), (torch.float32,))

    def validate(self, args: Arguments) -> None:
        call = OpCall(self.op, args)
        has_all_rows = all(len(x) == len(call.logits) for x in args)
        if not (has_all_rows and call.bias_ids.shape == call.bias.shape == call.bias_until.shape):
            raise RuntimeError(f"logits of shape {list(call.logits.shape)} do not fit the penalties or the biases")

    def probe(self, args: Arguments) -> Arguments:
        """Long histories over few tokens, so that these repeat within and between a block's steps."""
        length = 2500
        call = OpCall(self.op, Samples(args[0].device, torch.float32, ROWS.name).penalize(4, 700, length))
        call.seq_lens[0] = length
        call.prompt_lens[0] = length - 300
        call.presence_penalty[1] = 0
        call.frequency_penalty[1] = 0
        call.bias_ids[:, 1] = call.bias_ids[:, 0]
        return call.args

    def run(self, config: Any, chip: Chip, args: Arguments) -> None:
        call = OpCall(self.op, args)
        rows, vocab_size = call.logits.shape
        tensors = call.logits, *map(aligned, args[1:])
        scratch = call.logits.new_empty(call.token_ids.shape), torch.empty_like(call.logits)
        sizes = vocab_size, call.token_ids.shape[1], call.bias.shape[1]
        launch(penalize_kernel, (rows,), *tensors, *scratch, *sizes, **warp_options(chip, _WARPS))


KERNELS = [Penalties("penalize")]
