"""What only several builds side by side can show."""

import pytest
import torch

from accelerate_awq.custom_ops.ops import OPS
from accelerate_awq.custom_ops.ops.samples import Samples
from accelerate_awq.custom_ops.runtime.tensor_trees import tensors_in
from arm.bindings import BINDINGS, library
from arm.emulator import BUILDS, CPUS
from support.op_cases import DTYPES, example


def test_every_op_with_a_native_kernel_is_emulated(x86):
    assert set(BINDINGS) == {op for op in OPS if hasattr(x86, op)}, "add the op to bindings.py and driver.cpp here"


@pytest.mark.parametrize(("isa", "compiler"), [build for build in BUILDS if build[0] != "portable"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("group", [20, 64, 128, 200, 512])
def test_the_integer_product_has_the_bits_of_x86(x86, isa, compiler, dtype, group):
    for rows in (1, 2, 3, 4, 7, 35):
        arguments = Samples("cpu", dtype, "panels", seed=rows).awq_matmul(rows, 3 * group, 200, group)
        assert torch.equal(library(isa, compiler).awq_matmul.default(*arguments), x86.awq_matmul(*arguments))


def test_the_float_product_does_not_pass_for_the_integer_one(x86):
    arguments = Samples("cpu", torch.float16, "panels").awq_matmul(1, 384, 200, 128)
    assert not torch.equal(library("portable", "gcc").awq_matmul.default(*arguments), x86.awq_matmul(*arguments))


@pytest.mark.parametrize("isa", CPUS)
@pytest.mark.parametrize("op", BINDINGS)
def test_gcc_and_clang_give_the_same_bits(isa, op):
    """They would not, if it were left to them which products to fuse with a sum."""
    for dtype in DTYPES:
        outcomes = []
        for compiler in ("gcc", "clang"):
            arguments = example(op, "cpu", "panels", dtype)
            results = getattr(library(isa, compiler), op).default(*arguments)
            outcomes.append(tensors_in((results, arguments)))
        torch.testing.assert_close(*outcomes, rtol=0, atol=0)
