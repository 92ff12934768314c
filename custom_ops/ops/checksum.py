"""One number for each tensor's bytes."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from accelerate_awq.custom_ops.ops.registry import Op, register_op
from accelerate_awq.custom_ops.ops.sample import split_mix
from accelerate_awq.custom_ops.ops.samples import Arguments, LayerShape, Samples
from accelerate_awq.custom_ops.weights.checksums import bytes_of

_SLAB = 1 << 22  # words at a time, which bounds the memory


def reference(sums: Tensor, tensors: Sequence[Tensor]) -> None:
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


def make_inputs(samples: Samples, size: int) -> Arguments:
    """Tensors of several types and lengths, among them a transposed one and one that starts inside a word."""
    matrix = samples.floats(size, 3)
    odd_bytes = samples.integers(256, size | 7).to(torch.uint8)
    tensors = [matrix, matrix.T, matrix[1:], matrix[:0], samples.floats(), odd_bytes, samples.integers(2**62, size)]
    return samples.integers(100, len(tensors)), tensors


def model_inputs(samples: Samples, layer: LayerShape) -> Iterator[Arguments]:
    yield make_inputs(samples, 5000)


checksum = register_op(
    Op(
        name="checksum",
        reference=reference,
        mutates=("sums",),
        make_inputs=make_inputs,
        example_inputs=lambda samples: make_inputs(samples, 50),
        model_inputs=model_inputs,
    )
)
