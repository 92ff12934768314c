"""Choosing, remembering and checking a kernel's configuration, with a made-up kernel."""

from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import pytest
import torch

from accelerate_awq import explain
from accelerate_awq.custom_ops.device_registry import TuningLog
from accelerate_awq.custom_ops.devices import Device, Kernel, Kernels
from accelerate_awq.custom_ops.devices.cpu import CPU
from accelerate_awq.custom_ops.ops import OPS
from accelerate_awq.custom_ops.runtime import fallback_log
from accelerate_awq.custom_ops.runtime.notices import FallbackWarning
from accelerate_awq.custom_ops.tuning import faults, tuner
from support.devices import registered
from support.op_cases import example

TIMES = {"slow": 3.0, "quick": 1.0, "as quick": 0.99, "wrong": 0.1, "unbuildable": 0.1, "reference": 2.0}
COMPILER = tuner.Compiler("1")
ARGUMENTS = example("awq_matmul", "cpu", "rows")


class Matmuls(tuner.TunableKernel):
    def __init__(self, *configs):
        super().__init__("awq_matmul")
        self.configs, self.ran = configs, []

    def accepts(self, args):
        return True

    def shape(self, args):
        return args[0].shape[-1], args[-1]

    def probe(self, args):
        return torch.linspace(-1, 1, args[0].shape[-1], dtype=args[0].dtype)[None], *args[1:]

    def candidates(self, args, chip):
        return self.configs

    def run(self, config, chip, args):
        self.ran.append(config)
        if config == "unbuildable":
            raise RuntimeError("out of shared memory")
        if config == "hungry":
            raise torch.OutOfMemoryError("CUDA out of memory")
        return OPS["awq_matmul"].reference(*args) * {"wrong": 1.05, "in TF32": 1 + 2**-11}.get(config, 1)

    def may_win(self, config, chip, args):
        return config != "spare"


@pytest.fixture(autouse=True)
def timed(tmp_path, monkeypatch):
    """The configurations that were timed, on a clock that reads `TIMES`."""
    configs = []
    monkeypatch.setenv("ACCELERATE_AWQ_CACHE", str(tmp_path))
    monkeypatch.setattr(tuner, "may_measure", lambda device: True)
    monkeypatch.setattr(tuner, "seconds", lambda call, args: configs.append(call.args[0]) or TIMES[call.args[0]])
    return configs


def used(*configs, version="1"):
    """What a new process would run."""
    tunable, tuning_log = Matmuls(*configs), TuningLog()
    kernel = tuner.TunedKernel(tunable, tuning_log, tuner.Compiler(version))
    for _ in range(2):
        assert torch.equal(kernel(*ARGUMENTS), OPS["awq_matmul"].reference(*ARGUMENTS))
    [choice] = tuning_log.choices.values()
    return choice, tunable.ran


def test_the_clearly_fastest_is_chosen_and_a_later_process_only_checks_it(timed):
    assert used("slow", "quick", "as quick")[0] == "quick"
    assert used("slow", "quick", "as quick") == ("quick", ["quick"] * 3)  # one check and two calls
    assert timed == ["slow", "quick", "as quick"]


def test_all_that_may_win_are_built_together_before_any_is_checked():
    tunable = Matmuls("slow", "quick", "spare")

    @contextmanager
    def building_together():
        yield
        tunable.ran.append("built")

    tuner.TunedKernel(tunable, TuningLog(), replace(COMPILER, building_together=building_together))(*ARGUMENTS)
    assert tunable.ran[:5] == ["slow", "quick", "built", "slow", "quick"]


@pytest.mark.parametrize(("config", "pays"), [("quick", True), ("slow", False)])
def test_a_kernel_that_may_lose_to_its_reference_says_whether_it_has(config, pays):
    kernel = tuner.TunedKernel(Matmuls(config, tuner.REFERENCE), tuning_log := TuningLog(), COMPILER)
    assert kernel.pays(*ARGUMENTS) == pays
    assert torch.equal(kernel(*ARGUMENTS), OPS["awq_matmul"].reference(*ARGUMENTS))
    assert fallback_log.reasons(tuning_log) == []


def test_a_stale_or_damaged_entry_is_measured_again(timed, tmp_path):
    used("slow", "quick")
    [entry] = (tmp_path / "tuning").iterdir()
    entry.write_bytes(b"\xff")
    assert used("slow", "quick")[0] == used("slow", "quick", version="2")[0] == "quick"
    assert len(timed) == 6


def test_a_cache_that_cannot_be_written_is_survived(tmp_path):
    (tmp_path / "tuning").write_text("a file where the folder should be")
    assert used("slow", "quick")[0] == "quick"


@pytest.mark.parametrize(("bad", "why"), [("wrong", "is off by"), ("unbuildable", "out of shared memory")])
def test_a_bad_configuration_is_never_used(timed, bad, why):
    with pytest.warns(FallbackWarning, match=f"runs as slow, because {bad} .*{why}"):
        assert used(bad, "slow")[0] == "slow"
    with pytest.warns(FallbackWarning, match="runs as its reference"):
        assert used(bad)[0] == "reference"
    assert bad not in timed


def test_a_configuration_that_cannot_win_is_built_only_as_a_last_resort(timed):
    assert "spare" not in used("slow", "quick", "spare")[1]
    with pytest.warns(FallbackWarning, match="runs as spare"):
        assert used("wrong", "spare")[0] == "spare"


def test_shapes_that_only_pass_build_nothing():
    kernel = tuner.TunedKernel(tunable := Matmuls("slow", "quick"), TuningLog(), COMPILER)
    with tuner.passing_shapes():
        assert torch.equal(kernel(*ARGUMENTS), OPS["awq_matmul"].reference(*ARGUMENTS))
    assert tunable.ran == []
    kernel(*ARGUMENTS)
    assert tunable.ran[-1] == "quick"


def test_a_lack_of_memory_is_not_held_against_a_kernel():
    kernel = tuner.TunedKernel(tunable := Matmuls("hungry"), tuning_log := TuningLog(), COMPILER)
    with pytest.raises(torch.OutOfMemoryError):
        kernel(*ARGUMENTS)
    tunable.configs = ["quick"]
    kernel(*ARGUMENTS)
    assert ([*tuning_log.choices.values()], fallback_log.reasons(tuning_log)) == (["quick"], [])


def test_a_timing_that_fails_leaves_the_default(monkeypatch):
    monkeypatch.setattr(tuner, "seconds", mock.Mock(side_effect=RuntimeError("capture failed")))
    with pytest.warns(FallbackWarning, match="not tuned, because timing it failed"):
        assert used("slow", "quick")[0] == "slow"


def test_float32_is_checked_as_coarsely_as_torch_is_allowed_to_multiply():
    kernel = tuner.TunedKernel(Matmuls(), TuningLog(), COMPILER)
    expected = kernel.expected(ARGUMENTS)
    assert "off by" in kernel.problem_with("in TF32", ARGUMENTS, expected)
    torch.set_float32_matmul_precision("high")
    try:
        assert kernel.problem_with("in TF32", ARGUMENTS, expected) is None
        assert "off by" in kernel.problem_with("wrong", ARGUMENTS, expected)
    finally:
        torch.set_float32_matmul_precision("highest")


def test_a_wrong_kernel_warns_once_and_the_answer_is_still_right(qwen):
    tuning_log = TuningLog()
    kernels = Kernels(
        "wrong", {"awq_matmul": Kernel(tuner.TunedKernel(Matmuls("wrong"), tuning_log, COMPILER))}, tuning_log
    )
    with registered(Device("faulty", CPU.claims, load_kernels=lambda: kernels)):
        model = qwen.load()
        with pytest.warns(FallbackWarning) as warnings:
            assert qwen.continues(model)
        assert len(warnings) == 1
        assert qwen.error(model) < 2e-3
        assert "runs as its reference, because wrong is off by" in explain(model)


def test_nothing_is_built_inside_a_capture(monkeypatch):
    tunable = Matmuls("quick")
    monkeypatch.setattr(tuner, "is_capturing", lambda device: True)
    with pytest.warns(FallbackWarning, match="inside a graph capture"):
        assert torch.equal(
            tuner.TunedKernel(tunable, TuningLog(), COMPILER)(*ARGUMENTS), OPS["awq_matmul"].reference(*ARGUMENTS)
        )
    assert tunable.ran == []


def test_a_device_fault_raises_and_names_the_switch(monkeypatch):
    def broken(device):
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    monkeypatch.setattr(faults, "synchronize", broken)
    with pytest.raises(faults.DeviceFault, match=r"illegal memory access.*ACCELERATE_AWQ_DISABLE_KERNELS=awq_matmul"):
        used("unbuildable", "slow")


def test_the_switch_turns_a_kernel_off(qwen, monkeypatch):
    monkeypatch.delenv("ACCELERATE_AWQ_CACHE")
    monkeypatch.setenv("ACCELERATE_AWQ_DISABLE_KERNELS", "norm_gated, rotary")
    with registered(replace(CPU)) as device:
        model = qwen.load()
        assert qwen.continues(model)
        assert not {"norm_gated", "rotary"} & device.kernels.by_op.keys()
        assert "turns off norm_gated, rotary" in explain(model)
    monkeypatch.setenv("ACCELERATE_AWQ_DISABLE_KERNELS", "gemm")
    with pytest.raises(ValueError, match=r"'gemm'\. Choose from all, add_lora, awq_matmul"):
        replace(CPU).kernels  # noqa: B018
