"""A 6-bit copy of an output head, with each row's error, from which `screened_head` bounds every logit."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from accelerate_awq.custom_ops.weights.packing import round_up

BITS = 6
_MIDDLE = (2**BITS - 1) / 2
_SIDE = 16  # codes are packed in squares of this many outputs and inputs
_SLAB_WEIGHTS = 1 << 18
_DEVICE_SLAB_WEIGHTS = 1 << 23  # on a GPU, smaller ones only wait for the host
_SAMPLED_ROWS = 1024
_MARGIN = 1 + 2**-10  # on the norms, for their own rounding


class Screen(NamedTuple):
    """A weight is about `mean + spread * scale * (code - 31.5)`, by its column's mean and spread and its row's scale.

    The columns of a trained head differ widely. Without their terms, 6 bits can let half of its rows through.
    """

    codes: Tensor  # uint8 [N / 16, K / 16, 3, 16, 4]
    bounds: Tensor  # float32 [3, N]: the scale, the 2-norm of the rounding error, and at least that of the row
    columns: Tensor  # float32 [2, K]: the mean and the spread

    @property
    def outputs(self) -> int:
        return self.bounds.shape[1]

    @staticmethod
    def of(weight: Tensor) -> "Screen":
        (outputs, inputs), weight = weight.shape, weight.detach()
        spread, mean = torch.std_mean(weight[:: max(outputs // _SAMPLED_ROWS, 1)].float(), dim=0, correction=0)
        spread += spread.max() / 1000 + 1e-20
        codes = weight.new_empty((-(-outputs // _SIDE), -(-inputs // _SIDE), 3, _SIDE, 4), dtype=torch.uint8)
        bounds = mean.new_empty((3, outputs))
        slab = _SLAB_WEIGHTS if weight.is_cpu else _DEVICE_SLAB_WEIGHTS
        rows = round_up(max(slab // inputs, 1), _SIDE)
        for start in range(0, outputs, rows):
            wide = (weight[start : start + rows] - mean).float().div_(spread)
            scale = wide.abs().amax(1, keepdim=True).clamp(min=1e-30) / _MIDDLE
            rounded = (wide / scale).add_(_MIDDLE).round_()
            codes[start // _SIDE : (start + rows) // _SIDE] = _pack(rounded.int().to(torch.uint8))  # the quicker way
            error = rounded.sub_(_MIDDLE).mul_(scale).sub_(wide).norm(dim=1) * _MARGIN
            bounds[:, start : start + rows] = torch.stack((scale[:, 0], error, wide.norm(dim=1) * _MARGIN + error))
        return Screen(codes, bounds, torch.stack((mean, spread)))


def _pack(codes: Tensor) -> Tensor:
    """Of a row's 16 codes in a square, 12 have a byte each, and the last 4 fill the top two bits of those bytes."""
    codes = F.pad(codes, (0, -codes.shape[1] % _SIDE, 0, -len(codes) % _SIDE))
    words = codes.view(torch.int32).view(len(codes) // _SIDE, _SIDE, -1, 4).permute(3, 0, 2, 1)
    packed = [words[part] | (words[3] >> 2 * part & 0x03030303) << BITS for part in range(3)]
    return torch.stack(packed, dim=2).contiguous()[..., None].view(torch.uint8)
