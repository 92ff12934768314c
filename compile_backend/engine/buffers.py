"""Tensors at fixed addresses that the host writes, and that reach the device in one copy."""

from collections.abc import Mapping
from itertools import accumulate
from math import prod

import torch
from torch import Tensor

from accelerate_awq.custom_ops.devices import device_for
from accelerate_awq.custom_ops.weights.packing import round_up

Parts = Mapping[str, tuple[tuple[int, ...], torch.dtype]]


class Buffers:
    def __init__(self, parts: Parts, device: torch.device) -> None:
        sizes = [prod(shape) * dtype.itemsize for shape, dtype in parts.values()]
        starts = list(accumulate((round_up(size, 16) for size in sizes), initial=0))
        transfers = device_for(device).transfers
        self._transfers = transfers and transfers(device)
        self._host = torch.zeros(starts[-1], dtype=torch.uint8, device="cpu")
        self._device = self._host.to(device, copy=transfers is not None)

        def carve(memory: Tensor) -> dict[str, Tensor]:
            return {  # without dlpack they would be traced as views, with varying offsets
                name: torch.from_dlpack(memory[at : at + size].view(dtype).view(shape))
                for at, size, (name, (shape, dtype)) in zip(starts, sizes, parts.items(), strict=False)
            }

        self.tensors = carve(self._device)
        on_host = self.tensors if self._device is self._host else carve(self._host)
        self.arrays = {name: tensor.numpy() for name, tensor in on_host.items()}

    def send(self) -> None:
        """Give `tensors` the values of `arrays`."""
        if self._transfers is not None:
            self._transfers.send(self._host, self._device)
        elif self._device is not self._host:
            self._device.copy_(self._host)
