"""AutoAWQ's `gemv` and `gemv_fast`, which llm-awq writes too. Both pad their groups."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from accelerate_awq.custom_ops.weights.packing import QuantizedWeight, pack_nibbles, round_up, unpack_nibbles
from accelerate_awq.model_patches.formats.base import FLOATS, WORDS, Expected, Format, Geometry, checked_zeros


def _padded_groups(groups: int, group_size: int) -> int:
    return round_up(groups, {32: 32, 64: 16}.get(group_size, 8))


def _pad_groups(matrix: Tensor, group_size: int) -> Tensor:
    return F.pad(matrix, (0, 0, 0, _padded_groups(len(matrix), group_size) - len(matrix)))


class Gemv(Format):
    """A word holds eight neighbouring inputs of one output."""

    name = "gemv"

    def fits(self, size: Geometry) -> bool:
        return super().fits(size) and size.inputs % 8 == 0

    def expected(self, size: Geometry) -> dict[str, Expected]:
        padded = _padded_groups(size.groups, size.group_size)
        return {
            "qweight": Expected((size.outputs, size.inputs // 8), WORDS),
            "qzeros": Expected((size.outputs, padded // 8), WORDS),
            "scales": Expected((size.outputs, padded), FLOATS),
        }

    def read(self, tensors: Mapping[str, Tensor], size: Geometry) -> QuantizedWeight:
        scales = tensors["scales"].T
        _check_padding(scales, size)
        zeros = unpack_nibbles(tensors["qzeros"].T, size.groups)
        return QuantizedWeight(tensors["qweight"].T, zeros, scales[: size.groups], size.group_size)

    def write(self, weight: QuantizedWeight) -> dict[str, Tensor]:
        return {
            "qweight": weight.qweight.T,
            "qzeros": pack_nibbles(_pad_groups(weight.zeros, weight.group_size)).T,
            "scales": _pad_groups(weight.scales, weight.group_size).T,
        }


class GemvFast(Format):
    """Four outputs share a row of 16-bit words, and the offset `-zero * scale` stands in for the zero point.

    Reading recovers the whole-numbered zero point, so the weights are the quantiser's own, free of the offset's
    rounding.
    """

    name = "gemv_fast"

    def __init__(self, offsets: str) -> None:
        self.offsets = offsets

    def fits(self, size: Geometry) -> bool:
        return super().fits(size) and size.inputs % 64 == 0 and size.outputs % 4 == 0

    def expected(self, size: Geometry) -> dict[str, Expected]:
        per_group = Expected((_padded_groups(size.groups, size.group_size), size.outputs), FLOATS)
        codes = Expected((size.outputs // 4, size.inputs), (torch.int16,))
        return {"qweight": codes, self.offsets: per_group, "scales": per_group}

    def read(self, tensors: Mapping[str, Tensor], size: Geometry) -> QuantizedWeight:
        _check_padding(tensors["scales"], size)
        scales, offsets = tensors["scales"][: size.groups], tensors[self.offsets][: size.groups].float()
        zeros = torch.where(offsets == 0, 0, -offsets / scales)
        if bool(((zeros - zeros.round()).abs() > 0.1).any()):  # rounding to bfloat16 explains up to 0.06
            raise ValueError(f"its {self.offsets} are not whole multiples of its scales")
        # [N / 4, K / 64, output, half, input % 8] with nibbles 8 inputs apart, to [K / 8, N]
        stored = tensors["qweight"].unflatten(1, (-1, 4, 2, 8))
        codes = torch.stack([((stored >> shift) & 15).to(torch.uint8) for shift in (0, 4, 8, 12)], dim=4)
        words = pack_nibbles(codes.permute(1, 3, 4, 5, 0, 2).reshape(size.inputs, size.outputs))
        return QuantizedWeight(words, checked_zeros(zeros.round()), scales, size.group_size)

    def write(self, weight: QuantizedWeight) -> dict[str, Tensor]:
        codes = weight.codes().reshape(-1, 2, 4, 8, weight.out_features // 4, 4).permute(2, 4, 0, 5, 1, 3)
        offsets = (weight.scales.float() * -weight.zeros.float()).to(weight.scales.dtype)
        return {
            "qweight": pack_nibbles(codes.flatten(1)).to(torch.int16).view(-1, weight.in_features),
            self.offsets: _pad_groups(offsets, weight.group_size),
            "scales": _pad_groups(weight.scales, weight.group_size),
        }


def _check_padding(scales: Tensor, size: Geometry) -> None:
    """Padding lets several group sizes share one shape. Where the scales end tells whether the config's is true."""
    ends_early = not bool(scales[size.groups - 1].any()) and bool(scales.any())
    if ends_early or bool(scales[size.groups :].any()):
        found = int(scales.any(dim=1).sum())
        raise ValueError(f"it has scales for {found} groups, but group_size {size.group_size} makes {size.groups}")


GEMV = Gemv()
GEMV_FAST = GemvFast("qzeros")
LLM_AWQ = GemvFast("scaled_zeros")
