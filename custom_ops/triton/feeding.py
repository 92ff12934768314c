"""The last step's tokens, into the next step's inputs and histories."""

from typing import Any

import torch
import triton
import triton.language as tl

from accelerate_awq.custom_ops.ops.arguments import OpCall
from accelerate_awq.custom_ops.ops.samples import Arguments, Samples
from accelerate_awq.custom_ops.runtime.chips import Chip
from accelerate_awq.custom_ops.runtime.tensor_trees import tensors_in
from accelerate_awq.custom_ops.triton.launching import launch
from accelerate_awq.custom_ops.tuning.probes import Shape
from accelerate_awq.custom_ops.tuning.tuner import TunableKernel
from accelerate_awq.custom_ops.weights.layouts import ROWS

_BLOCK = tl.constexpr(128)


@triton.jit
def _resolved(ids: tl.tensor, last_tokens: tl.tensor) -> tl.tensor:
    chosen = tl.load(last_tokens + (-1 - ids), ids < 0, other=0)
    return tl.maximum(ids, tl.maximum(chosen, 0))


@triton.jit(do_not_specialize=["num_tokens", "num_rows", "width"])
def feed_kernel(
    input_ids: tl.tensor,
    last_tokens: tl.tensor,
    history: tl.tensor,
    logits_indices: tl.tensor,
    seq_lens: tl.tensor,
    num_tokens: int,
    num_rows: int,
    width: int,
) -> None:
    """A row may read its input before or after another thread has resolved it, and gets the same token."""
    index = tl.program_id(0) * _BLOCK + tl.arange(0, _BLOCK)
    is_token = index < num_tokens
    is_row = index < num_rows
    own = tl.load(input_ids + index, is_token, other=0)
    wanted = tl.load(logits_indices + index, is_row, other=0)
    column = tl.maximum(tl.load(seq_lens + index, is_row, other=0) - 1, 0)
    latest = _resolved(tl.load(input_ids + wanted, is_row, other=0), last_tokens)
    tl.store(input_ids + index, _resolved(own, last_tokens), own < 0)
    tl.store(history + index.to(tl.int64) * width + column, latest, is_row & (column < width))


class Feeds(TunableKernel):
    def accepts(self, args: Arguments) -> bool:
        are_plain = all(x.dtype == torch.int64 and x.is_contiguous() for x in tensors_in(args))
        return are_plain and OpCall(self.op, args).last_tokens is not None

    def shape(self, args: Arguments) -> Shape:
        return Shape("any size", (), (torch.int64,))

    def validate(self, args: Arguments) -> None:
        call = OpCall(self.op, args)
        if call.history is not None and not len(call.history) == len(call.logits_indices) == len(call.seq_lens):
            raise RuntimeError(f"a history of {len(call.history)} rows needs an index and a length for each")

    def probe(self, args: Arguments) -> Arguments:
        return Samples(args[0].device, torch.float32, ROWS.name).feed(300, 150, 20)

    def run(self, config: Any, chip: Chip, args: Arguments) -> None:
        input_ids, last_tokens, history, logits_indices, seq_lens = args
        if history is None:  # one binary serves both
            history, rows, width = input_ids, 0, 0
        else:
            rows, width = history.shape
        grid = (triton.cdiv(max(len(input_ids), rows), _BLOCK.value),)
        tensors = input_ids, last_tokens, history, logits_indices, seq_lens
        launch(feed_kernel, grid, *tensors, len(input_ids), rows, width)


KERNELS = [Feeds("feed")]
