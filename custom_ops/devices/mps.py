"""Apple's GPUs: PyTorch's built-in int4 matmul, and the references for the rest."""

from accelerate_awq.custom_ops.device_registry import Device, Kernels


def _kernels() -> Kernels:
    from accelerate_awq.custom_ops.fallback.torch_int4 import builtin_kernels

    return builtin_kernels("mps")


MPS = Device("MPS", claims=lambda where: where.type == "mps", load_kernels=_kernels)
