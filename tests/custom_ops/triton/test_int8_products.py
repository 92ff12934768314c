"""`activations="int8"` in the Triton kernels: their sums, and when the tuner takes them."""

from dataclasses import replace
from unittest import mock

import pytest
import torch

pytest.importorskip("triton")

from accelerate_awq import accelerate_awq, explain, quantize
from accelerate_awq.custom_ops.device_registry import references_only
from accelerate_awq.custom_ops.devices.gpu import CUDA, triton_kernels
from accelerate_awq.custom_ops.ops.samples import Samples
from accelerate_awq.custom_ops.runtime.chips import TARGETS, chip_of
from accelerate_awq.custom_ops.runtime.notices import FallbackWarning
from accelerate_awq.custom_ops.runtime.tensor_trees import difference, map_tensors
from accelerate_awq.custom_ops.triton import projection
from accelerate_awq.custom_ops.triton.tunable_kernels import TUNABLE_KERNELS
from accelerate_awq.custom_ops.tuning import tuner
from support.devices import TRITON_DEVICE, checking_bounds, registered
from support.kernel_builds import exact, on_cpu
from support.models import prompt, tiny, twin_of
from support.op_cases import among_nans

HERE = chip_of(torch.device(TRITON_DEVICE))
pytestmark = [
    pytest.mark.skipif(not HERE.has_matrix_units, reason="needs matrix units"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),  # the interpreter's, about rows that pad a tile
]


def samples(dtype=torch.float16, layout="rows-int8"):
    return Samples(TRITON_DEVICE, dtype, layout)


def int8_tilings(op, arguments, chip=HERE):
    return [tiling for tiling in TUNABLE_KERNELS[op].candidates(arguments, chip) if tiling.kind == "int8"]


def run(op, arguments, tiling):
    with checking_bounds():
        return on_cpu(TUNABLE_KERNELS[op].run(tiling, HERE, map_tensors(among_nans, arguments)))


@pytest.mark.parametrize(
    ("op", "dtype", "sizes", "options"),
    [
        ("awq_matmul", torch.float16, (130, 256, 256, 256), {}),
        ("awq_matmul", torch.float16, (17, 4224, 64, 128), {}),
        ("linear_residual", torch.bfloat16, (40, 288, 192, 96), {}),
        ("norm_linears", torch.float16, (20, 192, [128, 64, 64], 64), {"offset": 1.0}),
        ("norm_gated", torch.float16, (33, 256, [64, 64], 128), {"bias": False}),
        ("norm_gated", torch.float16, (20, 128, [192], 64), {"offset": None, "activation": "gelu"}),
    ],
)
def test_every_tiling_gives_the_product_of_the_rounded_inputs(op, dtype, sizes, options):
    arguments = getattr(samples(dtype), op)(*sizes, **options)
    tilings = int8_tilings(op, arguments)
    assert tilings
    expected = exact(op, TUNABLE_KERNELS[op].as_rounded_by(tilings[0], arguments))[0]
    for tiling in tilings:
        results = run(op, arguments, tiling)
        assert difference(results, expected, dtype) is None
        assert difference(results, exact(op, arguments)[0], torch.bfloat16) is None


def test_extreme_inputs_stay_in_their_own_row_and_block():
    x, qweight, scales, zeros, *_ = arguments = samples().awq_matmul(20, 256, 64, 128, bias=False)
    x[0] = 0
    x[1] = 300  # with codes of 15 and zeros of 0, the largest sum
    x[2, 0] = 60_000  # in a block that counts for nothing
    x[3, 200] = torch.nan
    x[4, 200] = torch.inf
    qweight[:, 0] = -1
    zeros[:, 0] = 0
    scales[0] = 0
    results, expected = (
        run("awq_matmul", arguments, int8_tilings("awq_matmul", arguments)[0]),
        exact("awq_matmul", arguments)[0],
    )
    assert not results[0].any()
    assert not results[3:5].isfinite().any()
    for row in (1, 2, 5):
        assert (results[row] - expected[row]).norm() < 0.02 * expected[row].norm()


def test_it_is_offered_only_if_asked_for_and_is_never_the_default():
    def offered(rows, target="sm_89", dtype=torch.float16, layout="rows-int8", outputs=4096):
        arguments = Samples("meta", dtype, layout).awq_matmul(rows, 4096, outputs, 128)
        assert TUNABLE_KERNELS["awq_matmul"].candidates(arguments, TARGETS[target])[0].kind != "int8"
        return bool(int8_tilings("awq_matmul", arguments, TARGETS[target]))

    assert [target for target in TARGETS if not (offered(17, target) and offered(4096, target))] == ["sm_75"]
    assert not offered(16)
    assert not offered(512, layout="rows")
    assert not offered(512, dtype=torch.float32)
    assert not offered(512, outputs=4000)


@pytest.fixture
def timed(monkeypatch, tmp_path):
    """Integer products win for the layers with 128 inputs, and lose for the others."""

    def seconds(call, args):
        return 1.0 if getattr(call.args[0], "kind", None) != "int8" else 0.5 if args[0].shape[-1] == 128 else 0.99

    monkeypatch.setenv("ACCELERATE_AWQ_CACHE", str(tmp_path))
    monkeypatch.setattr(tuner, "seconds", seconds)
    monkeypatch.setattr(tuner, "may_measure", lambda _: True)


def test_a_wrong_integer_kernel_is_not_used(timed):
    def with_wrong_scales(*arguments):
        codes, scales = round_inputs(*arguments)
        return codes, scales * 1.01

    round_inputs, arguments = projection.round_inputs, samples().awq_matmul(20, 128, 64, 128, bias=False)
    wrong = mock.patch.object(projection, "round_inputs", with_wrong_scales)
    with wrong, pytest.warns(FallbackWarning, match="because int8 .* is off by"):
        results = triton_kernels().by_op["awq_matmul"].run(*arguments)
    assert difference(on_cpu(results), exact("awq_matmul", arguments)[0], torch.float16) is None


@pytest.mark.skipif(TRITON_DEVICE != "cpu", reason="needs Triton's interpreter")
def test_a_model_rounds_where_that_wins_and_explain_says_where(timed):
    def projections():
        kernels = triton_kernels()
        names = ("awq_matmul", "norm_linears", "norm_gated", "linear_residual")
        return replace(kernels, by_op={name: kernels.by_op[name] for name in names})

    traits = {"uses_inductor": False, "captures_graphs": False, "transfers": None}
    with registered(replace(CUDA, claims=lambda _: True, load_kernels=projections, **traits)), torch.no_grad():
        model = quantize(tiny("llama", num_hidden_layers=1).half(), method="rtn")
        expected = twin_of(model).float()(prompt(20)).logits
        logits = accelerate_awq(model, activations="int8", mode="eager")(prompt(20)).logits
        with references_only():  # for the steps that it tries
            [line] = [line for line in explain(model).splitlines() if line.startswith("activations")]
    assert 0.004 < (logits - expected).norm() / expected.norm() < 0.05
    assert "in 3 of 4 shapes" in line
    assert "awq_matmul (128 to 192, group 64, rows to 32, float16)" in line
    assert "192 to 128" not in line
