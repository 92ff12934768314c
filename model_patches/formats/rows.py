"""Layers that our kernels would not take as they are, expressed exactly as rows of 4-bit codes in whole groups.

Each row names its input in `order`. So reordered groups are sorted, a short last group is filled with rows whose
weights are zero, and an 8-bit layer has every input twice: once for the low nibbles, and once for the high ones at 16
times the scale.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from accelerate_awq.custom_ops.weights.packing import QuantizedWeight, pack_nibbles, unpack_nibbles
from accelerate_awq.model_patches.formats.base import Geometry


class Plain(NamedTuple):
    """A layer with its inputs in their own order. An 8-bit value is two nibbles, the low one first."""

    words: Tensor  # int32 [ceil(K * bits / 32), N]
    zeros: Tensor  # uint8 nibbles [G, N * bits / 4]
    scales: Tensor  # [G, N]
    g_idx: Tensor | None  # each input's group, if not `k // group_size`


def as_rows(plain: Plain, size: Geometry) -> QuantizedWeight:
    words, zeros, scales, g_idx = plain
    order = natural = torch.arange(size.inputs, device=words.device)
    if g_idx is not None:
        groups, order = g_idx.sort(stable=True)
        if not bool((groups == natural // size.group_size).all()):
            raise ValueError(f"its g_idx does not give each group {size.group_size} inputs")
    filling, parts = -size.inputs % size.group_size, size.bits // 4
    if parts == 1 and not filling and (g_idx is None or torch.equal(order, natural)):
        return QuantizedWeight(words, zeros, scales, size.group_size)

    codes = unpack_nibbles(words, parts * size.inputs).unflatten(0, (-1, parts))[order].transpose(0, 1)
    zeros = zeros.unflatten(1, (-1, parts)).permute(2, 0, 1)
    codes = torch.cat((codes, zeros[:, -1:].expand(-1, filling, -1)), dim=1)
    order = torch.cat((order, order[-1:].expand(filling))).repeat(parts).int()
    scales = torch.cat([scales * 16**part for part in range(parts)])
    if not bool(scales.isfinite().all()):
        raise ValueError("its scales are too large")
    rows = pack_nibbles(codes.flatten(0, 1))
    return QuantizedWeight(rows, zeros.flatten(0, 1), scales, size.group_size, order, size.inputs)


def as_plain(weight: QuantizedWeight) -> Plain:
    if weight.order is None:
        return Plain(weight.qweight, weight.zeros, weight.scales, None)
    size = Geometry.of(weight.num_inputs, weight.out_features, weight.group_size, weight.in_features)
    places, parts = weight.order[: size.inputs].argsort(), size.bits // 4
    codes = weight.codes().unflatten(0, (parts, -1))[:, places].transpose(0, 1)
    zeros = weight.zeros.unflatten(0, (parts, -1)).permute(1, 2, 0).flatten(1)
    g_idx = (places // size.group_size).int()
    is_sorted = bool((g_idx.diff() >= 0).all())
    return Plain(pack_nibbles(codes.flatten(0, 1)), zeros, weight.scales[: size.groups], None if is_sorted else g_idx)
