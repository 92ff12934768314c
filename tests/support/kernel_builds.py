"""Each build of an op's kernel, and the reference to compare it with."""

import math
from dataclasses import replace

import pytest
import torch

from accelerate_awq.custom_ops.cpu.build import supported_isas
from accelerate_awq.custom_ops.devices import Device
from accelerate_awq.custom_ops.devices.cpu import native_kernels
from accelerate_awq.custom_ops.ops import OPS
from accelerate_awq.custom_ops.ops.arguments import OpCall
from accelerate_awq.custom_ops.runtime.chips import TARGETS, chip_of
from accelerate_awq.custom_ops.runtime.tensor_trees import map_tensors
from support.devices import TRITON_DEVICE, bounds_checked, registered

NATIVE = supported_isas()
BUILDS = [*NATIVE, "triton"]
CHIPS = ("sm_75", "sm_90", "gfx1100")  # the others' tilings differ from these only in their warps


def variants(build, op, arguments, most_blocks=math.inf):
    """A native kernel, or a Triton kernel in each configuration that tuning could select on any chip."""
    if build != "triton":
        return [native_kernels(build).by_op[op].run]
    pytest.importorskip("triton")
    from accelerate_awq.custom_ops.triton.tunable_kernels import TUNABLE_KERNELS

    here = chip_of(torch.device(TRITON_DEVICE))
    chips = [here] if TRITON_DEVICE != "cpu" else [replace(TARGETS[name], processors=4) for name in CHIPS]
    configs = dict.fromkeys(config for chip in chips for config in TUNABLE_KERNELS[op].candidates(arguments, chip))
    if op == "paged_attention" and TRITON_DEVICE == "cpu":  # the interpreter's time goes by the number of blocks
        rows = arguments[0].numel() // OpCall(op, arguments).key_cache.shape[-1]
        blocks = {config: rows // config.rows * config.splits for config in configs}
        configs = [config for config in configs if blocks[config] <= max(most_blocks, min(blocks.values()))]
    runs = [lambda *args, config=config: TUNABLE_KERNELS[op].run(config, here, args) for config in configs]
    return runs if op == "checksum" else list(map(bounds_checked, runs))  # it is given addresses, and no tensors


def kernel(build, op):
    return lambda *arguments: variants(build, op, arguments)[0](*arguments)


def place(build):
    return (TRITON_DEVICE, "rows") if build == "triton" else ("cpu", "panels")


def exact(op, arguments):
    """The reference's results in float32 with no kernel inside it, and its arguments afterwards."""
    wide = map_tensors(lambda t: t.to("cpu", torch.float32 if t.is_floating_point() else t.dtype, copy=True), arguments)
    with registered(Device("references", claims=lambda _: True)):
        return OPS[op].reference(*wide), wide


def on_cpu(structure):
    return map_tensors(torch.Tensor.cpu, structure)
