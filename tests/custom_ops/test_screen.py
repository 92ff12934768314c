"""The screened head gives the full head's logits, to the bit, for every token that could be chosen."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from accelerate_awq.custom_ops.cpu.build import supported_isas
from accelerate_awq.custom_ops.devices.cpu import native_kernels
from accelerate_awq.custom_ops.samples import Samples
from accelerate_awq.custom_ops.screen import Screen
from support.op_cases import DTYPES, OFFSETS

pytestmark = pytest.mark.parametrize("isa", supported_isas())


def both_heads(isa, x, norm, weight, bias, lowered, k):
    kernels = native_kernels(isa).by_op
    [full] = kernels["norm_linears"].run(x, *norm, [weight], [], [], [bias], "dense", 0, [len(weight)])
    return full.float(), kernels["screened_head"].run(x, *norm, weight, bias, *Screen.of(weight), lowered, k)


@given(
    dtype=st.sampled_from(DTYPES),
    rows=st.integers(1, 6),
    inputs=st.sampled_from([64, 100, 7, 896]),
    outputs=st.integers(30, 1500),
    k=st.integers(1, 30),
    offset=OFFSETS,
    twist=st.sets(st.sampled_from(["bias", "lowered", "outliers", "near copies", "huge", "zero rows"])),
)
def test_all_that_can_reach_the_top_is_exact(isa, dtype, rows, inputs, outputs, k, offset, twist):
    samples = Samples("cpu", dtype, "dense", seed=outputs)
    x, gain, eps, offset, [weight], _, _, [bias], *_ = samples.norm_linears(
        rows, inputs, [outputs], 0, "bias" in twist, offset
    )
    if "outliers" in twist:
        x[:, 0] *= 200
        weight[:, 1] *= 50
    if "near copies" in twist:  # which the screen cannot tell apart, and which often tie after rounding
        weight = weight[:1] + weight / 1000
    if "huge" in twist:
        weight *= 100
    if "zero rows" in twist:
        weight[::3] = 0
    lowered = samples.floats(rows, outputs) > 0 if "lowered" in twist else None
    full, screened = both_heads(isa, x, (gain, eps, offset), weight, bias, lowered, k)
    bar = (full if lowered is None else full.masked_fill(lowered, -torch.inf)).topk(k).values[:, -1:]
    assert torch.equal(screened, full.where((full >= bar) | (screened > -torch.inf), -torch.inf))


def test_it_reads_few_rows_and_the_worst_rounding_does_not_fool_it(isa):
    samples = Samples("cpu", torch.float32, "dense")
    x, weight = torch.ones(1, 256), samples.floats(5000, 256) / 16
    weight[0], weight[1] = 0.49, 0.0  # the first rounds to almost nothing, with all its errors on one side
    weight[:2, 0] = 127
    weight[1, 1] = 100
    full, screened = both_heads(isa, x, (None, 0.0, 0.0), weight, None, None, 1)
    assert full.argmax() == screened.argmax() == 0
    assert screened.isfinite().sum() == 2


def test_nan_is_passed_on(isa):
    x, weight = torch.full((1, 64), torch.nan), torch.ones(40, 64)
    assert both_heads(isa, x, (None, 0.0, 0.0), weight, None, None, 1)[1].isnan().all()
