"""Devices for tests, and Triton's interpreter with its loads and stores checked."""

from contextlib import contextmanager
from importlib.util import find_spec
from unittest import mock

import torch

from accelerate_awq.custom_ops.devices import register_device, unregister_device
from accelerate_awq.custom_ops.runtime.tensor_trees import tensors_in

TRITON_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@contextmanager
def registered(device):
    register_device(device)
    try:
        yield device
    finally:
        unregister_device(device)


def mend_interpreter():
    """Triton's interpreter gives a comparison of scalars its operands' type, and from 3.9 on refuses that as a mask."""
    if TRITON_DEVICE != "cpu" or find_spec("triton") is None:
        return
    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    splat = InterpreterBuilder.create_splat

    def splat_with_its_type(self, shape, scalar):
        return splat(self, shape, TensorHandle(scalar.data, tl.int1) if scalar.data.dtype == bool else scalar)

    InterpreterBuilder.create_splat = splat_with_its_type


@contextmanager
def checking_bounds():
    """The interpreter lets a kernel touch any address. In here it may touch only the tensors that it was given."""
    if TRITON_DEVICE != "cpu":
        yield
        return
    import numpy as np
    from triton.runtime.interpreter import GridExecutor, InterpreterBuilder

    extents = []
    launch = GridExecutor.__call__

    def noting_extents(self, *args, **kwargs):
        extents.clear()
        for tensor in tensors_in((args, kwargs)):
            span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
            extents.append((tensor.data_ptr(), tensor.data_ptr() + span * tensor.element_size()))
        return launch(self, *args, **kwargs)

    def checked(method, mask_index):
        def access(self, *args, **kwargs):
            addresses = args[0].data[args[mask_index].data.astype(bool)]
            if addresses.size and not any(low <= addresses.min() and addresses.max() < high for low, high in extents):
                inside = np.any([(addresses >= low) & (addresses < high) for low, high in extents], axis=0)
                assert inside.all(), "a kernel reached outside its tensors"
            return method(self, *args, **kwargs)

        return access

    with (
        mock.patch.object(GridExecutor, "__call__", noting_extents),
        mock.patch.object(InterpreterBuilder, "create_masked_load", checked(InterpreterBuilder.create_masked_load, 1)),
        mock.patch.object(
            InterpreterBuilder, "create_masked_store", checked(InterpreterBuilder.create_masked_store, 2)
        ),
    ):
        yield


def bounds_checked(function):
    return checking_bounds()(function)
