"""CUDA, ROCm and XPU: one set of Triton kernels, each tuned and checked on the card at its first use."""

import hashlib
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import torch

from accelerate_awq.custom_ops.device_registry import Device, Kernel, Kernels, KernelsUnavailable, RowCost, TuningLog
from accelerate_awq.custom_ops.runtime.transfers import Transfers
from accelerate_awq.custom_ops.weights.checksums import checksums_at_once
from accelerate_awq.custom_ops.weights.layouts import ROWS, ROWS_INT8

# An estimate. A second row turns the step into one of 8 tokens, with more launches. Further rows fill that step.
_ROW_COST = RowCost(first=0.15, later=0.01, knee=2)
_SOURCES = Path(__file__).parents[1] / "triton"


def triton_kernels() -> Kernels:
    try:
        import triton

        from accelerate_awq.custom_ops.triton.launching import building_together
        from accelerate_awq.custom_ops.triton.overlap_trial import chip_after_trial
        from accelerate_awq.custom_ops.triton.tunable_kernels import TUNABLE_KERNELS
    except ImportError as error:
        raise KernelsUnavailable(
            f"Triton cannot be imported ({error}). Install the build of torch for your GPU, which brings it."
        ) from error
    from accelerate_awq.custom_ops.tuning.tuner import Compiler, TunableKernel, TunedKernel

    source = hashlib.sha256(b"".join(file.read_bytes() for file in sorted(_SOURCES.glob("*.py")))).hexdigest()
    tuning_log, version = TuningLog(), f"{torch.__version__} {triton.__version__} {source}"
    chip = cache(partial(chip_after_trial, tuning_log=tuning_log, version=version))
    compiler = Compiler(version, chip, building_together)

    def kernel(tunable: TunableKernel) -> Kernel:
        tuned = TunedKernel(tunable, tuning_log, compiler)
        return Kernel(tuned, lambda *args: tunable.accepts(args), pays=tuned.pays)

    by_op = {op: kernel(tunable) for op, tunable in TUNABLE_KERNELS.items()}
    description = f"Triton {triton.__version__}, float32 sums"
    return Kernels(
        description,
        by_op,
        tuning_log,
        int8_layout=ROWS_INT8.name,
        where_int8=partial(_where_int8, tuning_log),
        checksums=checksums_at_once,
        row_cost=_ROW_COST,
        screened_rows=1,
    )


def _where_int8(tuning_log: TuningLog) -> str:
    """Of the shapes that this process has met."""
    allowed = {label: choice for label, choice in tuning_log.choices.items() if ", int8 allowed" in label}
    won = [label.replace(", int8 allowed", "") for label, choice in allowed.items() if choice.startswith("int8")]
    rule = "for over 16 rows, where integer matrix units are timed to be faster"
    return f"{rule}: so far in {len(won)} of {len(allowed)} shapes" + "".join(f"; {label}" for label in won)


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
