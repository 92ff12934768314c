import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

from accelerate_awq.custom_ops.ops.samples import Samples
from accelerate_awq.model_patches import formats
from accelerate_awq.model_patches.formats import Geometry
from support.models import CHECKPOINTS

LAYER = "model.layers.1.mlp.down_proj."


def stored(sample):
    tensors = load_file(CHECKPOINTS / sample / "model.safetensors")
    return {name.removeprefix(LAYER): tensor for name, tensor in tensors.items() if name.startswith(LAYER)}


@pytest.mark.parametrize("layout", formats.FORMATS, ids=lambda layout: layout.name)
@given(group=st.sampled_from([128, 64, 32, 192, 8, 12]), groups=st.integers(1, 9), outputs=st.integers(1, 40))
def test_what_is_written_reads_back(layout, group, groups, outputs):
    size = Geometry(group * groups, outputs, group)
    if not layout.fits(size):
        size = Geometry(64 * 3 * group, 8 * outputs, group)
    weight = Samples("cpu", torch.float32, "rows").weight(*size[:3])
    tensors = layout.write(weight)
    assert {name: tuple(t.shape) for name, t in tensors.items()} == {
        n: e.shape for n, e in layout.expected(size).items() if n != "weight_g_idx"
    }
    again = layout.read(tensors, size)
    assert torch.equal(again.codes(), weight.codes())
    assert torch.equal(again.scales, weight.scales)
    assert layout is formats.SYMMETRIC or torch.equal(again.dequantize(), weight.dequantize())


@pytest.mark.parametrize(("sample", "layout"), [("qwen2-gemv", formats.GEMV), ("qwen2-gemv-fast", formats.GEMV_FAST)])
def test_one_model_converts_between_autoawq_s_own_files_bit_for_bit(sample, layout):
    gemm, other = stored("qwen2-gemm"), stored(sample)
    size = Geometry(len(gemm["qweight"]), gemm["scales"].shape[1], 128)
    torch.testing.assert_close(layout.write(formats.GEMM.read(gemm, size)), other, atol=0, rtol=0)
    torch.testing.assert_close(formats.GEMM.write(layout.read(other, size)), gemm, atol=0, rtol=0)


def test_gemm_orders_even_outputs_first():
    word = torch.tensor([[-968723151]], dtype=torch.int32)
    weight = formats.GEMM.read({"qweight": word, "qzeros": word, "scales": torch.ones(1, 8)}, Geometry(1, 8, 1))
    assert weight.codes().tolist() == weight.zeros.tolist() == [[1, 2, 3, 4, 5, 6, 7, 12]]
