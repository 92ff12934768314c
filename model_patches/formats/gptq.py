"""GPTQ: a word holds neighbouring inputs of one output, and `g_idx` gives each input's group."""

from collections.abc import Mapping

import torch
from torch import Tensor

from accelerate_awq.custom_ops.weights.packing import QuantizedWeight, pack_nibbles, unpack_nibbles
from accelerate_awq.model_patches.formats.base import FLOATS, WORDS, Expected, Format, Geometry
from accelerate_awq.model_patches.formats.rows import Plain, as_plain, as_rows

_ONES = {4: 0x11111111, 8: 0x01010101}


class Gptq(Format):
    """The first version stores each word of zero points less a word of ones, with borrows between its values."""

    def __init__(self, name: str, zeros_offset: int) -> None:
        self.name, self.zeros_offset = name, zeros_offset

    def fits(self, size: Geometry) -> bool:
        return size.has_sure_groups

    def expected(self, size: Geometry) -> dict[str, Expected]:
        return {
            "qweight": Expected((size.words(size.inputs), size.outputs), WORDS),
            "qzeros": Expected((size.groups, size.words(size.outputs)), WORDS),
            "scales": Expected((size.groups, size.outputs), FLOATS),
            "g_idx": Expected((size.inputs,), WORDS, is_optional=True),
        }

    def read(self, tensors: Mapping[str, Tensor], size: Geometry) -> QuantizedWeight:
        words = tensors["qzeros"] + self.zeros_offset * _ONES[size.bits]
        zeros = unpack_nibbles(words.T, size.outputs * size.bits // 4).T
        return as_rows(Plain(tensors["qweight"], zeros, tensors["scales"], tensors.get("g_idx")), size)

    def write(self, weight: QuantizedWeight) -> dict[str, Tensor]:
        words, zeros, scales, g_idx = as_plain(weight)
        if g_idx is None:
            g_idx = torch.arange(weight.num_inputs, dtype=torch.int32, device=words.device) // weight.group_size
        ones = _ONES[4 * zeros.shape[1] // weight.out_features]
        return {
            "qweight": words,
            "qzeros": pack_nibbles(zeros.T).T - self.zeros_offset * ones,
            "scales": scales,
            "g_idx": g_idx,
        }


GPTQ = Gptq("gptq", 1)
GPTQ_V2 = Gptq("gptq_v2", 0)
