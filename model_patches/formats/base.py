"""What every checkpoint format provides."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from accelerate_awq.custom_ops.weights.packing import QuantizedWeight, ceil_div, round_up

FLOATS = (torch.float16, torch.bfloat16, torch.float32)
WORDS = (torch.int32,)


class Geometry(NamedTuple):
    inputs: int
    outputs: int
    group_size: int
    bits: int = 4

    @staticmethod
    def of(inputs: int, outputs: int, group_size: int, rows: int) -> "Geometry":
        """Of a layer that is kept in so many `rows` of 4-bit codes."""
        return Geometry(inputs, outputs, group_size, 4 * rows // round_up(inputs, group_size))

    @property
    def groups(self) -> int:
        return ceil_div(self.inputs, self.group_size)

    @property
    def has_sure_groups(self) -> bool:
        """With a short last group several sizes give the same shapes, but only one power of two does."""
        return self.inputs % self.group_size == 0 or self.group_size.bit_count() == 1

    def words(self, values: int) -> int:
        return ceil_div(values * self.bits, 32)


class Expected(NamedTuple):
    shape: tuple[int, ...]
    dtypes: tuple[torch.dtype, ...]
    is_optional: bool = False


class Format(ABC):
    """One way to store a layer. Tensor names are relative to the layer, and leave out its bias."""

    name: str

    @abstractmethod
    def expected(self, size: Geometry) -> dict[str, Expected]: ...

    @abstractmethod
    def read(self, tensors: Mapping[str, Tensor], size: Geometry) -> QuantizedWeight:
        """Decode tensors that are as `expected`. Raises ValueError if their values cannot be right."""

    @abstractmethod
    def write(self, weight: QuantizedWeight) -> dict[str, Tensor]: ...

    def fits(self, size: Geometry) -> bool:
        """Whether the format can store a layer of this size at all."""
        return size.inputs % size.group_size == 0 and size.bits == 4


def checked_zeros(zeros: Tensor) -> Tensor:
    if not bool(((zeros >= 0) & (zeros <= 15)).all()):
        raise ValueError("its zero points are not all in 0..15")
    return zeros.to(torch.uint8)
