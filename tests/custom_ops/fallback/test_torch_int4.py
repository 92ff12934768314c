"""PyTorch's own int4 matmul, which serves MPS and a CPU with no compiler."""

from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from accelerate_awq import explain
from accelerate_awq.custom_ops.devices import Device, device_for
from accelerate_awq.custom_ops.fallback.torch_int4 import builtin_kernels
from accelerate_awq.custom_ops.ops import OPS
from accelerate_awq.custom_ops.ops.samples import Samples
from accelerate_awq.custom_ops.runtime import fallback_log
from accelerate_awq.custom_ops.runtime.tensor_trees import difference
from accelerate_awq.model_patches.layers.linear import awq_layers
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
    assert not fallback_log.reasons(kernels.tuning_log)


@given(
    rows=st.integers(1, 12),
    vocabulary=st.sampled_from([1, 7, 3000]),
    spread=st.sampled_from([0, 1, 4]),
    has_ties=st.booleans(),
    odd=st.sampled_from([None, -torch.inf, torch.inf, torch.nan]),
)
def test_sampling_from_a_shortlist_picks_the_references_tokens(rows, vocabulary, spread, has_ties, odd):
    logits, *settings = Samples("cpu", torch.float32, "rows").sample(rows, vocabulary)
    logits = logits.round() * spread if has_ties else logits * max(spread, 0.1)
    if odd is not None:
        logits[0, ::2] = odd
    kernel = builtin_kernels("cpu").by_op["sample"]
    assert kernel.accepts(logits, *settings)
    assert kernel.run(logits, *settings).tolist() == OPS["sample"].reference(logits, *settings).tolist()


@pytest.mark.parametrize("cut", [{"top_k": 5}, {"top_k": 0, "top_p": 0.5, "temperature": 0.1}], ids=str)
def test_generate_does_not_sort_the_vocabulary_without_a_compiler(cut):
    with registered(Device("spare", lambda where: where.type == "cpu", load_kernels=lambda: builtin_kernels("cpu"))):
        model = Sample("qwen2-gemm").load()
        with mock.patch.object(OPS["sample"], "reference", wraps=OPS["sample"].reference) as sample:
            model.generate(torch.arange(5)[None], do_sample=True, max_new_tokens=3, min_new_tokens=3, **cut)
    assert sample.call_count == 3
    assert all(call.args[0].shape[1] < model.config.vocab_size / 2 for call in sample.call_args_list)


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
