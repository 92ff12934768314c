"""The built-in devices. Other packages add theirs with `register_device` or an entry point."""

from accelerate_awq.custom_ops.device_registry import (
    Device,
    Kernel,
    Kernels,
    KernelsUnavailable,
    device_for,
    register_device,
    unregister_device,
)
from accelerate_awq.custom_ops.devices.cpu import CPU
from accelerate_awq.custom_ops.devices.gpu import CUDA, ROCM, XPU
from accelerate_awq.custom_ops.devices.mps import MPS

__all__ = ["Device", "Kernel", "Kernels", "KernelsUnavailable", "device_for", "register_device", "unregister_device"]

BUILT_IN = (CPU, CUDA, ROCM, XPU, MPS)
