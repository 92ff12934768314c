"""An 8-bit copy of an output head, with each row's error, from which `screened_head` bounds every logit."""

from typing import NamedTuple

import torch
from torch import Tensor

from accelerate_awq.custom_ops.packing import round_up

_SLAB_WEIGHTS = 1 << 18
_MARGIN = 1 + 2**-10  # on the norms, for their own rounding


class Screen(NamedTuple):
    codes: Tensor  # int8 [N, K], with rows padded to whole cache lines
    bounds: Tensor  # float32 [N, 3]: the scale, the 2-norm of the rounding error, and at least that of the row

    @staticmethod
    def of(weight: Tensor) -> "Screen":
        outputs, inputs = weight.shape
        screen = Screen(
            weight.new_zeros((outputs, round_up(inputs, 64)), dtype=torch.int8),
            weight.new_empty((outputs, 3), dtype=torch.float32),
        )
        rows = max(_SLAB_WEIGHTS // inputs, 1)
        for slab, codes, bounds in zip(*(tensor.split(rows) for tensor in (weight.detach(), *screen)), strict=True):
            wide = slab.float()
            scale = wide.abs().amax(1, keepdim=True).clamp(min=1e-30) / 127
            rounded = (wide / scale).round_()
            codes[:, :inputs] = rounded
            error = (wide - rounded.mul_(scale)).norm(dim=1) * _MARGIN
            torch.stack((scale[:, 0], error, wide.norm(dim=1) * _MARGIN + error), dim=1, out=bounds)
        return screen
