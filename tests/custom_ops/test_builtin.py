"""PyTorch's own int4 matmul, which serves MPS and a CPU with no compiler."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from accelerate_awq import explain
from accelerate_awq.custom_ops.builtin import builtin_kernels
from accelerate_awq.custom_ops.devices import Device, device_for
from accelerate_awq.custom_ops.samples import Samples, difference
from accelerate_awq.model_patches.linear import awq_layers
from support.devices import registered
from support.models import Sample
from support.op_cases import DTYPES

DEVICE = "mps" if torch.backends.mps.is_available() else "cpu"


@pytest.fixture(scope="module")
def kernels():
    return builtin_kernels(DEVICE)


@given(
    group=st.sampled_from([128, 64, 32, 20, 96, 896]),
    groups=st.integers(1, 3),
    outputs=st.integers(1, 150),
    rows=st.integers(0, 8),
    dtype=st.sampled_from(DTYPES),
)
def test_the_layout_loses_nothing_and_the_kernel_is_right(kernels, group, groups, outputs, rows, dtype):
    samples, layout = Samples(DEVICE, dtype, kernels.layout.name), kernels.layout
    weight, x, bias = (
        samples.weight(group * groups, outputs, group),
        samples.floats(rows, group * groups),
        samples.floats(outputs),
    )
    packed = layout.pack(weight)
    assert torch.equal(layout.unpack(packed, group, outputs).dequantize(), weight.dequantize())
    result = kernels.by_op["awq_matmul"].run(x, *packed, bias, layout.name, group, outputs)
    precision = torch.float32 if dtype == torch.float32 else torch.bfloat16
    assert difference(result, x.float() @ weight.dequantize().T + bias, precision) is None
    assert result.dtype == dtype
    assert not kernels.journal.fallbacks


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 0.002), (torch.float16, 0.12)], ids=str)
def test_a_model_is_repacked_for_it_and_saves_as_before(dtype, tolerance):
    sample = Sample("qwen2-gemm")
    stored = sample.load(dtype=dtype).state_dict()
    with registered(Device("spare", lambda where: where.type == "cpu", load_kernels=lambda: builtin_kernels("cpu"))):
        model = sample.load(dtype=dtype)
        assert sample.continues(model)
        assert sample.error(model) < tolerance
        assert all(layer.layout.startswith("builtin") for layer in awq_layers(model).values())
        assert "built-in int4 matmul, in bfloat16" in explain(model)
        assert all(torch.equal(tensor, stored[name]) for name, tensor in model.state_dict().items())


@pytest.mark.parametrize(("kind", "name"), [("mps", "MPS"), ("xpu", "XPU")])
def test_other_gpus_have_a_record(kind, name):
    assert device_for(torch.device(kind)).name == name
