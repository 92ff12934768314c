"""The contenders of a race, and the unquantised weights that some of them read."""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, PreTrainedConfig

Scenario = dict[str, Any]


class Worker:
    """A script in a process of its own, which answers each scenario with a rate, and perhaps notes on that run."""

    def __init__(self, python: str, script: str, *arguments: object) -> None:
        command = [python, str(Path(__file__).with_name(script)), *map(str, arguments)]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self.notes: dict[str, Any] = {}

    def rate(self, scenario: Scenario) -> float:
        print(json.dumps(scenario), file=self._process.stdin, flush=True)
        for line in self._process.stdout:
            if line.startswith("rate "):
                rate, _, notes = line.removeprefix("rate ").partition(" ")
                self.notes = json.loads(notes or "{}")
                return float(rate)
        raise RuntimeError(f"This stopped: {' '.join(self._process.args)}")

    def close(self) -> None:
        self._process.communicate()


class Transformers(Worker):
    def __init__(self, kind: str, folder: Path, python: str = sys.executable, device: str = "cpu") -> None:
        super().__init__(python, "contender.py", kind, folder, device)


class LlamaCpp:
    """Its benchmarks neither sample nor stream, and leave the prompt out of a decode rate."""

    def __init__(self, programs: Path, model: Path) -> None:
        self._programs, self._common = programs, ["-m", str(model), "-t", str(torch.get_num_threads())]

    def rate(self, scenario: Scenario) -> float:
        batch, prompt, new = scenario["batch"], scenario["prompt"], scenario["new"]
        if batch > 1:
            sizes = ["-npl", batch, "-npp", prompt, "-ntg", new, "-c", 2048]
            output = self._run("llama-batched-bench", *sizes, "--output-format", "jsonl")
            return json.loads(next(line for line in output.splitlines() if line.startswith("{")))["speed_tg"]
        sizes = ["-p", prompt, "-n", 0, "--no-warmup"] if new == 1 else ["-p", 0, "-n", new, "-d", prompt]
        return json.loads(self._run("llama-bench", *sizes, "-r", 1, "-o", "json"))[0]["avg_ts"]

    def close(self) -> None:
        """Each run was a process of its own."""

    def _run(self, program: str, *arguments: object) -> str:
        command = [str(self._programs / program), *self._common, *map(str, arguments)]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


class IkLlamaCpp(LlamaCpp):
    """With its weights repacked at run time and without; the better counts."""

    def rate(self, scenario: Scenario) -> float:
        batch, prompt, new = scenario["batch"], scenario["prompt"], scenario["new"]
        if batch > 1:
            output = self._run("llama-batched-bench", "-npl", batch, "-npp", prompt, "-ntg", new, "-c", 2048, "-rtr")
            return float([line for line in output.splitlines() if line.startswith("|")][-1].split("|")[8])
        sizes = ["-p", prompt] if new == 1 else ["-p", 0, "-gp", f"{prompt},{new}"]
        runs = (self._run("llama-bench", *sizes, "-n", 0, "-r", 1, "-rtr", on, "-o", "json") for on in (0, 1))
        return max(json.loads(output[output.index("[\n") :])[0]["avg_ts"] for output in runs)


def write_unquantised(config: PreTrainedConfig, folder: Path) -> None:
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
