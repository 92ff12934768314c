"""compressed-tensors' `pack-quantized`, as llm-compressor writes it for W4A16."""

from collections.abc import Mapping
from typing import Literal

import torch
from torch import Tensor

from accelerate_awq.custom_ops.packing import QuantizedWeight, ceil_div, pack_nibbles, unpack_nibbles
from accelerate_awq.model_patches.formats.base import FLOATS, WORDS, Expected, Format, Geometry, checked_zeros


class PackQuantized(Format):
    """Symmetric layers store no zero points, and releases up to 0.9.3 stored them unpacked and signed."""

    name = "pack-quantized"

    def __init__(self, zeros: Literal["none", "packed", "signed"]) -> None:
        self.zeros = zeros

    def expected(self, size: Geometry) -> dict[str, Expected]:
        tensors = {
            "weight_packed": Expected((size.outputs, ceil_div(size.inputs, 8)), WORDS),
            "weight_scale": Expected((size.outputs, size.groups), FLOATS),
            "weight_shape": Expected((2,), (torch.int64, torch.int32)),
        }
        if self.zeros == "packed":
            tensors["weight_zero_point"] = Expected((ceil_div(size.outputs, 8), size.groups), WORDS)
        elif self.zeros == "signed":
            tensors["weight_zero_point"] = Expected((size.outputs, size.groups), (torch.int8,))
        return tensors

    def read(self, tensors: Mapping[str, Tensor], size: Geometry) -> QuantizedWeight:
        if (shape := tensors["weight_shape"].tolist()) != [size.outputs, size.inputs]:
            raise ValueError(f"its weight_shape is {shape}, but the config makes it {[size.outputs, size.inputs]}")
        scales = tensors["weight_scale"]
        if self.zeros == "packed":
            zeros = unpack_nibbles(tensors["weight_zero_point"], size.outputs)
        elif self.zeros == "signed":
            zeros = checked_zeros(tensors["weight_zero_point"].int() + 8)
        else:
            zeros = torch.full_like(scales, 8, dtype=torch.uint8)
        return QuantizedWeight(tensors["weight_packed"].T, zeros.T, scales.T, size.group_size)

    def write(self, weight: QuantizedWeight) -> dict[str, Tensor]:
        tensors = {
            "weight_packed": weight.words.T,
            "weight_scale": weight.scales.T,
            "weight_shape": torch.tensor([weight.out_features, weight.in_features], device=weight.words.device),
        }
        if self.zeros == "packed":
            tensors["weight_zero_point"] = pack_nibbles(weight.zeros.T)
        elif self.zeros == "signed":
            tensors["weight_zero_point"] = weight.zeros.T.to(torch.int8) - 8
        return tensors


SYMMETRIC = PackQuantized("none")
ASYMMETRIC = PackQuantized("packed")
ASYMMETRIC_SIGNED = PackQuantized("signed")
