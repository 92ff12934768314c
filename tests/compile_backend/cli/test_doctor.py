import json
from dataclasses import replace

import pytest
import torch

from accelerate_awq.custom_ops.devices import Kernel
from accelerate_awq.custom_ops.devices.cpu import CPU
from accelerate_awq.doctor import speed
from accelerate_awq.doctor.device import check_models
from support.devices import registered
from support.processes import run_command


@pytest.fixture(autouse=True)
def few_rows(monkeypatch):
    monkeypatch.setattr(speed, "ROW_COUNTS", (1, 4))


def test_it_checks_every_op_and_times_the_matmul(capsys):
    assert run_command("doctor", "--json", "--device", "cpu") == 0
    report = json.loads(capsys.readouterr().out)
    assert report["passed"]
    assert {check["name"].split()[0] for check in report["checks"]} == {*CPU.kernels.by_op, "kernels:", "generate"}
    assert {"torch", "transformers", "triton"} <= report["versions"].keys()
    assert report["matmul"]["timings"][1]["microseconds"].keys() == {"ours", "bfloat16", "float32", "tinygemm"}


def test_a_wrong_kernel_fails_it(capsys, monkeypatch):
    monkeypatch.setattr("accelerate_awq.cli.checkup.check_models", lambda where: [])
    wrong = replace(CPU.kernels, by_op={"rms_norm": Kernel(lambda x, *_: x)})
    with registered(replace(CPU, load_kernels=lambda: wrong)):
        assert run_command("doctor", "--device", "cpu") == 1
    assert "FAILED  rms_norm" in capsys.readouterr().out


def test_a_sampler_that_is_wrong_only_in_generate_fails_it():
    def second_best(logits, *_):
        return logits.topk(2).indices[:, 1]

    wrong = replace(CPU.kernels, by_op=CPU.kernels.by_op | {"sample": Kernel(second_best)})
    with registered(replace(CPU, load_kernels=lambda: wrong)):
        check = next(check_models(torch.device("cpu")))
    assert "a batch of 1 chose a token outside the top 1" in check.problem
