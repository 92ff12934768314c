"""What `doctor` runs and prints."""

import json
import sys
from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

import torch
import typer

from accelerate_awq.custom_ops.cpu.thread_count import limit_threads
from accelerate_awq.custom_ops.devices import device_for
from accelerate_awq.custom_ops.runtime.chips import Chip, chip_of, processor_name
from accelerate_awq.doctor.device import check_kernels, check_models
from accelerate_awq.doctor.findings import Check, versions
from accelerate_awq.doctor.speed import matmul_shape, time_matmuls


class _Report:
    """Printed as it grows, so that a crash leaves something to send in. With JSON at the end, that goes to stderr."""

    def __init__(self, as_json: bool) -> None:
        self.as_json = as_json
        self.data: dict[str, Any] = {"versions": versions(), "checks": []}
        for name, version in self.data["versions"].items():
            self.say(f"{name:<16}{version}")

    def say(self, line: str) -> None:
        print(line, file=sys.stderr if self.as_json else sys.stdout, flush=True)

    def describe(self, **device: Any) -> None:
        self.data["device"] = device
        self.say(f"{'device':<16}{', '.join(map(str, device.values()))}\n")

    def add(self, checks: Iterable[Check]) -> None:
        for check in checks:
            self.data["checks"].append(asdict(check))
            self.say(f"{'FAILED' if check.problem else 'ok':<8}{check.name}")
            if check.figures:
                self.say(_RESOURCES.format(**check.figures))
            if "trips" in check.figures:
                self.say(_LOOP.format(**check.figures))
            if instruction := check.figures.get("integer_matrix_instruction"):
                self.say(f"{'':<10}integer matrix instruction: {instruction}")
            if check.problem:
                self.say(f"{'':<10}{check.problem}")

    def finish(self) -> None:
        failures = sum(check["problem"] is not None for check in self.data["checks"])
        self.say(f"\n{failures or 'None'} of {len(self.data['checks'])} checks failed.")
        if self.as_json:
            print(json.dumps(self.data | {"passed": not failures}, indent=1))
        raise typer.Exit(1 if failures else 0)


_RESOURCES = " " * 10 + "{kernel}: {registers} registers, {spilled_bytes} bytes spilled, {shared_bytes} shared"
_LOOP = (
    " " * 10 + "inner loop: {instructions_per_weight} instructions for a weight, {loads_in_flight} loads in flight, "
    "trips to memory in a row: {trips}"
)


def for_target(chip: Chip, as_json: bool) -> None:
    try:
        from accelerate_awq.doctor.target import check_target
    except ImportError as error:
        raise ImportError(f"--target needs Triton ({error}). Install it with `pip install triton`.") from error
    report = _Report(as_json)
    report.describe(target=chip.target, name=chip.name, note="compiled only")
    report.add(check_target(chip))
    report.finish()


def for_device(where: torch.device, as_json: bool) -> None:
    report = _Report(as_json)
    if where.type == "cpu":
        limit_threads()
        report.describe(kind="CPU", name=processor_name(), threads=f"{torch.get_num_threads()} threads")
    else:
        report.describe(kind=device_for(where).name, name=chip_of(where).name, target=chip_of(where).target)
    report.add(check_kernels(where))
    report.add(check_models(where))

    inputs, outputs = matmul_shape(where)
    report.data["matmul"] = {"inputs": inputs, "outputs": outputs, "timings": []}
    report.say(f"\nA matmul from {inputs} to {outputs} features, in microseconds:")
    for timing in time_matmuls(where):
        cells = {"rows": timing["rows"], **timing["microseconds"], "our GB/s": timing["gb_per_s"]}
        if not report.data["matmul"]["timings"]:
            report.say("".join(f"{name:>12}" for name in cells))
        report.data["matmul"]["timings"].append(timing)
        report.say("".join(f"{cell:>12}" for cell in cells.values()))
    report.finish()
