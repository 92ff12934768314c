"""What a device tells the rest of the package about itself."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch

from accelerate_awq.custom_ops.layouts import ROWS, Layout
from accelerate_awq.custom_ops.notices import FallbackWarning

FLOAT_TYPES = (torch.float32, torch.float16, torch.bfloat16)


@dataclass(frozen=True)
class Kernel:
    """A faster body for one op. Both callables take the op's arguments; `accepts` may be given fake tensors."""

    run: Callable[..., Any]
    accepts: Callable[..., bool] = lambda *_: True


@dataclass(frozen=True)
class Kernels:
    """A device's kernels by op name, and how the report should describe them."""

    description: str
    by_op: Mapping[str, Kernel] = field(default_factory=dict)


class KernelsUnavailable(RuntimeError):
    """Raised by `Device.load_kernels`, with the cause and the cure. The references run instead."""


@dataclass(frozen=True, eq=False)
class Device:
    name: str
    claims: Callable[[torch.device], bool]
    layout: Layout = ROWS
    load_kernels: Callable[[], Kernels] = lambda: Kernels("PyTorch references (this device has no kernels)")
    uses_inductor: bool = False  # otherwise the fused graph is called as it is
    captures_graphs: bool = False  # Inductor records CUDA or HIP graphs in "reduce-overhead" mode

    @cached_property
    def kernels(self) -> Kernels:
        """Loaded, and built if need be, on first use."""
        try:
            return self.load_kernels()
        except KernelsUnavailable as error:
            message = f"{self.name} runs the much slower PyTorch references: {error}"
            warnings.warn(message, FallbackWarning, stacklevel=2)
            return Kernels(f"PyTorch references, because {error}")

    def kernel_for(self, op: str, args: Sequence[Any]) -> Callable[..., Any] | None:
        kernel = self.kernels.by_op.get(op)
        return kernel.run if kernel is not None and kernel.accepts(*args) else None
