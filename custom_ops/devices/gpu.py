"""CUDA and ROCm: Triton kernels for the matmul and the rotary. Inductor compiles the rest."""

from dataclasses import replace

import torch

from accelerate_awq.custom_ops.devices.record import FLOAT_TYPES, Device, Kernel, Kernels, KernelsUnavailable
from accelerate_awq.custom_ops.layouts import ROWS


def triton_kernels() -> Kernels:
    try:
        import triton

        from accelerate_awq.custom_ops.triton.matmul import awq_matmul
        from accelerate_awq.custom_ops.triton.rotary import rotary
    except ImportError as error:
        raise KernelsUnavailable(
            f"Triton cannot be imported ({error}). Install the build of torch for your GPU, which brings it."
        ) from error
    kernels = {
        "awq_matmul": Kernel(awq_matmul, lambda *a: a[0].dtype in FLOAT_TYPES and a[5] == ROWS.name),
        "rotary": Kernel(rotary, lambda *a: a[0].dtype in FLOAT_TYPES),
    }
    return Kernels(f"Triton {triton.__version__}, float32 sums", kernels)


CUDA = Device(
    "CUDA",
    claims=lambda where: where.type == "cuda" and torch.version.hip is None,
    layout=ROWS,
    load_kernels=triton_kernels,
    uses_inductor=True,
    captures_graphs=True,
)
ROCM = replace(CUDA, name="ROCm", claims=lambda where: where.type == "cuda" and torch.version.hip is not None)
