"""What tunable kernels use to describe a call, and to make up one like it."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from accelerate_awq.custom_ops.device_registry import FLOAT_TYPES


class Shape(NamedTuple):
    wording: str  # a format for `sizes`, which need not show all of them
    sizes: tuple[Any, ...]
    dtypes: tuple[torch.dtype | None, ...]

    def __str__(self) -> str:
        names = dict.fromkeys(str(dtype).removeprefix("torch.") for dtype in self.dtypes if dtype is not None)
        return f"{self.wording.format(*self.sizes)}, {'/'.join(names)}"


def dtypes_of(*tensors: Tensor | None) -> tuple[torch.dtype | None, ...]:
    return tuple(None if tensor is None else tensor.dtype for tensor in tensors)


def all_floats(*tensors: Tensor | None) -> bool:
    return all(tensor is None or tensor.dtype in FLOAT_TYPES for tensor in tensors)


class Noise:
    """The same normal values each time, without touching the global random state."""

    def __init__(self, device: torch.device) -> None:
        self._generator = torch.Generator(device).manual_seed(0)

    def like(self, tensor: Any, *shape: int) -> Any:
        if tensor is None:
            return None
        return torch.randn(shape or tensor.shape, generator=self._generator, dtype=tensor.dtype, device=tensor.device)
