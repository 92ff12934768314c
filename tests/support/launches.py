"""What an op launches on an H100."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from accelerate_awq.custom_ops.runtime.chips import chip_named
from accelerate_awq.custom_ops.runtime.tensor_trees import map_tensors
from accelerate_awq.custom_ops.triton.launching import diverting
from accelerate_awq.custom_ops.triton.tunable_kernels import TUNABLE_KERNELS


def torch_launches(op):
    """The name of one of torch's ops, unless it only makes a view or takes memory."""
    return [] if op.is_view or "empty" in op.__name__ else [op.__name__.partition(".")[0]]


class _TorchLaunches(TorchDispatchMode):
    def __init__(self, launches):
        super().__init__()
        self.launches = launches

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.launches += torch_launches(op)
        return op(*args, **kwargs or {})


def launches_of(op, arguments):
    """The names of our kernels and of torch's, in the default configuration."""
    tunable, chip, launches = TUNABLE_KERNELS[op], chip_named("sm_90"), []
    arguments = map_tensors(lambda x: torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta"), arguments)
    assert tunable.accepts(arguments)
    with diverting(lambda kernel, *_: launches.append(kernel.fn.__name__)), _TorchLaunches(launches):
        tunable.run(tunable.candidates(arguments, chip)[0], chip, arguments)
    return launches
