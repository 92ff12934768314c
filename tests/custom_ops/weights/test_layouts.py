import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from accelerate_awq.custom_ops.ops.samples import Samples
from accelerate_awq.custom_ops.weights.layouts import PANELS, ROWS
from accelerate_awq.custom_ops.weights.packing import QuantizedWeight, pack_nibbles


def test_a_worked_example():
    codes = torch.tensor([[1, 2, 3, 4, 5, 6, 7, 12]]).T
    weight = QuantizedWeight(pack_nibbles(codes), torch.tensor([[8]], dtype=torch.uint8), torch.tensor([[0.5]]), 8)
    assert weight.qweight.item() == -949664991
    assert weight.dequantize().tolist() == [[-3.5, -3, -2.5, -2, -1.5, -1, -0.5, 2]]


@pytest.mark.parametrize("layout", [ROWS, PANELS], ids=lambda layout: layout.name)
@given(group=st.integers(1, 130), groups=st.integers(1, 4), outputs=st.integers(1, 130))
def test_layouts_lose_nothing(layout, group, groups, outputs):
    weight = Samples("cpu", torch.float32, layout.name).weight(group * groups, outputs, group)
    assert torch.equal(layout.unpack(layout.pack(weight), group, outputs).dequantize(), weight.dequantize())
