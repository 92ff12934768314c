"""Each op's Triton kernel, gathered from the lists named `KERNELS` in this package's modules."""

import pkgutil
from importlib import import_module
from pathlib import Path

from accelerate_awq.custom_ops.tuning.tuner import Family


def _gather() -> dict[str, Family]:
    found = {}
    for listed in pkgutil.iter_modules([str(Path(__file__).parent)]):
        module = import_module(f"{__package__}.{listed.name}")
        for family in getattr(module, "KERNELS", ()):
            found[family.op] = family
    return dict(sorted(found.items()))


FAMILIES = _gather()
