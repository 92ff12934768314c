"""AutoAWQ's `gemm`: a word holds eight neighbouring outputs of one input, even ones first."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from accelerate_awq.custom_ops.weights.packing import QuantizedWeight, pack_nibbles, unpack_nibbles
from accelerate_awq.model_patches.formats.base import FLOATS, WORDS, Expected, Format, Geometry

_OUTPUT_IN_NIBBLE = [0, 2, 4, 6, 1, 3, 5, 7]
_NIBBLE_OF_OUTPUT = [0, 4, 1, 5, 2, 6, 3, 7]


def _transpose_nibbles(words: list[Tensor]) -> list[Tensor]:
    """Of eight words, make nibble `i` of word `j` nibble `j` of word `i`, by swapping ever smaller blocks."""
    for step, mask in ((4, 0x0000FFFF), (2, 0x00FF00FF), (1, 0x0F0F0F0F)):
        for low in (index for index in range(8) if not index & step):
            difference = ((words[low] >> 4 * step) ^ words[low + step]) & mask
            words[low], words[low + step] = words[low] ^ (difference << 4 * step), words[low + step] ^ difference
    return words


class Gemm(Format):
    name = "gemm"

    def fits(self, size: Geometry) -> bool:
        return super().fits(size) and size.outputs % 8 == 0

    def expected(self, size: Geometry) -> dict[str, Expected]:
        return {
            "qweight": Expected((size.inputs, size.outputs // 8), WORDS),
            "qzeros": Expected((size.groups, size.outputs // 8), WORDS),
            "scales": Expected((size.groups, size.outputs), FLOATS),
        }

    def read(self, tensors: Mapping[str, Tensor], size: Geometry) -> QuantizedWeight:
        by_input = F.pad(tensors["qweight"], (0, 0, 0, -size.inputs % 8)).unflatten(0, (-1, 8)).unbind(1)
        by_nibble = _transpose_nibbles(list(by_input))
        words = torch.stack([by_nibble[nibble] for nibble in _NIBBLE_OF_OUTPUT], dim=-1).flatten(1)
        zeros = unpack_nibbles(tensors["qzeros"].T, size.outputs).T.unflatten(1, (-1, 8))[..., _NIBBLE_OF_OUTPUT]
        return QuantizedWeight(words, zeros.flatten(1), tensors["scales"], size.group_size)

    def write(self, weight: QuantizedWeight) -> dict[str, Tensor]:
        by_output = weight.qweight.unflatten(1, (-1, 8))
        by_input = _transpose_nibbles([by_output[..., output] for output in _OUTPUT_IN_NIBBLE])
        zeros = weight.zeros.unflatten(1, (-1, 8))[..., _OUTPUT_IN_NIBBLE].flatten(1)
        return {
            "qweight": torch.stack(by_input, dim=1).flatten(0, 1)[: weight.in_features],
            "qzeros": pack_nibbles(zeros.T).T,
            "scales": weight.scales,
        }


GEMM = Gemm()
