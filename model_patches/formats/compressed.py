"""compressed-tensors' `pack-quantized`, as llm-compressor writes it for W4A16 and W8A16."""

from collections.abc import Mapping
from typing import Literal

import torch
from torch import Tensor

from accelerate_awq.custom_ops.weights.packing import QuantizedWeight, pack_nibbles, unpack_nibbles
from accelerate_awq.model_patches.formats.base import FLOATS, WORDS, Expected, Format, Geometry, checked_zeros
from accelerate_awq.model_patches.formats.rows import Plain, as_plain, as_rows


class PackQuantized(Format):
    """Symmetric layers store no zero points, and releases up to 0.9.3 stored them unpacked and signed."""

    name = "pack-quantized"

    def __init__(self, zeros: Literal["none", "packed", "signed"]) -> None:
        self.zeros = zeros

    def fits(self, size: Geometry) -> bool:
        return size.has_sure_groups

    def expected(self, size: Geometry) -> dict[str, Expected]:
        tensors = {
            "weight_packed": Expected((size.outputs, size.words(size.inputs)), WORDS),
            "weight_scale": Expected((size.outputs, size.groups), FLOATS),
            "weight_shape": Expected((2,), (torch.int64, torch.int32)),
            "weight_g_idx": Expected((size.inputs,), WORDS, is_optional=True),
        }
        if self.zeros == "packed":
            tensors["weight_zero_point"] = Expected((size.words(size.outputs), size.groups), WORDS)
        elif self.zeros == "signed":
            tensors["weight_zero_point"] = Expected((size.outputs, size.groups), (torch.int8,))
        return tensors

    def read(self, tensors: Mapping[str, Tensor], size: Geometry) -> QuantizedWeight:
        if (shape := tensors["weight_shape"].tolist()) != [size.outputs, size.inputs]:
            raise ValueError(f"its weight_shape is {shape}, but the config makes it {[size.outputs, size.inputs]}")
        scales, middle = tensors["weight_scale"], 1 << size.bits - 1
        if self.zeros == "packed":
            zeros = unpack_nibbles(tensors["weight_zero_point"], size.outputs * size.bits // 4)
        else:
            signed = tensors["weight_zero_point"] if self.zeros == "signed" else torch.zeros_like(scales)
            zeros = signed.int() + middle
            zeros = checked_zeros(zeros if size.bits == 4 else torch.stack((zeros & 15, zeros >> 4), 1).flatten(0, 1))
        return as_rows(Plain(tensors["weight_packed"].T, zeros.T, scales.T, tensors.get("weight_g_idx")), size)

    def write(self, weight: QuantizedWeight) -> dict[str, Tensor]:
        words, zeros, scales, g_idx = as_plain(weight)
        tensors = {
            "weight_packed": words.T,
            "weight_scale": scales.T,
            "weight_shape": torch.tensor([weight.out_features, weight.num_inputs], device=words.device),
        }
        if self.zeros == "packed":
            tensors["weight_zero_point"] = pack_nibbles(zeros.T)
        elif self.zeros == "signed":
            nibbles = zeros.T.int()
            signed = nibbles - 8 if zeros.shape == scales.shape else nibbles[::2] + 16 * nibbles[1::2] - 128
            tensors["weight_zero_point"] = signed.to(torch.int8)
        return tensors if g_idx is None else tensors | {"weight_g_idx": g_idx}


SYMMETRIC = PackQuantized("none")
ASYMMETRIC = PackQuantized("packed")
ASYMMETRIC_SIGNED = PackQuantized("signed")
