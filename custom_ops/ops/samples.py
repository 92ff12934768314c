"""Random tensors, of which each op's module makes its sample inputs."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from accelerate_awq.custom_ops.ops.registry import OPS
from accelerate_awq.custom_ops.weights.layouts import DENSE, layout_named
from accelerate_awq.custom_ops.weights.packing import QuantizedWeight, ceil_div

Arguments = tuple[Any, ...]


@dataclass(frozen=True)
class Heads:
    """The shape of an attention layer, with `rotated` channels of each head under the rotary."""

    queries: int
    keys: int
    width: int
    rotated: int


@dataclass(frozen=True)
class LayerShape:
    """The sizes and options of a decoder layer, and the numbers of tokens to try its projections with."""

    hidden: int
    intermediate: int
    heads: Heads
    group_size: int
    softcap: float = 0.0
    head_norm: float | None = None  # its offset
    has_sinks: bool = False
    sliding_window: int = 0
    cache_bits: int = 4  # of the rounded cache that is tried beside an unrounded one
    latent_dim: int = 512  # of the latent attention that is tried beside the layer's own
    row_counts: tuple[int, ...] = (1,)


class Samples:
    """Makes tensors of one device, dtype and layout. The global random state is not touched."""

    def __init__(self, device: torch.device | str, dtype: torch.dtype, layout: str, seed: int = 0) -> None:
        self.device, self.dtype, self.layout = torch.device(device), dtype, layout
        self.generator = torch.Generator().manual_seed(seed)
        self._origin = "meta" if self.device.type == "meta" else "cpu"  # the same values on every device

    def __getattr__(self, op: str) -> Callable[..., Arguments]:
        """`samples.rms_norm(3, 100)` is that op's `make_inputs(samples, 3, 100)`."""
        if op not in OPS:
            raise AttributeError(f"No op is named {op}.")
        return partial(OPS[op].make_inputs, self)

    def floats(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator, device=self._origin).to(self.device, self.dtype)

    def integers(self, stop: int, *shape: int) -> Tensor:
        return torch.randint(stop, shape, generator=self.generator).to(self.device)

    def angles(self, batch: int, tokens: int, heads: Heads) -> tuple[Tensor, Tensor]:
        angles = self.floats(batch, tokens, heads.rotated)
        return angles.cos(), angles.sin()

    def weight(
        self, inputs: int, outputs: int, group_size: int, scale_type: torch.dtype = torch.float16
    ) -> QuantizedWeight:
        def integers(low: int, high: int, rows: int, dtype: torch.dtype) -> Tensor:
            options: dict[str, Any] = {"generator": self.generator, "dtype": dtype, "device": self._origin}
            return torch.randint(low, high, (rows, outputs), **options).to(self.device)

        scales = (self.floats(inputs // group_size, outputs) * 0.15 * inputs**-0.5).to(scale_type)
        qweight = integers(-(2**31), 2**31, ceil_div(inputs, 8), torch.int32)
        qweight[-1] &= -1 if inputs % 8 == 0 else 16 ** (inputs % 8) - 1
        return QuantizedWeight(qweight, integers(0, 16, len(scales), torch.uint8), scales, group_size)

    def layer(self, inputs: int, outputs: int, group_size: int, bias: bool) -> tuple[Tensor | None, ...]:
        if self.layout == DENSE:
            tensors: tuple[Tensor | None, ...] = (self.floats(outputs, inputs) * inputs**-0.5, None, None)
        else:
            tensors = layout_named(self.layout).pack(self.weight(inputs, outputs, group_size))
        return *tensors, self.floats(outputs) if bias else None
