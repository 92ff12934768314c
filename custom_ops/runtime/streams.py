"""Work on one device by several threads, each of which has a current device and a current stream of its own."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor


def has_streams(device: torch.device) -> bool:
    return device.type in ("cuda", "xpu")


def made_current(device: torch.device) -> AbstractContextManager[None]:
    """In this block and thread, `device` is the current one of its type."""
    return torch.accelerator.device_index(device.index) if has_streams(device) else nullcontext()


class StreamOrder:
    """Lets work on shared tensors run in the order of its launches, whichever stream each is launched on."""

    def __init__(self, device: torch.device, shared: Callable[[], Iterable[Tensor]]) -> None:
        """`shared` gives the tensors that may be freed while another stream than their own still uses them."""
        self._device = device
        self._shared = shared
        self._last = torch.accelerator.current_stream(device) if has_streams(device) else None

    def follow(self) -> None:
        """Make the current stream wait for the one that was current in the last call."""
        if self._last is None:
            return
        stream = torch.accelerator.current_stream(self._device)
        if stream == self._last:
            return
        stream.wait_stream(self._last)
        for tensor in self._shared():
            tensor.record_stream(stream)
        self._last = stream
