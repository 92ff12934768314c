"""CUDA, ROCm and XPU: one set of Triton kernels, each tuned and checked on the card at its first use."""

import hashlib
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import torch

from accelerate_awq.custom_ops.checksums import checksums_at_once
from accelerate_awq.custom_ops.device_registry import Device, Journal, Kernel, Kernels, KernelsUnavailable, RowCost
from accelerate_awq.custom_ops.layouts import ROWS
from accelerate_awq.custom_ops.runtime.transfers import Transfers

# An estimate. A second row turns the step into one of 8 tokens, with more launches. Further rows fill that step.
_ROW_COST = RowCost(first=0.15, later=0.01, knee=2)
_SOURCES = Path(__file__).parents[1] / "triton"


def triton_kernels() -> Kernels:
    try:
        import triton

        from accelerate_awq.custom_ops.triton.families import FAMILIES
        from accelerate_awq.custom_ops.triton.launching import building_together
        from accelerate_awq.custom_ops.triton.overlap_trial import chip_after_trial
    except ImportError as error:
        raise KernelsUnavailable(
            f"Triton cannot be imported ({error}). Install the build of torch for your GPU, which brings it."
        ) from error
    from accelerate_awq.custom_ops.tuning.tuner import Compiler, Family, Tuned

    source = hashlib.sha256(b"".join(file.read_bytes() for file in sorted(_SOURCES.glob("*.py")))).hexdigest()
    journal, version = Journal(), f"{torch.__version__} {triton.__version__} {source}"
    chip = cache(partial(chip_after_trial, journal=journal, version=version))
    compiler = Compiler(version, chip, building_together)

    def kernel(family: Family) -> Kernel:
        tuned = Tuned(family, journal, compiler)
        return Kernel(tuned, lambda *args: family.accepts(args), pays=tuned.pays)

    by_op = {op: kernel(family) for op, family in FAMILIES.items()}
    description = f"Triton {triton.__version__}, float32 sums"
    return Kernels(description, by_op, journal, checksums=checksums_at_once, row_cost=_ROW_COST, screened_rows=1)


CUDA = Device(
    "CUDA",
    claims=lambda where: where.type == "cuda" and torch.version.hip is None,
    layout=ROWS,
    load_kernels=triton_kernels,
    uses_inductor=True,
    captures_graphs=True,
    transfers=Transfers,
)
ROCM = replace(CUDA, name="ROCm", claims=lambda where: where.type == "cuda" and torch.version.hip is not None)
XPU = replace(CUDA, name="XPU", claims=lambda where: where.type == "xpu", captures_graphs=False)
