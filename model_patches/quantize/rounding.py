"""Plain min-max rounding."""

import torch
from torch import Tensor

from accelerate_awq.custom_ops.packing import QuantizedWeight, pack_nibbles

_SMALLEST_SCALE = 2.0**-24  # the smallest float16 above zero


def round_to_nearest(weight: Tensor, group_size: int) -> QuantizedWeight:
    """Round `[N, K]` onto 16 even steps that span each group. The span includes 0, as a 4-bit zero point requires."""
    groups = weight.float().unflatten(1, (-1, group_size))
    low, high = groups.amin(-1, keepdim=True).clamp(max=0), groups.amax(-1, keepdim=True).clamp(min=0)
    scales = ((high - low) / 15).clamp(min=_SMALLEST_SCALE).half()  # codes are chosen for the scale as it is stored
    zeros = (-low / scales).round().clamp(0, 15)
    codes = ((groups / scales).round() + zeros).clamp(0, 15).to(torch.uint8).flatten(1)
    return QuantizedWeight(pack_nibbles(codes.T), zeros[..., 0].T.to(torch.uint8), scales[..., 0].T, group_size)
