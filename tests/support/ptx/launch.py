"""Sending real launches to the emulator. Triton must not be in its interpreter, so use a process of its own."""

import tempfile
from contextlib import contextmanager
from unittest import mock

import numpy as np
import torch
from triton.backends.nvidia.compiler import CUDABackend

from accelerate_awq.custom_ops.runtime.tensor_trees import tensors_in
from accelerate_awq.custom_ops.triton.launching import diverting
from accelerate_awq.custom_ops.triton.offline import compiling_for
from support.ptx import arithmetic, collectives
from support.ptx.machine import Fault, Machine, parse

_INSTRUCTIONS = arithmetic.INSTRUCTIONS | collectives.INSTRUCTIONS
_MAX_STEPS = 2_000_000
_cache = tempfile.TemporaryDirectory()  # these kernels have no machine code, so a card must never find them


def run(ptx, machine):
    """Threads that part at a branch take turns. Those furthest behind go first, so they meet again."""
    instructions, labels = parse(ptx)
    end, meeting_points = len(instructions), set(labels.values())
    places, steps = np.zeros(machine.size, int), 0
    while (at := int(places.min())) < end:
        here = places == at
        for guard, name, modifiers, operands in (instructions[index] for index in range(at, end)):
            at, steps = at + 1, steps + 1
            machine.active = here if guard is None else here & (machine.read(guard, "pred") == 1)
            if name in ("bra", "ret"):
                break
            if name not in _INSTRUCTIONS:
                arithmetic.plain(machine, name, modifiers, *operands)
            elif machine.active.any():
                _INSTRUCTIONS[name](machine, modifiers, *operands)
            if at in meeting_points:
                break
        places[here] = at
        if name in ("bra", "ret"):
            places[machine.active] = labels[operands[0]] if operands else end
        if steps > _MAX_STEPS:
            raise Fault("the kernel does not end")


def _parameters(kind, value):
    """The bits of what Triton has not made a constant."""
    if isinstance(kind, tuple):
        return [bits for pair in zip(kind, value, strict=True) for bits in _parameters(*pair)]
    if kind == "constexpr":
        return []
    if isinstance(value, torch.Tensor):
        return [value.data_ptr()]
    return [int(np.float32(value).view(np.uint32)) if kind == "fp32" else value % 2**64]


def _extent(tensor):
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + span * tensor.element_size()


@contextmanager
def emulating(chip, damage=lambda ptx: ptx, by_address=()):
    """Launches on CPU tensors run as the PTX for `chip`, after `damage`. Yields the kernels that have run.

    A kernel may touch its arguments, and the tensors in `by_address`.
    """
    ran = []

    def launcher(kernel, grid, arguments, options):
        ran.append(compiled := kernel.warmup(*arguments, grid=grid, **options))
        given = dict(zip(kernel.arg_names, arguments, strict=False)) | options
        values = _parameters(tuple(compiled.src.signature.values()), [given[name] for name in kernel.arg_names])
        parameters = {f"{compiled.name}_param_{index}": bits for index, bits in enumerate([*values, 0, 0])}
        extents = [_extent(tensor) for tensor in tensors_in((given, by_address)) if tensor.numel()]
        machine = Machine(grid, 32 * compiled.metadata.num_warps, compiled.metadata.shared, parameters, extents)
        machine.may_be_early[:] = compiled.metadata.launch_pdl
        with np.errstate(all="ignore"):
            run(damage(compiled.asm["ptx"]), machine)
        if machine.may_be_early.any():  # the next kernel waits for this one alone, and trusts it to have waited
            raise Fault("a thread ends without the wait for the kernel before")

    with (
        mock.patch.dict("os.environ", TRITON_CACHE_DIR=_cache.name, TRITON_DISABLE_LINE_INFO="1"),
        mock.patch.object(CUDABackend, "make_cubin", return_value=b""),
        compiling_for(chip),
        diverting(launcher),
    ):
        yield ran
