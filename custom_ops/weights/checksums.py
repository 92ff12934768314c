"""Noticing that tensors have changed, also through `.data`, which leaves no trace in torch."""

from collections.abc import Sequence

import torch
from torch import Tensor

_ROW_BYTES = 4096


def checksums(tensors: Sequence[Tensor]) -> list[int]:
    """From the sums of each tensor's rows and of its columns, so that a value that has only moved counts too."""
    sums = [part for tensor in tensors for part in _sums(tensor)]
    if not sums:
        return []
    lengths = [sum(map(len, sums[start : start + 3])) for start in range(0, len(sums), 3)]
    return [hash(part.numpy().tobytes()) for part in torch.cat(sums).cpu().split(lengths)]


def checksums_at_once(tensors: Sequence[Tensor]) -> list[int]:
    """For a device that has a kernel for the `checksum` op. That op's reference is slower than `checksums`."""
    if not tensors:
        return []
    sums = torch.empty(len(tensors), dtype=torch.int64, device=tensors[0].device)
    with torch.no_grad():
        torch.ops.accelerate_awq.checksum(sums, tensors)
    return sums.tolist()


def bytes_of(tensor: Tensor) -> Tensor:
    """From a boundary of 8 bytes."""
    raw = tensor.detach().contiguous().view(-1).view(torch.uint8)
    return raw.clone() if raw.storage_offset() % 8 else raw


def _sums(tensor: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    raw = bytes_of(tensor)
    whole = len(raw) // _ROW_BYTES * _ROW_BYTES
    words = raw[:whole].view(-1, _ROW_BYTES).view(torch.int64)
    return words.sum(1), words.sum(0), raw[whole:].long()
