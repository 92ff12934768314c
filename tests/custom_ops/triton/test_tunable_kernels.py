"""What is particular to the Triton kernels. test_kernels.py compares each configuration with the reference."""

from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch._subclasses import FakeTensorMode

triton = pytest.importorskip("triton")

from accelerate_awq.custom_ops import ops  # noqa: E402
from accelerate_awq.custom_ops.ops.samples import Heads, Samples  # noqa: E402
from accelerate_awq.custom_ops.runtime.chips import TARGETS, chip_of  # noqa: E402
from accelerate_awq.custom_ops.runtime.tensor_trees import map_tensors, tensors_in  # noqa: E402
from accelerate_awq.custom_ops.triton import launching  # noqa: E402
from accelerate_awq.custom_ops.triton.attention import Tiling  # noqa: E402
from accelerate_awq.custom_ops.triton.norm import norm_kernel  # noqa: E402
from accelerate_awq.custom_ops.triton.tunable_kernels import TUNABLE_KERNELS  # noqa: E402
from support.devices import TRITON_DEVICE, checking_bounds  # noqa: E402
from support.op_cases import example  # noqa: E402


def test_every_op_of_a_decoder_layer_has_a_kernel():
    # On a GPU, Inductor fuses what these do.
    only_in_direct_graphs = {"rotary_angles", "pointwise", "ordered_sum", "mix_experts"}
    assert set(TUNABLE_KERNELS) == set(ops.OPS) - only_in_direct_graphs


@pytest.mark.parametrize(
    "op", [op for op in TUNABLE_KERNELS if op != "checksum"]
)  # it is in no step, and needs addresses
def test_no_body_reads_a_value_on_the_host(op):
    """Fake tensors have no values, so a host read or a shape that depends on values raises."""
    arguments, launches = example(op, "cpu", "rows", torch.float16), []
    with FakeTensorMode(), launching.diverting(lambda *launch: launches.append(launch)):
        fakes = map_tensors(lambda t: torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device="meta"), arguments)
        promised = tensors_in(getattr(ops, op)(*fakes))
        for chip in TARGETS.values():
            for config in TUNABLE_KERNELS[op].candidates(fakes, chip):
                made = tensors_in(TUNABLE_KERNELS[op].run(config, chip, fakes))
                assert [(t.shape, t.stride(), t.dtype) for t in made] == [
                    (t.shape, t.stride(), t.dtype) for t in promised
                ]
    assert len(launches) >= len(TARGETS)


@pytest.mark.parametrize(
    ("rows", "kinds"),
    [
        (1, ["warp", "warp", "gemv", "gemv"]),
        (8, ["warp", "warp", "gemv", "dot"]),
        (64, ["warp group", "dot", "dequantize", "dot"]),
        (4096, ["dequantize"] * 4),
    ],
)
def test_the_default_kernel_follows_the_rows_and_the_chip(rows, kinds):
    arguments = Samples("meta", torch.float16, "rows").awq_matmul(rows, 4096, 4096, 128)
    defaults = [
        TUNABLE_KERNELS["awq_matmul"].candidates(arguments, TARGETS[target])[0]
        for target in ("sm_90", "sm_89", "sm_75", "gfx942")
    ]
    assert [tiling.kind for tiling in defaults] == kinds


def test_a_launch_happens_on_the_tensor_s_card(monkeypatch):
    events = []

    @contextmanager
    def make_current(device):
        events.append(device)
        yield
        events.append("restored")

    monkeypatch.setattr(torch, "get_device_module", lambda device: SimpleNamespace(device=make_current))
    tensor = SimpleNamespace(is_cpu=False, device=torch.device("cuda", 1))
    launching.launch({(1,): lambda *_: events.append("launched")}, (1,), tensor)
    assert events == [tensor.device, "launched", "restored"]


@pytest.mark.skipif(TRITON_DEVICE != "cpu", reason="needs Triton's interpreter")
def test_a_short_row_does_not_attend_for_as_long_as_the_longest():
    from triton.runtime.interpreter import InterpreterBuilder

    def tiles(*seq_lens):
        arguments = Samples("cpu", torch.float16, "rows").paged_attention([1, 1], seq_lens, Heads(2, 1, 16, 0))
        with mock.patch.object(InterpreterBuilder, "create_dot", autospec=True, side_effect=create_dot) as dots:
            TUNABLE_KERNELS["paged_attention"].run(Tiling(16, 64), chip_of(torch.device("cpu")), arguments)
        return dots.call_count // 2

    create_dot = InterpreterBuilder.create_dot
    assert (tiles(600, 600), tiles(600, 5)) == (20, 11)


@pytest.mark.skipif(TRITON_DEVICE != "cpu", reason="needs Triton's interpreter")
def test_the_bounds_check_catches_a_row_too_many():
    x, gain, out = torch.ones(4, 8), torch.ones(8), torch.ones(4, 8)
    with checking_bounds(), pytest.raises(Exception, match="reached outside"):
        norm_kernel[(4,)](x[:3], gain, None, out, 1e-5, 0.0, 8, 8, False)
