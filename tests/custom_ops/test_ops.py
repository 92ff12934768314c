import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch._subclasses import FakeTensorMode

from accelerate_awq.custom_ops import ops, reference
from accelerate_awq.custom_ops.devices import Device
from accelerate_awq.custom_ops.layouts import PANELS, ROWS
from accelerate_awq.custom_ops.packing import QuantizedWeight, pack_nibbles
from accelerate_awq.custom_ops.samples import Heads, Samples, map_tensors, tensors_in
from support.devices import registered
from support.op_cases import example

OPS = [function.__name__ for function in ops.REFERENCES.values()]


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("layout", ["panels", "rows"])  # the native kernels, and the references
def test_opcheck(op, layout):
    with registered(Device("references", claims=lambda _: layout == "rows")):
        results = torch.library.opcheck(getattr(ops, op), example(op, "cpu", layout))
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize("op", ["awq_matmul", "rotary"])
def test_gradients_match_those_of_the_reference(op):
    arguments = example(op, "cpu", "panels")
    inputs = [tensor.requires_grad_() for tensor in arguments[: 2 if op == "rotary" else 1]]
    torch.library.opcheck(getattr(ops, op), arguments)
    gradients = []
    for function in (getattr(ops, op), getattr(reference, op)):
        loss = sum(result.sin().sum() for result in tensors_in(function(*arguments)))
        gradients.append(torch.autograd.grad(loss, inputs))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("op", [*OPS, "soft-capped attention"])
def test_references_read_no_value_on_the_host(op):
    """Fake tensors have no values, so a host read or a shape that depends on values raises."""
    if op in OPS:
        arguments = example(op, "cpu", "rows")
    else:
        op, arguments = (
            "decode_attention",
            Samples("cpu", torch.float32, "rows").decode_attention(2, Heads(4, 2, 8, 8), 9, 3, 2.0),
        )
    with FakeTensorMode():
        fakes = map_tensors(lambda t: torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device="meta"), arguments)
        promised, made = (tensors_in(function(*fakes)) for function in (getattr(ops, op), getattr(reference, op)))
        with pytest.raises(Exception, match=r"(?i)data.?dependent|meta|local_scalar"):
            fakes[0].sum().item()
    assert [(t.shape, t.dtype) for t in promised] == [(t.shape, t.dtype) for t in made]


def test_a_worked_example():
    codes = torch.tensor([[1, 2, 3, 4, 5, 6, 7, 12]]).T
    weight = QuantizedWeight(pack_nibbles(codes), torch.tensor([[8]], dtype=torch.uint8), torch.tensor([[0.5]]), 8)
    assert weight.words.item() == -949664991
    assert weight.dequantize().tolist() == [[-3.5, -3, -2.5, -2, -1.5, -1, -0.5, 2]]


@pytest.mark.parametrize("layout", [ROWS, PANELS], ids=lambda layout: layout.name)
@given(group=st.integers(1, 130), groups=st.integers(1, 4), outputs=st.integers(1, 130))
def test_layouts_lose_nothing(layout, group, groups, outputs):
    weight = Samples("cpu", torch.float32, layout.name).weight(group * groups, outputs, group)
    assert torch.equal(layout.unpack(layout.pack(weight), group, outputs).dequantize(), weight.dequantize())
