"""The `weight` of a 4-bit layer, for code that expects every linear layer to have one, as PEFT does."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx.node import map_aggregate

_DESCRIPTIONS = {
    *("shape", "size", "dim", "ndim", "numel", "__len__", "dtype", "device", "is_meta", "is_cpu", "is_cuda"),
    *("requires_grad", "grad", "is_floating_point", "is_complex", "element_size", "__hash__"),
}
_WRITES = {"__set__", "__setitem__", *(f"__i{name}__" for name in ("add", "sub", "mul", "truediv", "div", "pow"))}


class FrozenWeight(Tensor):
    """Has a shape, a device and float32 for free. Its values are dequantised when they are read, and are read-only."""

    values_of: Callable[[], Tensor]

    @staticmethod
    def of(shape: tuple[int, int], device: torch.device, values_of: Callable[[], Tensor]) -> "FrozenWeight":
        weight = torch.empty((), dtype=torch.float32, device=device).expand(shape).as_subclass(FrozenWeight)
        weight.values_of = values_of
        return weight

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        kwargs = kwargs or {}
        if name in _DESCRIPTIONS:
            return super().__torch_function__(func, types, args, kwargs)
        if name in ("data", "detach"):
            return args[0]
        is_write = name in _WRITES or (name.endswith("_") and not name.endswith("__"))
        if isinstance(kwargs.get("out"), cls) or (is_write and isinstance([*args, *kwargs.values()][0], cls)):
            raise RuntimeError(
                "A 4-bit weight cannot be changed in place, so an adapter cannot be merged into it. Keep the adapter "
                "unmerged, or dequantize() the base model, attach and merge the adapter, and quantise that."
            )
        args, kwargs = map_aggregate((args, kwargs), lambda item: item.values_of() if isinstance(item, cls) else item)
        return func(*args, **kwargs)
