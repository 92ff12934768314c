"""Most CPUs only emulate products of 16-bit floats, at a third of the speed of float32 or less."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx.node import map_aggregate
from torch.overrides import TorchFunctionMode

_PRODUCTS = {F.linear, F.conv2d, F.conv3d, F.scaled_dot_product_attention, F.multi_head_attention_forward}
_PRODUCTS |= {torch.matmul, Tensor.matmul, Tensor.__matmul__, torch.bmm}
_INSTRUCTIONS = {torch.bfloat16: ("amx_bf16", "avx512_bf16"), torch.float16: ("amx_fp16",)}


def is_emulated(device: torch.device, dtype: torch.dtype) -> bool:
    if device.type != "cpu" or dtype not in _INSTRUCTIONS:
        return False
    return not any(torch.cpu.get_capabilities().get(name) for name in _INSTRUCTIONS[dtype])


def without_emulation(device: torch.device, dtype: torch.dtype) -> AbstractContextManager[object]:
    return _Float32Products(dtype) if is_emulated(device, dtype) else nullcontext()


class _Float32Products(TorchFunctionMode):
    """Widens each product's operands and rounds its result, so that no second copy of the weights is kept."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._dtype = dtype

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func not in _PRODUCTS or not any(map(self._is_narrow, (*args, *kwargs.values()))):
            return func(*args, **kwargs)
        wide = func(*map(self._widened, args), **{name: self._widened(given) for name, given in kwargs.items()})
        return map_aggregate(wide, lambda result: result.to(self._dtype) if isinstance(result, Tensor) else result)

    def _is_narrow(self, given: object) -> bool:
        return isinstance(given, Tensor) and given.dtype == self._dtype

    def _widened(self, given: Any) -> Any:
        return given.float() if self._is_narrow(given) else given
