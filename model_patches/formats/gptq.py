"""GPTQ in 4 bits: a word holds eight neighbouring inputs of one output, and `g_idx` gives each input's group."""

from collections.abc import Mapping

import torch
from torch import Tensor

from accelerate_awq.custom_ops.packing import QuantizedWeight, pack_nibbles, unpack_nibbles
from accelerate_awq.model_patches.formats.base import FLOATS, WORDS, Expected, Format, Geometry


class Gptq(Format):
    """The first version stores each word of zero points less `0x11111111`, with borrows between its nibbles."""

    def __init__(self, name: str, zeros_offset: int) -> None:
        self.name, self.zeros_offset = name, zeros_offset

    def fits(self, size: Geometry) -> bool:
        return super().fits(size) and size.inputs % 8 == 0 and size.outputs % 8 == 0

    def expected(self, size: Geometry) -> dict[str, Expected]:
        return {
            "qweight": Expected((size.inputs // 8, size.outputs), WORDS),
            "qzeros": Expected((size.groups, size.outputs // 8), WORDS),
            "scales": Expected((size.groups, size.outputs), FLOATS),
            "g_idx": Expected((size.inputs,), WORDS),
        }

    def read(self, tensors: Mapping[str, Tensor], size: Geometry) -> QuantizedWeight:
        zeros = unpack_nibbles((tensors["qzeros"] + self.zeros_offset).T, size.outputs).T
        words, (groups, order) = tensors["qweight"], tensors["g_idx"].sort(stable=True)
        inputs = torch.arange(size.inputs, device=words.device)
        if not bool((groups == inputs // size.group_size).all()):
            raise ValueError(f"its g_idx does not give each group {size.group_size} inputs")
        if torch.equal(order, inputs):
            return QuantizedWeight(words, zeros, tensors["scales"], size.group_size)
        words = pack_nibbles(unpack_nibbles(words, size.inputs)[order])
        return QuantizedWeight(words, zeros, tensors["scales"], size.group_size, order.int())

    def write(self, weight: QuantizedWeight) -> dict[str, Tensor]:
        words = weight.words
        places = torch.arange(weight.in_features, device=words.device)
        if weight.order is not None:
            places = weight.order.argsort()
            words = pack_nibbles(weight.codes()[places])
        return {
            "qweight": words,
            "qzeros": pack_nibbles(weight.zeros.T).T - self.zeros_offset,
            "scales": weight.scales,
            "g_idx": (places // weight.group_size).int(),
        }


GPTQ = Gptq("gptq", 0x11111111)
GPTQ_V2 = Gptq("gptq_v2", 0)
