"""How a device keeps a 4-bit weight in memory. Ops take the layout's name beside the tensors."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from accelerate_awq.custom_ops.weights.packing import QuantizedWeight, pack_nibbles, round_up, unpack_nibbles

DENSE = "dense"
"""The layout name under which fused ops take an unquantised `[N, K]` weight."""


class Packed(NamedTuple):
    qweight: Tensor
    scales: Tensor
    zeros: Tensor


class Layout(ABC):
    """A lossless arrangement of a weight. `unpack` runs inside references, so it must not read values on the host."""

    name: str

    @abstractmethod
    def pack(self, weight: QuantizedWeight) -> Packed: ...

    @abstractmethod
    def unpack(self, packed: Packed, group_size: int, out_features: int) -> QuantizedWeight: ...


def _resize_groups(qweight: Tensor, groups: int, old: int, new: int) -> Tensor:
    """Pad or trim every group from `old` to `new` inputs."""
    if old == new:
        return qweight
    codes = unpack_nibbles(qweight, groups * old).unflatten(0, (groups, old))
    return pack_nibbles(F.pad(codes, (0, 0, 0, new - old)).flatten(0, 1))


def _move_nibbles(qweight: Tensor, sources: Sequence[int]) -> Tensor:
    moved = torch.zeros_like(qweight)
    for target, source in enumerate(sources):
        moved |= ((qweight >> 4 * source) & 15) << 4 * target
    return moved


class Rows(Layout):
    """`qweight` `[K / 8, N]`, scales and zeros `[G, N]`: neighbouring GPU threads read neighbouring outputs.

    A word holds its inputs in the order 0, 2, 4, 6, 1, 3, 5, 7, so that one mask leaves two neighbours in 16 bits each.
    """

    group_multiple = 32  # groups are padded to this, so that a kernel's step never spans two of them

    def __init__(self, name: str = "rows") -> None:
        self.name = name

    def pack(self, weight: QuantizedWeight) -> Packed:
        size = weight.group_size
        qweight = _resize_groups(weight.qweight, len(weight.scales), size, round_up(size, self.group_multiple))
        qweight = _move_nibbles(qweight, (0, 2, 4, 6, 1, 3, 5, 7))
        return Packed(qweight.contiguous(), weight.scales.contiguous(), weight.zeros.contiguous())

    def unpack(self, packed: Packed, group_size: int, out_features: int) -> QuantizedWeight:
        qweight = _move_nibbles(packed.qweight, (0, 4, 1, 5, 2, 6, 3, 7))
        qweight = _resize_groups(qweight, len(packed.scales), round_up(group_size, self.group_multiple), group_size)
        return QuantizedWeight(qweight, packed.zeros, packed.scales, group_size)


class Panels(Layout):
    """`qweight` `[N / 16, K / 8, 16]`, scales and zeros `[N / 16, G, 16]`: a CPU reads each panel front to back.

    Outputs are padded to whole tiles of four panels, and groups to whole blocks of the integer product.
    """

    width = 16
    tile = 64

    def __init__(self, name: str) -> None:
        self.name = name

    def pack(self, weight: QuantizedWeight) -> Packed:
        def split(matrix: Tensor) -> Tensor:
            if missing := -weight.out_features % self.tile:
                matrix = F.pad(matrix, (0, missing))
            return matrix.unflatten(1, (-1, self.width)).transpose(0, 1).contiguous()

        qweight = _resize_groups(weight.qweight, len(weight.scales), weight.group_size, round_up(weight.group_size, 32))
        return Packed(split(qweight), split(weight.scales), split(weight.zeros))

    def unpack(self, packed: Packed, group_size: int, out_features: int) -> QuantizedWeight:
        qweight, scales, zeros = (panels.transpose(0, 1).flatten(1)[:, :out_features] for panels in packed)
        qweight = _resize_groups(qweight, len(scales), round_up(group_size, 32), group_size)
        return QuantizedWeight(qweight, zeros, scales, group_size)


ROWS, PANELS = Rows(), Panels("panels")
ROWS_INT8, PANELS_INT8 = Rows("rows-int8"), Panels("panels-int8")
"""The same arrangements, under names that let a kernel round its inputs to 8 bits."""
_layouts: dict[str, Layout] = {layout.name: layout for layout in (ROWS, PANELS, ROWS_INT8, PANELS_INT8)}


def register_layout(layout: Layout) -> None:
    taken = _layouts.get(layout.name, layout)
    if type(taken) is not type(layout) or layout.name == DENSE:
        raise ValueError(f"The layout name {layout.name!r} is taken. Give {type(layout).__name__} another name.")
    _layouts[layout.name] = layout


def layout_named(name: str) -> Layout:
    if name not in _layouts:
        raise ValueError(f"No weight layout is named {name!r}. Import the package whose device packed these weights.")
    return _layouts[name]
