"""Telling a failure that can be survived from one that has broken the device."""

import torch

from accelerate_awq.custom_ops.runtime.notices import first_line
from accelerate_awq.custom_ops.tuning.timing import synchronize


class DeviceFault(RuntimeError):
    """The device refuses all further work in this process, so nothing can fall back."""


def raise_if_broken(device: torch.device, culprit: str, hint: str) -> None:
    """After a fault such as an illegal address, even waiting for the device fails."""
    try:
        synchronize(device)
    except RuntimeError as error:
        message = f"{device} faulted in {culprit} ({first_line(error)}). Start a new process with {hint}."
        raise DeviceFault(f"{message} Please report this with the output of `accelerate-awq doctor`.") from error
