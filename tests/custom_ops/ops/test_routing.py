"""The native router and the sum of experts, beyond their examples."""

import pytest
import torch

from accelerate_awq.custom_ops.ops import OPS
from accelerate_awq.custom_ops.ops.samples import Samples
from accelerate_awq.custom_ops.runtime.tensor_trees import difference
from support.kernel_builds import NATIVE, kernel
from support.op_cases import DTYPES


@pytest.mark.parametrize("build", NATIVE)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("op", "sizes"),
    [
        ("top_experts", (70, 128, 8, True, True)),
        ("top_experts", (3, 5, 5, True, False)),
        ("top_experts", (3, 33, 1, False, False)),
        ("mix_experts", (70, 8, 250)),
        ("mix_experts", (1, 1, 3)),
    ],
)
def test_kernel_matches_reference(build, dtype, op, sizes):
    arguments = OPS[op].make_inputs(Samples("cpu", dtype, "panels"), *sizes)
    assert difference(kernel(build, op)(*arguments), OPS[op].reference(*arguments), dtype) is None


@pytest.mark.parametrize("build", NATIVE)
@pytest.mark.parametrize("softmax", [False, True])
def test_ties_go_to_the_first_expert_and_nan_reaches_the_result(build, softmax):
    scores = torch.tensor([[0, 1, -torch.inf, 1, 1], [0, 1, 2, torch.nan, 3]])
    shares, chosen = kernel(build, "top_experts")(scores, 2, softmax, True)
    assert (shares[0].tolist(), chosen[0].tolist()) == ([0.5, 0.5], [1, 3])
    assert shares[1].isnan().all()
    assert len(set(chosen[1].tolist()) & set(range(5))) == 2
