"""The checksums of any number of tensors in one launch, which finds them through a table of addresses."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from accelerate_awq.custom_ops.ops.samples import Arguments, Samples
from accelerate_awq.custom_ops.runtime.chips import Chip
from accelerate_awq.custom_ops.triton.launching import launch, warp_options
from accelerate_awq.custom_ops.triton.sampling_weights import split_mix
from accelerate_awq.custom_ops.tuning.probes import Shape
from accelerate_awq.custom_ops.tuning.tuner import TunableKernel
from accelerate_awq.custom_ops.weights.layouts import ROWS

_TILE = tl.constexpr(2048)  # words
_MAX_PARTS = 128  # blocks that share a tensor
_WARPS = 4


@triton.jit
def _total_of(words: tl.tensor, index: tl.tensor, is_inside: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(is_inside, split_mix(words, index).to(tl.int64), 0))


@triton.jit
def checksum_kernel(table: tl.tensor, partial_sums: tl.tensor) -> None:
    """`table` has each tensor's address and size in bytes. The blocks that share a tensor take its tiles in turn."""
    tensor = tl.program_id(0)
    part = tl.program_id(1).to(tl.int64)
    num_parts = tl.num_programs(1)
    address = tl.load(table + 2 * tensor)
    num_bytes = tl.load(table + 2 * tensor + 1)
    num_words = num_bytes >> 3

    place = tl.arange(0, 8)
    is_left_over = place < tl.where(part == 0, num_bytes & 7, 0)
    left_over = tl.load(address.to(tl.pointer_type(tl.uint8)) + num_words * 8 + place, is_left_over, other=0)
    total = _total_of(left_over, num_words + place, is_left_over)

    first = part * _TILE
    while first < num_words:
        index = first + tl.arange(0, _TILE)
        words = tl.load(address.to(tl.pointer_type(tl.int64)) + index, index < num_words, other=0)
        total += _total_of(words, index, index < num_words)
        first += num_parts * _TILE
    tl.store(partial_sums + tensor * num_parts + part, total)


def _readable(tensor: Tensor) -> Tensor:
    if tensor.is_contiguous() and tensor.data_ptr() % 8 == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


class Checksums(TunableKernel):
    def accepts(self, args: Arguments) -> bool:
        """A subclass may keep its values elsewhere than at its address."""
        sums, tensors = args
        are_plain = all(type(x) in (Tensor, torch.nn.Parameter) and x.device == sums.device for x in tensors)
        return are_plain and sums.dtype == torch.int64 and sums.shape == (len(tensors),)

    def shape(self, args: Arguments) -> Shape:
        return Shape("any size", (), (torch.int64,))

    def probe(self, args: Arguments) -> Arguments:
        """On a card, so large that a block takes several tiles. The interpreter's time goes by the blocks."""
        tiles = 2 if args[0].is_cpu else 2 * _MAX_PARTS
        return Samples(args[0].device, torch.float16, ROWS.name).checksum(tiles * _TILE.value + 5)

    def run(self, config: Any, chip: Chip, args: Arguments) -> None:
        sums, tensors = args
        readable = [_readable(tensor) for tensor in tensors]
        table = sums.new_tensor([(tensor.data_ptr(), tensor.nbytes) for tensor in readable])
        largest = max(tensor.nbytes for tensor in readable)
        grid = len(readable), min(largest // (8 * _TILE.value) + 1, _MAX_PARTS)
        partial_sums = sums.new_empty(grid)
        launch(checksum_kernel, grid, table, partial_sums, **warp_options(chip, _WARPS))
        torch.sum(partial_sums, 1, out=sums)


KERNELS = [Checksums("checksum")]
