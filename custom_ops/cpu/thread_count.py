"""No more threads than cores. Each kernel waits for all its threads, so one without a core stalls the others."""

import os

import torch

from accelerate_awq.custom_ops.cpu.cores import usable_cores


def limit_threads() -> None:
    """Lower torch's thread count to the usable cores. A lower count stays."""
    cores = usable_cores().count
    if torch.get_num_threads() > cores:
        torch.set_num_threads(cores)


def describe_threads() -> str:
    threads = torch.get_num_threads()
    cores = usable_cores()
    if threads == cores.count:
        return f"{threads}, because {cores.reason}"
    for variable in ("MKL_NUM_THREADS", "OMP_NUM_THREADS"):
        if os.environ.get(variable) == str(threads):
            return f"{threads}, because {variable} says so; {cores.reason}"
    return f"{threads}, by torch's default or set_num_threads; {cores.reason}"
