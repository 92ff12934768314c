"""Compile the kernels for a chip that need not be here, and judge what the compiler made."""

from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import Any

import torch

from accelerate_awq.custom_ops.ops.samples import Arguments, Samples
from accelerate_awq.custom_ops.runtime.chips import Chip
from accelerate_awq.custom_ops.runtime.notices import first_line
from accelerate_awq.custom_ops.triton import offline
from accelerate_awq.custom_ops.triton.projection import Projection
from accelerate_awq.custom_ops.triton.tunable_kernels import TUNABLE_KERNELS
from accelerate_awq.custom_ops.weights.layouts import ROWS, ROWS_INT8
from accelerate_awq.doctor.cases import QWEN_7B, SMOL_360M, UNUSUAL, Case, layer_cases
from accelerate_awq.doctor.findings import Check


def cases(chip: Chip) -> Iterator[Case]:
    half, brain, single = (Samples("meta", t, ROWS.name) for t in (torch.float16, torch.bfloat16, torch.float32))
    for samples, layer, rows in (
        (half, QWEN_7B, (1, 4, 512, 4096)),
        (brain, SMOL_360M, (1, 4, 64)),
        (half if chip.has_matrix_units else single, UNUSUAL, (4,)),
    ):
        yield from layer_cases(samples, layer, rows)


def _configurations(chip: Chip) -> Iterator[tuple[str, Arguments, Any]]:
    """Each case's default, and the first that rounds its inputs for a prompt and for a batch, if the chip has one."""
    for op, args in cases(chip):
        if op in TUNABLE_KERNELS:
            yield op, args, TUNABLE_KERNELS[op].candidates(args, chip)[0]
    half, brain = (Samples("meta", dtype, ROWS_INT8.name) for dtype in (torch.float16, torch.bfloat16))
    for op, args in (
        ("norm_gated", half.norm_gated(512, QWEN_7B.hidden, [QWEN_7B.intermediate] * 2, 128, bias=False)),
        ("linear_residual", brain.linear_residual(64, SMOL_360M.intermediate, SMOL_360M.hidden, 64)),
    ):
        rounding = [config for config in TUNABLE_KERNELS[op].candidates(args, chip) if config.kind == "int8"]
        if rounding:
            yield op, args, rounding[0]


def check_target(chip: Chip) -> Iterator[Check]:
    """One check for each kernel that those configurations launch."""
    chip, seen = replace(chip, overlaps_launches=chip.can_overlap_launches), set()
    for op, args, config in _configurations(chip):
        tunable = TUNABLE_KERNELS[op]
        name = f"{op} ({tunable.shape(args)}): {config}"
        with offline.compiling_for(chip) as kernels:
            try:
                tunable.run(config, chip, args)
            except Exception as error:
                yield Check(name, f"does not compile: {first_line(error)}")
        for kernel in kernels:
            if kernel.hash not in seen:
                seen.add(kernel.hash)
                binary = offline.inspect(kernel)
                figures = asdict(binary) | _loop_figures(kernel, op, args, config, chip)
                yield Check(name, problem_with(binary, chip, config, args[0].dtype), figures)


def _loop_figures(kernel: Any, op: str, args: Arguments, config: Any, chip: Chip) -> dict[str, float]:
    if kernel.name != "project_kernel" or (loop := offline.inner_loop(kernel)) is None:
        return {}
    weights = config.weights_in_turn(Projection.of(op, args), chip)
    return asdict(loop) | {"instructions_per_weight": round(loop.instructions / weights, 1)}


def problem_with(binary: offline.Binary, chip: Chip, config: Any, dtype: torch.dtype) -> str | None:
    if binary.spilled_bytes:
        return f"spills {binary.spilled_bytes} bytes"
    if binary.shared_bytes > chip.shared_bytes:
        return f"needs {binary.shared_bytes} bytes of shared memory, and a block has {chip.shared_bytes}"
    if binary.has_atomics:
        return "uses atomics"
    if binary.leaves_products_running:
        return "unpacks weights while a matrix instruction may still read the last ones"
    if binary.kernel in ("project_kernel", "dequantize_kernel", "bound_kernel") and binary.weight_load_bits != 128:
        return f"loads weights {binary.weight_load_bits} bits at a time"
    if binary.kernel == "project_kernel" and config.kind == "int8" and binary.integer_matrix_instruction is None:
        return "uses no integer matrix instructions"
    is_batched = binary.kernel == "project_kernel" and config.kind != "gemv" and dtype != torch.float32
    return "uses no matrix instructions" if is_batched and not binary.has_matrix_instructions else None
