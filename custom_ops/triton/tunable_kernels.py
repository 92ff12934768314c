"""Each op's Triton kernel, gathered from the lists named `KERNELS` in this package's modules."""

import pkgutil
from importlib import import_module
from pathlib import Path

from accelerate_awq.custom_ops.tuning.tuner import TunableKernel


def _gather() -> dict[str, TunableKernel]:
    found = {}
    for listed in pkgutil.iter_modules([str(Path(__file__).parent)]):
        module = import_module(f"{__package__}.{listed.name}")
        for tunable in getattr(module, "KERNELS", ()):
            found[tunable.op] = tunable
    return dict(sorted(found.items()))


TUNABLE_KERNELS = _gather()
