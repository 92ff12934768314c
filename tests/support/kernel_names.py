"""The Triton kernels that the package has, so that a new one cannot be left out of a check."""

import pkgutil
from importlib import import_module

from accelerate_awq.custom_ops import triton


def kernel_names():
    modules = [import_module(f"{triton.__name__}.{each.name}") for each in pkgutil.iter_modules(triton.__path__)]
    return {name for module in modules for name in vars(module) if name.endswith("_kernel")}
