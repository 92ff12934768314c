"""On a GPU, the screened head gives the full head's logits for every token that could be chosen."""

import pytest
import torch

pytest.importorskip("triton")

from accelerate_awq.custom_ops.ops import OPS
from accelerate_awq.custom_ops.ops.samples import Samples
from accelerate_awq.custom_ops.runtime.chips import chip_of
from accelerate_awq.custom_ops.runtime.tensor_trees import difference
from accelerate_awq.custom_ops.triton.tunable_kernels import TUNABLE_KERNELS
from accelerate_awq.custom_ops.weights.screen import Screen
from support.devices import TRITON_DEVICE, bounds_checked


def both_heads(x, weight, k, norm=(None, 0.0, 0.0), bias=None, lowered=None):
    args = x, *norm, weight, bias, *Screen.of(weight), lowered, k
    screened = bounds_checked(TUNABLE_KERNELS["screened_head"].run)("screened", chip_of(x.device), args)
    return OPS["screened_head"].reference(*args), screened


@pytest.mark.parametrize(
    ("dtype", "k", "twist"),
    [(torch.float16, 1, "bias"), (torch.float32, 3, "lowered"), (torch.float16, 2, "outliers")],
)
def test_all_that_can_reach_the_top_is_exact_and_little_else_is_read(dtype, k, twist):
    samples = Samples(TRITON_DEVICE, dtype, "dense")
    x, gain, eps, _, [weight], _, _, [bias], *_ = samples.norm_linears(2, 144, [1001], 0, twist == "bias")
    if twist == "outliers":
        weight[:, 1] *= 50
        weight[:, 2] += 3
    lowered = samples.floats(2, 1001) > 0 if twist == "lowered" else None
    full, screened = both_heads(x, weight, k, (gain, eps, 1.0), bias, lowered)
    bar = (full if lowered is None else full.masked_fill(lowered, -torch.inf)).topk(k).values[:, -1:]
    kept = screened > -torch.inf
    assert kept[full >= bar].all()
    assert difference(screened[kept], full[kept], dtype) is None
    assert kept.float().mean() < 0.2


def test_the_worst_rounding_does_not_fool_it():
    """The columns' means are 0 and their spreads equal, so in the first rows a code's step is 1."""
    signs = torch.ones(256).index_fill(0, torch.arange(0, 256, 2), -1)
    weight = torch.stack((torch.full((256,), 0.99), torch.full((256,), 0.5), signs * 100))
    weight[:2, 0], weight[1, 1:5] = 31.5, 30.5  # the first is rounded down everywhere, and the second nowhere
    weight = torch.cat((weight[:2], -weight[:2], *[weight[2:], -weight[2:]] * 400)).to(TRITON_DEVICE)
    full, screened = both_heads(torch.ones(1, 256, device=TRITON_DEVICE), weight, 1)
    assert full.argmax() == screened.argmax() == 0
    assert screened.isfinite().sum() == 2


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, in the interpreter
@pytest.mark.parametrize("poison", [torch.nan, torch.inf, 1e30])
def test_a_wild_weight_hides_no_logit(poison):
    samples = Samples(TRITON_DEVICE, torch.float32, "dense")
    x, weight = samples.floats(1, 16), samples.floats(40, 16)
    weight[:, 3], weight[1, 3] = 0, poison
    full, screened = both_heads(x, weight, 1)
    torch.testing.assert_close(screened.topk(1).values, full.topk(1).values, equal_nan=True)
