"""The kernels that stand for torch's own functions: as accurate, and with the same bits for a row in any company."""

import pytest
import torch

from accelerate_awq.custom_ops import ops
from accelerate_awq.custom_ops.cpu.build import supported_isas
from accelerate_awq.custom_ops.devices.cpu import native_kernels
from accelerate_awq.custom_ops.ops import OPS
from accelerate_awq.custom_ops.ops.pointwise import FUNCTIONS
from accelerate_awq.custom_ops.ops.samples import Samples
from accelerate_awq.custom_ops.runtime.tensor_trees import difference
from support.op_cases import DTYPES, among_nans

NATIVE = supported_isas()


def assert_right_and_invariant(isa, op, x, *rest):
    run = native_kernels(isa).by_op[op].run
    together = run(among_nans(x), *rest)
    assert difference(together, OPS[op].reference(x, *rest), x.dtype) is None
    assert torch.equal(together, torch.cat([run(row, *rest) for row in x.split(1)]))


@pytest.mark.parametrize("isa", NATIVE)
@pytest.mark.parametrize("function", FUNCTIONS)
def test_a_pointwise_function_is_accurate_over_its_whole_range(isa, function):
    sizes = torch.cat((torch.logspace(-12, 12, 2000), torch.linspace(0, 20, 2000)))
    x = torch.cat((sizes, -sizes, torch.tensor([torch.nan])))
    actual, expected = native_kernels(isa).by_op["pointwise"].run(x, function), FUNCTIONS[function](x.double())
    absolute = 5e-7 if function.startswith("gelu") else 1e-25
    torch.testing.assert_close(actual, expected.float(), rtol=2e-6, atol=absolute, equal_nan=True)


@pytest.mark.parametrize("isa", NATIVE)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_pointwise_function_gives_a_row_the_same_bits_alone(isa, dtype):
    for function in FUNCTIONS:
        for width in (1, 75):
            assert_right_and_invariant(isa, "pointwise", *Samples("cpu", dtype, "rows").pointwise(20, width, function))


@pytest.mark.parametrize("isa", NATIVE)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_sum_gives_a_row_the_same_bits_alone(isa, dtype):
    for shape, dim in (((20, 3), 1), ((20, 2, 75), -1), ((20, 8, 75), 1), ((20, 40, 1), -2)):
        for mean in (False, True):
            assert_right_and_invariant(isa, "ordered_sum", *Samples("cpu", dtype, "rows").ordered_sum(shape, dim, mean))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_router_and_its_experts_give_a_row_the_same_bits_alone_as_in_a_long_prompt(dtype):
    samples = Samples("cpu", dtype, "panels")
    x, chosen, *rest = samples.expert_matmul(200, 128, 72, 64)
    alone = [ops.expert_matmul(*pair, *rest) for pair in zip(x.split(1), chosen.split(1), strict=True)]
    assert torch.equal(ops.expert_matmul(x, chosen, *rest), torch.cat(alone))

    x, *rest = Samples("cpu", dtype, "dense").norm_linears(200, 2048, [128, 1], 0, offset=None)
    alone = [ops.norm_linears(row, *rest)[0] for row in x.split(1)]
    assert torch.equal(ops.norm_linears(x, *rest)[0], torch.cat(alone))


def test_an_unknown_function_and_a_missing_dimension_are_refused():
    with pytest.raises(RuntimeError, match="no pointwise function mish"):
        ops.pointwise(torch.ones(2), "mish")
    with pytest.raises(IndexError, match="Dimension out of range"):
        ops.ordered_sum(torch.ones(2), 1, False, False)
