"""`add_lora`, with one adapter for all rows and with one for each."""

import pytest
import torch

from accelerate_awq.custom_ops.ops.arguments import OpCall
from accelerate_awq.custom_ops.ops.registry import OPS
from accelerate_awq.custom_ops.ops.samples import Samples
from support.kernel_builds import BUILDS, NATIVE, kernel, place

reference = OPS["add_lora"].reference


def call_on(build, rows, rank=8, activation=None, adapters=3):
    samples = Samples(place(build)[0], torch.float32, "panels")
    return OpCall("add_lora", samples.add_lora(rows, 200, [70, 70], rank, 0.0, activation, adapters=adapters))


def some_rows(call, rows):
    ids = None if call.adapter_ids is None else call.adapter_ids[rows]
    return call.replace(x=call.x[rows], bases=[base[rows] for base in call.bases], adapter_ids=ids)


def test_a_row_of_the_reference_takes_the_adapter_that_it_names():
    call = call_on(NATIVE[0], 24)
    assert set(call.adapter_ids.tolist()) == {-1, 0, 1, 2}
    together = reference(*call.args)[1]
    for row, adapter in enumerate(call.adapter_ids.tolist()):
        own = {name: [stack[adapter] for stack in getattr(call, name)] for name in ("lora_a", "lora_b")}
        expected = call.bases[1] if adapter < 0 else reference(*call.replace(**own, adapter_ids=None))[1]
        torch.testing.assert_close(together[row], expected[row])


@pytest.mark.parametrize("isa", NATIVE)
@pytest.mark.parametrize("adapters", [None, 3])
@pytest.mark.parametrize(("activation", "rank"), [(None, 19), ("silu", 19), ("silu", 16)])
def test_a_row_has_the_same_bits_in_any_company(isa, activation, rank, adapters):
    call = call_on(isa, 103, rank, activation, adapters)
    together = kernel(isa, call.op)(*call.args)
    torch.testing.assert_close(together, reference(*call.args), atol=1e-3, rtol=1e-3)
    for rows in (1, 2, 3, 5, 50):
        assert torch.equal(kernel(isa, call.op)(*some_rows(call, slice(-rows, None)))[-1], together[-1][-rows:])


@pytest.mark.parametrize("build", BUILDS)
def test_an_adapter_that_is_not_finite_harms_only_its_own_rows(build):
    call = call_on(build, 12)
    before = kernel(build, call.op)(*call.args)[0]
    call.lora_a[0][1] = call.lora_b[0][1] = torch.nan
    after = kernel(build, call.op)(*call.args)[0]
    is_own = call.adapter_ids == 1
    assert after[is_own].isnan().all()
    assert torch.equal(after[~is_own], before[~is_own])


@pytest.mark.parametrize("build", BUILDS)
def test_the_wrong_shapes_are_refused(build):
    call = call_on(build, 3)
    changes = [{"adapter_ids": call.adapter_ids[1:]}]
    for name in ("bases", "lora_a", "lora_b"):
        first, second = getattr(call, name)
        changes += [{name: [first, second[1:]]}, {name: [first, second[..., 1:]]}]
    for change in changes:
        with pytest.raises(RuntimeError, match="shape"):
            kernel(build, call.op)(*call.replace(**change))


@pytest.mark.parametrize("isa", NATIVE)
def test_an_adapter_outside_the_stack_is_refused(isa):
    call = call_on(isa, 2)
    with pytest.raises(RuntimeError, match="no adapter 3 among 3"):
        kernel(isa, call.op)(*call.replace(adapter_ids=torch.tensor([0, 3])))
