"""What Triton's compiler makes of each kernel, run by an emulator and compared with the reference."""

import json

import pytest

from support.kernel_names import kernel_names
from support.processes import run_python

pytest.importorskip("triton.backends.nvidia.compiler")

DTYPES = ["float16", "bfloat16"]


@pytest.fixture(scope="module", params=["sm_75", "sm_90"])
def target(request):
    return request.param, json.loads(run_python("-m", "support.ptx", request.param, ",".join(DTYPES)).stdout)


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_kernel_matches_its_reference(target, dtype):
    name, runs = target[0], target[1][dtype]["runs"]
    assert {call: run["problem"] for call, run in runs.items() if run["problem"]} == {}
    unused = set() if name == "sm_90" else {"group_kernel", "round_kernel"}  # both serve only matrix units
    assert {kernel for run in runs.values() for kernel in run["kernels"]} == kernel_names() - unused
    matrix = {instruction for run in runs.values() for instruction in run["matrix"]}
    assert matrix == ({"mma", "wgmma"} if name == "sm_90" else set())
    integer = [run["matrix"] for call, run in runs.items() if call.startswith("int8")]
    assert integer == ([["wgmma"], ["mma"]] if name == "sm_90" else [])


@pytest.mark.parametrize(
    ("damage", "problem"),
    [
        ("subnormals are flushed", "is off by"),
        ("a shuffle takes the wrong lane", "is off by"),
        ("a store has no mask", "outside the kernel's global memory"),
        ("a load is misaligned", "misaligned"),
    ],
)
def test_damaged_ptx_is_caught(target, damage, problem):
    assert all(problem in target[1][dtype]["damaged"][damage] for dtype in DTYPES)


def test_a_kernel_that_overlaps_must_wait_before_it_reads(target):
    problem = target[1]["float16"]["damaged"]["an overlapping kernel does not wait"]
    assert "before the wait" in problem if target[0] == "sm_90" else problem is None
