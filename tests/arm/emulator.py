"""Cross-compile the driver with the kernels, and call it under QEMU. Run as a module, this builds every variant."""

import atexit
import os
import struct
import subprocess
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from itertools import product
from pathlib import Path

import torch

from accelerate_awq.custom_ops.cpu.build import SOURCES, kernel_flags, translation_units

# Each build runs on a CPU that has no newer instructions than it may use.
CPUS = {"i8mm": "max,sve=off,sme=off", "dotprod": "neoverse-n1", "portable": "cortex-a72"}
COMPILERS = {"gcc": ["aarch64-linux-gnu-g++"], "clang": ["clang++", "--target=aarch64-linux-gnu"]}
BUILDS = list(product(CPUS, COMPILERS))
FOLDER = Path(__file__).parents[2] / "build" / "arm"
TYPES = {torch.float16: 1, torch.bfloat16: 2}


def build(isa, compiler):
    folder = FOLDER / f"{isa}-{compiler}"
    folder.mkdir(parents=True, exist_ok=True)
    sources = [Path(__file__).with_name("driver.cpp")]
    for name, files in translation_units().items():
        if name != "bindings":
            sources.append(folder / f"{name}.cpp")
            sources[-1].write_text("".join(f'#include "{file.name}"\n' for file in files))
    flags = [*kernel_flags(isa), "-fopenmp-simd", "-static", "-I", SOURCES]
    if compiler == "clang":
        flags.append("-Wno-ignored-optimization-argument")
    subprocess.run([*COMPILERS[compiler], *flags, *sources, "-o", folder / "driver"], check=True)


@dataclass
class Written:
    """An argument that gets the values which the kernel leaves in it."""

    tensor: torch.Tensor


def flatten(arguments):
    """A tuple stands for its items, and a list for its length and its items."""
    for argument in arguments:
        if isinstance(argument, list):
            yield len(argument)
        if isinstance(argument, list | tuple):
            yield from flatten(argument)
        else:
            yield argument


def encode(argument):
    """The number of its float type, and its bytes."""
    if isinstance(argument, Written):
        return encode(argument.tensor)
    if argument is None:
        return -1, b""
    if isinstance(argument, str):
        return 0, argument.encode() + b"\0"
    if isinstance(argument, int | float):
        return 0, struct.pack("<f" if isinstance(argument, float) else "<q", argument)
    packed = argument.new_empty(argument.numel()).copy_(argument.flatten())
    return TYPES.get(argument.dtype, 0), packed.view(torch.uint8).numpy().tobytes()


@cache
def start(isa, compiler):
    command = ["qemu-aarch64", "-cpu", CPUS[isa], FOLDER / f"{isa}-{compiler}" / "driver"]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    atexit.register(process.communicate)
    return process


def run(isa, compiler, *arguments):
    """The first argument names a function in driver.cpp."""
    arguments = list(flatten(arguments))
    encoded = [encode(argument) for argument in arguments]
    process = start(isa, compiler)
    process.stdin.write(struct.pack("<q", len(encoded)))
    for kind, sent in encoded:
        process.stdin.write(struct.pack("<qq", kind, len(sent)) + sent)
    process.stdin.flush()
    for argument, (_, sent) in zip(arguments, encoded, strict=True):
        received = process.stdout.read(len(sent))
        assert len(received) == len(sent), f"the driver ended with status {process.wait()}"
        if isinstance(argument, Written) and received:
            tensor = argument.tensor
            tensor.copy_(torch.frombuffer(bytearray(received), dtype=tensor.dtype).view(tensor.shape))
        else:
            assert received == sent, "a kernel changed one of its inputs"


if __name__ == "__main__":
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(build, *zip(*BUILDS, strict=True)))
