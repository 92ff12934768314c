"""Finding, mapping and comparing the tensors in nested arguments and results."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx.node import map_aggregate

# Relative to the largest expected value: a few roundings to the dtype, and for float32 a different order of summing.
TOLERANCES = {torch.float32: 5e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def map_tensors(function: Callable[[Tensor], Tensor], arguments: Any) -> Any:
    return map_aggregate(arguments, lambda item: function(item) if isinstance(item, Tensor) else item)


def tensors_in(structure: Any) -> list[Tensor]:
    found: list[Tensor] = []
    map_aggregate(structure, lambda item: found.append(item) if isinstance(item, Tensor) else None)
    return found


def difference(actual: Any, expected: Any, dtype: torch.dtype) -> str | None:
    """How the tensors in `actual` differ from those in `expected` by more than rounding to `dtype` explains."""
    for got, wanted in zip(tensors_in(actual), tensors_in(expected), strict=True):
        if got.shape != wanted.shape:
            return f"gives the shape {list(got.shape)}, not {list(wanted.shape)}"
        if not got.is_floating_point() and not torch.equal(got, wanted):
            return f"gives other integers in {int((got != wanted).sum())} places"
        if got.numel() and got.is_floating_point():
            error, size = float((got.float() - wanted.float()).abs().max()), max(float(wanted.abs().max()), 1.0)
            if not error <= TOLERANCES[dtype] * size:  # NaN fails too
                return f"is off by {error:.3g}, where values reach {size:.3g}"
    return None
