"""Which device record serves a tensor. Other packages add theirs with `register_device` or an entry point."""

from functools import cache
from importlib.metadata import entry_points

import torch

from accelerate_awq.custom_ops.devices.cpu import CPU
from accelerate_awq.custom_ops.devices.gpu import CUDA, ROCM, XPU
from accelerate_awq.custom_ops.devices.mps import MPS
from accelerate_awq.custom_ops.devices.record import Device, Kernel, Kernels, KernelsUnavailable
from accelerate_awq.custom_ops.layouts import register_layout

__all__ = ["Device", "Kernel", "Kernels", "KernelsUnavailable", "device_for", "register_device", "unregister_device"]

_devices = [Device("generic", claims=lambda _: True), CPU, CUDA, ROCM, XPU, MPS]


def register_device(device: Device) -> None:
    """Let `device` serve what it claims, ahead of every device registered before it."""
    _load_plugins()
    _add(device)


def unregister_device(device: Device) -> None:
    _devices.remove(device)
    device_for.cache_clear()


@cache
def device_for(where: torch.device) -> Device:
    _load_plugins()
    return next(device for device in reversed(_devices) if device.claims(where))


def _add(device: Device) -> None:
    register_layout(device.layout)
    _devices.append(device)
    device_for.cache_clear()


@cache
def _load_plugins() -> None:
    for entry in entry_points(group="accelerate_awq.devices"):
        _add(entry.load())
