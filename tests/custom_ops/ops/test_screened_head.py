"""The screened head gives the full head's logits, to the bit, for every token that could be chosen."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from accelerate_awq.custom_ops.cpu.build import supported_isas
from accelerate_awq.custom_ops.devices.cpu import native_kernels
from accelerate_awq.custom_ops.ops.samples import Samples
from accelerate_awq.custom_ops.weights.screen import Screen
from support.op_cases import DTYPES, OFFSETS

pytestmark = pytest.mark.parametrize("isa", supported_isas())


def both_heads(isa, x, norm, weight, bias, lowered, k):
    kernels = native_kernels(isa).by_op
    [full] = kernels["norm_linears"].run(x, *norm, [weight], [], [], [bias], "dense", 0, [len(weight)])
    return full.float(), kernels["screened_head"].run(x, *norm, weight, bias, *Screen.of(weight), lowered, k)


@given(
    dtype=st.sampled_from(DTYPES),
    rows=st.integers(1, 16),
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


def test_the_worst_rounding_does_not_fool_it(isa):
    """The columns' means are 0 and their spreads equal, so in the first rows a code's step is 1."""
    signs = torch.ones(256).index_fill(0, torch.arange(0, 256, 2), -1)
    weight = torch.stack((torch.full((256,), 0.99), torch.full((256,), 0.5), signs * 100))
    weight[:2, 0], weight[1, 1:5] = 31.5, 30.5  # the first is rounded down everywhere, and the second nowhere
    weight = torch.cat((weight[:2], -weight[:2], *[weight[2:], -weight[2:]] * 400))
    full, screened = both_heads(isa, torch.ones(1, 256), (None, 0.0, 0.0), weight, None, None, 1)
    assert full.argmax() == screened.argmax() == 0
    assert screened.isfinite().sum() == 2


@pytest.mark.parametrize("rows", [1, 2, 3, 8, 13])
def test_it_reads_few_rows_however_the_columns_differ(isa, rows):
    samples = Samples("cpu", torch.float32, "dense")
    sizes = torch.logspace(-1, 1, 256)
    x, weight = samples.floats(rows, 256) / sizes, (samples.floats(5000, 256) + 20) * sizes
    full, screened = both_heads(isa, x, (None, 0.0, 0.0), weight, None, None, 1)
    assert torch.equal(full.argmax(1), screened.argmax(1))
    assert screened.isfinite().sum(1).max() < 50


@pytest.mark.parametrize("poison", [torch.nan, torch.inf, 1e30])
@pytest.mark.parametrize("row", [0, 1], ids=["sampled for the columns", "not sampled"])
def test_a_wild_weight_hides_no_logit(isa, poison, row):
    samples = Samples("cpu", torch.float32, "dense")
    x, weight = samples.floats(2, 64), samples.floats(3000, 64)
    weight[:, 3], weight[row, 3] = 0, poison
    full, screened = both_heads(isa, x, (None, 0.0, 0.0), weight, None, None, 5)
    torch.testing.assert_close(screened.topk(5).values, full.topk(5).values, rtol=0, atol=0, equal_nan=True)


def test_nan_is_passed_on(isa):
    x, weight = torch.full((1, 64), torch.nan), torch.ones(40, 64)
    assert both_heads(isa, x, (None, 0.0, 0.0), weight, None, None, 1)[1].isnan().all()
