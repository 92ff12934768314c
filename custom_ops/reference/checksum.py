"""One number for each tensor's bytes."""

from collections.abc import Sequence

import torch
from torch import Tensor

from accelerate_awq.custom_ops.checksums import bytes_of
from accelerate_awq.custom_ops.reference.sampling import split_mix

_SLAB = 1 << 22  # words at a time, which bounds the memory


def checksum(sums: Tensor, tensors: Sequence[Tensor]) -> None:
    """Fill int64 `sums` with each tensor's sum of its 64-bit words, each scrambled with its index.

    The bytes that follow the last whole word count as a word each.
    """
    sums.zero_()
    for total, tensor in zip(sums, tensors, strict=True):
        raw = bytes_of(tensor)
        words = raw[: len(raw) // 8 * 8].view(torch.int64)
        for first in range(0, len(words), _SLAB):
            total.add_(_total_of(words[first : first + _SLAB], first))
        total.add_(_total_of(raw[words.nbytes :].long(), len(words)))


def _total_of(words: Tensor, first: int) -> Tensor:
    return split_mix(words, torch.arange(first, first + len(words), device=words.device)).sum()
