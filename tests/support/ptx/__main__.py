"""`python -m support.ptx TARGET DTYPE [--all]` prints, as JSON, how each kernel's PTX compares with its reference.

Each call runs in its default configuration, and every third in one more of the tuner's. `--all` takes them all.
"""

import json
import re
import sys
from dataclasses import replace

import torch

from accelerate_awq.custom_ops.device_registry import references_only
from accelerate_awq.custom_ops.ops import OPS
from accelerate_awq.custom_ops.ops.latent_attention import LatentHeads
from accelerate_awq.custom_ops.ops.samples import Heads, Samples
from accelerate_awq.custom_ops.runtime.chips import chip_named
from accelerate_awq.custom_ops.runtime.tensor_trees import difference, map_tensors
from accelerate_awq.custom_ops.triton.tunable_kernels import TUNABLE_KERNELS
from accelerate_awq.custom_ops.tuning.tuner import REFERENCE
from support.op_cases import among_nans
from support.ptx.launch import emulating
from support.ptx.machine import Fault

DAMAGES = {  # the call that each is tried on, and a pattern in its PTX with what replaces that
    "subnormals are flushed": ("one row, odd width", r"(fma\.rn|mul)\.f32", r"\1.ftz.f32"),
    "a store has no mask": ("norm", r"@%p\d+\s+(st\.global)", r"\1"),
    "a load is misaligned": ("norm", r"(ld\.global.*)\+ 0 \]", r"\1+ 1 ]"),
    "an overlapping kernel does not wait": ("norm", r"griddepcontrol\.wait ?;", ""),
    "a shuffle takes the wrong lane": ("decoding", r"(shfl\.sync\.bfly\.b32\s+%r\d+, %r\d+), 2,", r"\1, 1,"),
}


def calls(samples):
    """An op that has no chosen call runs its example."""
    chosen = list(chosen_calls(samples))
    yield from chosen
    for op in sorted(TUNABLE_KERNELS.keys() - {op for _, op, _ in chosen}):
        yield op, op, OPS[op].example_inputs(samples)


def chosen_calls(samples):
    """Sizes that no tile divides, with inputs enough to split."""
    heads, wide = Heads(14, 2, 64, 64), Heads(2, 2, 80, 20)
    yield "one row, odd width", "norm_linears", samples.norm_linears(1, 384, [48, 16, 16], 128, offset=1.0)
    yield "one row, three layers", "norm_linears", samples.norm_linears(1, 384, [64, 32, 32], 128, offset=1.0)
    yield "one row, gated", "norm_gated", samples.norm_gated(1, 256, [32, 32], 64, bias=False)
    yield "one row, split", "linear_residual", samples.linear_residual(1, 2176, 32, 128)
    yield "few rows", "norm_linears", samples.norm_linears(5, 640, [80, 16, 16], 128)
    yield "few rows, merged gate", "norm_gated", samples.norm_gated(20, 192, [160], 64, activation="gelu")
    yield "drafts, gated", "norm_gated", samples.norm_gated(5, 384, [64], 128)
    yield "a batch, gated", "norm_gated", samples.norm_gated(40, 256, [64, 64], 128)
    yield "many rows", "linear_residual", samples.linear_residual(130, 256, 144, 128)
    yield "very many rows", "awq_matmul", samples.awq_matmul(520, 60, 24, 20)
    yield "adapters", "add_lora", samples.add_lora(3, 208, [80, 16, 16], 8, offset=1.0, in_float32=False)
    yield "adapters by row, gated", "add_lora", samples.add_lora(18, 96, [72, 72], 20, 0.0, "silu", adapters=2)
    yield "experts", "expert_matmul", samples.expert_matmul(3, 128, 72, 64)
    yield "experts, grouped", "expert_gated", samples.expert_gated(12, 128, 64, 64)
    yield "router", "top_experts", samples.top_experts(3, 60, 4)
    yield "screen", "screened_head", samples.screened_head(1, 144, 300, 2)
    yield "norm", "rms_norm", samples.rms_norm(3, 112)
    yield "rotary", "rotary", samples.rotary(2, 3, wide)
    yield "convolution", "causal_conv", samples.causal_conv([1, 9, 2], 144, 4)
    yield "delta rule", "gated_delta_rule", samples.gated_delta_rule([1, 5], Heads(4, 2, 32, 0), 48)
    yield "decoding", "paged_attention", samples.paged_attention([1, 1], [150, 1], heads)
    options = {"softcap": 2.0, "offset": 1.0, "sinks": True, "sliding_window": 50}
    yield "decoding in a window", "paged_attention", samples.paged_attention([1], [131], wide, **options)
    yield "drafts", "paged_attention", samples.paged_attention([1, 0, 5], [70, 0, 21], heads, chunk_size=32)
    yield "prompts", "paged_attention", samples.paged_attention([3, 70], [3, 99], Heads(4, 1, 128, 128), offset=0.0)
    yield (
        "a 4-bit cache",
        "paged_attention",
        samples.paged_attention([1, 1], [270, 2], Heads(2, 1, 64, 64), cache_bits=4),
    )
    yield (
        "an 8-bit cache",
        "paged_attention",
        samples.paged_attention([2, 66], [9, 70], Heads(1, 1, 96, 32), cache_bits=8),
    )
    yield "spans", "paged_attention", samples.paged_attention([20], [40], Heads(1, 1, 32, 32), span=8, writes=False)
    latents = LatentHeads(5, 80, 32, 16, 32)
    yield "latents, decoding", "latent_attention", samples.latent_attention([1, 1], [70, 1], latents)
    yield "latents, prompts", "latent_attention", samples.latent_attention([2, 0, 3], [40, 0, 3], latents)
    yield "feeding", "feed", samples.feed(150, 5, 9)
    yield "penalties", "penalize", TUNABLE_KERNELS["penalize"].probe(samples.penalize(1, 1, 1))
    yield "greedy", "sample_into", TUNABLE_KERNELS["sample_into"].probe(samples.sample_into(1, 8208, is_greedy=True))
    yield "sampling", "sample", TUNABLE_KERNELS["sample"].probe(samples.sample(1, 8208))
    sums, tensors = samples.checksum(4200)
    yield "checksums", "checksum", (sums[-2:], tensors[-2:])  # the emulator is not told of copies, which others need


def int8_calls(samples):
    """The first takes `wgmma`, the second has so few warps that it takes `mma`."""
    yield "int8, gated", "norm_gated", samples.norm_gated(70, 256, [64, 64], 128, offset=1.0)
    yield "int8, split", "linear_residual", samples.linear_residual(20, 1056, 64, 32)


def outcome(chip, op, arguments, config, **options):
    ours, theirs = (map_tensors(among_nans, arguments) for _ in range(2))
    compared = slice(op.startswith("sample"), None)  # logits with a NaN would not equal themselves
    if OPS[op].rounds_writes(arguments):  # the results are read from what was written
        compared = slice(0)
    with references_only():
        rounded = TUNABLE_KERNELS[op].as_rounded_by(config, theirs)
        expected = OPS[op].compared(OPS[op].reference(*rounded or theirs), theirs), theirs[compared]
    with emulating(chip, by_address=ours if op == "checksum" else (), **options) as ran:
        try:
            results = OPS[op].compared(TUNABLE_KERNELS[op].run(config, chip, ours), ours), ours[compared]
            problem = difference(results, expected, TUNABLE_KERNELS[op].precision(ours))
        except Fault as fault:
            problem = str(fault)
    matrix = {name for kernel in ran for name in re.findall(r"\b(mma|wgmma)\.", kernel.asm["ptx"])}
    return {"problem": problem, "kernels": [kernel.name for kernel in ran], "matrix": sorted(matrix)}


def main(target, dtype, *flags):
    chip = replace(chip_named(target), processors=4)  # so that small calls take the tiles of large ones
    chip = replace(chip, overlaps_launches=chip.can_overlap_launches)
    report = {"runs": {}, "damaged": {}}
    for index, (name, op, arguments) in enumerate(calls(Samples("cpu", getattr(torch, dtype), "rows"))):
        default, *others = (config for config in TUNABLE_KERNELS[op].candidates(arguments, chip) if config != REFERENCE)
        turn = index + (dtype == "bfloat16")
        if "--all" not in flags:
            others = [others[turn // 3 % len(others)]] if others and turn % 3 == 0 else []
        for config in (default, *others):
            report["runs"][f"{name}: {config}"] = outcome(chip, op, arguments, config)
        for fault, (where, *change) in DAMAGES.items():
            if where == name:
                found = outcome(chip, op, arguments, default, damage=lambda ptx, change=change: re.sub(*change, ptx))
                report["damaged"][fault] = found["problem"]
    for name, op, arguments in int8_calls(Samples("cpu", getattr(torch, dtype), "rows-int8")):
        configs = [config for config in TUNABLE_KERNELS[op].candidates(arguments, chip) if config.kind == "int8"]
        for config in configs[: None if "--all" in flags else 1]:
            report["runs"][f"{name}: {config}"] = outcome(chip, op, arguments, config)
    return report


if __name__ == "__main__":
    target, dtypes, *flags = sys.argv[1:]
    print(json.dumps({dtype: main(target, dtype, *flags) for dtype in dtypes.split(",")}, indent=1))
