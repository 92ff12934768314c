"""Tensors at fixed addresses that the host writes, and that reach the device in one copy."""

from collections.abc import Mapping
from math import prod

import torch
from torch import Tensor

from accelerate_awq.custom_ops.devices import device_for
from accelerate_awq.custom_ops.weights.packing import round_up

Specs = Mapping[str, tuple[tuple[int, ...], torch.dtype]]

_ALIGNMENT = 16  # bytes


class Buffers:
    def __init__(self, specs: Specs, device: torch.device) -> None:
        total = sum(round_up(prod(shape) * dtype.itemsize, _ALIGNMENT) for shape, dtype in specs.values())
        transfers = device_for(device).transfers
        self._transfers = None if transfers is None else transfers(device)
        self._host = torch.zeros(total, dtype=torch.uint8, device="cpu")
        self._device = self._host.to(device, copy=transfers is not None)
        self.tensors = _carve(self._device, specs)
        on_host = self.tensors if self._device is self._host else _carve(self._host, specs)
        self.arrays = {name: tensor.numpy() for name, tensor in on_host.items()}

    def send(self) -> None:
        """Give `tensors` the values of `arrays`, which may be written again at once, while the copy is under way."""
        if self._transfers is not None:
            self._transfers.send(self._host, self._device)
        elif self._device is not self._host:
            self._device.copy_(self._host)


def _carve(memory: Tensor, specs: Specs) -> dict[str, Tensor]:
    tensors = {}
    start = 0
    for name, (shape, dtype) in specs.items():
        size = prod(shape) * dtype.itemsize
        # Without dlpack they would be traced as views, with varying offsets.
        tensors[name] = torch.from_dlpack(memory[start : start + size].view(dtype).view(shape))
        start += round_up(size, _ALIGNMENT)
    return tensors
