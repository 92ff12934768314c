"""The neutral form of a 4-bit weight, which checkpoint formats produce and device layouts consume."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

_SLAB_WEIGHTS = 1 << 23


def ceil_div(count: int, step: int) -> int:
    return -(-count // step)


def round_up(count: int, step: int) -> int:
    return ceil_div(count, step) * step


def pack_nibbles(values: Tensor) -> Tensor:
    """Pack `[R, C]` values in 0..15 into int32 `[ceil(R / 8), C]`. Row `r` lands in nibble `r % 8`."""
    rows = F.pad(values, (0, 0, 0, -len(values) % 8)).unflatten(0, (-1, 8))
    words = rows[:, 0].to(torch.int32, copy=True)
    for nibble in range(1, 8):
        words |= rows[:, nibble].to(torch.int32) << 4 * nibble
    return words


def unpack_nibbles(words: Tensor, rows: int) -> Tensor:
    """The inverse of `pack_nibbles`: uint8 `[rows, C]`."""
    nibbles = [((words >> shift) & 15).to(torch.uint8) for shift in range(0, 32, 4)]
    return torch.stack(nibbles, dim=1).flatten(0, 1)[:rows]


@dataclass(frozen=True)
class QuantizedWeight:
    """`W[n, k] = (code[k, n] - zeros[k // group_size, n]) * scales[k // group_size, n]`.

    The codes stay packed, so that converting a checkpoint moves words and not single values.
    """

    qweight: Tensor  # int32 [ceil(K / 8), N], as from `pack_nibbles`
    zeros: Tensor  # uint8 [G, N]
    scales: Tensor  # any float type, [G, N]
    group_size: int
    order: Tensor | None = None  # int32 [K]: the input that each row of codes belongs to, if not its own
    inputs: int | None = None  # how many the layer has, if `order` repeats some: the weights of their rows add up

    @property
    def in_features(self) -> int:
        return len(self.scales) * self.group_size

    @property
    def num_inputs(self) -> int:
        return self.inputs or self.in_features

    @property
    def out_features(self) -> int:
        return self.scales.shape[1]

    def slabs(self) -> Iterator["QuantizedWeight"]:
        """Runs of outputs that are small enough to dequantise on a device that the model nearly fills."""
        outputs = max(_SLAB_WEIGHTS // self.in_features, 1)
        splits = (part.split(outputs, dim=1) for part in (self.qweight, self.zeros, self.scales))
        for parts in zip(*splits, strict=True):
            yield QuantizedWeight(*parts, group_size=self.group_size)  # type: ignore[misc]

    def codes(self) -> Tensor:
        """uint8 `[K, N]`."""
        return unpack_nibbles(self.qweight, self.in_features)

    def dequantize(self) -> Tensor:
        """float32 `[N, K]`, the orientation of `nn.Linear.weight`."""
        groups = self.codes().unflatten(0, (-1, self.group_size)).float()
        weight = ((groups - self.zeros[:, None]) * self.scales[:, None].float()).flatten(0, 1)
        if self.order is not None:
            weight = weight.new_zeros(self.num_inputs, self.out_features).index_add_(0, self.order, weight)
        return weight.T
