"""Copies between the host and a device that runs asynchronously, for which the host does not wait."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor


class Transfers:
    """Through pinned memory, which torch's allocator does not hand out again until its copy is over."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def send(self, host: Tensor, target: Tensor) -> None:
        """`host` may be changed at once."""
        target.copy_(host.pin_memory(), non_blocking=True)

    def fetch(self, tensors: Sequence[Tensor]) -> Callable[[], Sequence[Tensor]]:
        """The function returns the values that `tensors` have now. It waits for nothing that is launched later."""
        copies, event = [x.to("cpu", non_blocking=True, copy=True) for x in tensors], torch.Event(self._device)
        event.record(torch.accelerator.current_stream(self._device))

        def wait() -> Sequence[Tensor]:
            event.synchronize()
            return copies

        return wait
