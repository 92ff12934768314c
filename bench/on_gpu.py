"""Check and measure a GPU, offline. Each stage is a process that stops within 8 minutes, and saves as it goes.

The folder of results gets results.json, chart.png, each stage's log, and a profile of the kernels in a token.
"""

import argparse
import contextlib
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SECONDS = 470
SHAPES = {"0.5b": "qwen2.5-0.5b", "7b": "qwen2.5-7b"}
PEERS = {"compiled": "16-bit, compiled", "tinygemm": "tinygemm int4, compiled", "eager": "16-bit, eager"}
RACES = {
    "batch-1": [{"batch": 1, "prompt": 4, "new": 128}],
    "batch-64": [{"batch": 64, "prompt": 4, "new": 128}],
    "prefill": [{"batch": 1, "prompt": length, "new": 1} for length in (32, 128, 512, 4096)],
    "batch-4": [{"batch": 4, "prompt": 4, "new": 128}],
}
STAGES = ["doctor", "tests", "0.5b-batch-1", "profile", "7b-batch-1"]
STAGES += [f"{shape}-{race}" for race in list(RACES)[1:] for shape in SHAPES] + ["kernel-tests"]
REHEARSED = ["doctor", "tests", "0.5b-batch-4", "profile", "0.5b-prefill"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=f"by default all, in order: {' '.join(STAGES)}")
    parser.add_argument("--out", type=Path, default=Path("gpu-results"), metavar="FOLDER")
    parser.add_argument("--rehearse", action="store_true", help="each kind of stage, on a tiny shape on the CPU")
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if unknown := set(args.stages) - set(STAGES):
        parser.error(f"There is no stage {min(unknown)}. Choose from {', '.join(STAGES)}.")
    out = args.out.resolve()
    if args.inside:
        return measure(args.stages[0], out, args.rehearse)

    import torch

    if not (args.rehearse or torch.cuda.is_available()):
        parser.error("torch finds no CUDA or ROCm device. Install its build for your card, or pass --rehearse.")
    if args.rehearse:
        os.environ["OMP_NUM_THREADS"] = "1"  # on tiny shapes, threads only wait for each other
    out.mkdir(parents=True, exist_ok=True)
    device = "CPU, rehearsal" if args.rehearse else torch.cuda.get_device_name()
    file, has_failed = out / "results.json", False
    results = json.loads(file.read_text()) if file.exists() else {"device": device, "stages": {}}
    if results["device"] != device:
        parser.error(f"{out} has the results of {results['device']}. Name another folder with --out.")
    for stage in args.stages or (REHEARSED if args.rehearse else STAGES):
        results["stages"][stage] = found = run_stage(stage, command_for(stage, out, args.rehearse), out)
        found["torch"], has_failed = torch.__version__, has_failed or found["status"] != "passed"
        file.write_text(json.dumps(results, indent=1))
        print(
            f"{stage:<16}{found['status']} in {found['seconds']} s", *map(describe, found["rows"]), sep="\n", flush=True
        )
        draw(results, out / "chart.png")
    print(f"The results are in {out}.")
    return int(has_failed)


def command_for(stage: str, out: Path, rehearses: bool) -> list[str]:
    pytest = ["-m", "pytest", "-v", "-p", "no:cacheprovider"]
    commands = {
        "doctor": ["-m", "accelerate_awq", "doctor", "--json"],
        "tests": [*pytest, "tests/gpu/test_on_a_card.py"],
        "kernel-tests": [*pytest, *(f"tests/custom_ops/test_{name}.py" for name in ("kernels", "triton", "recurrent"))],
    }
    own = [str(Path(__file__).resolve()), "--inside", stage, "--out", str(out), *["--rehearse"] * rehearses]
    return [sys.executable, *commands.get(stage, own)]


def run_stage(stage: str, command: list[str], out: Path) -> dict:
    """A stage leaves its rows in a file of its own, which is read however it has ended."""
    (rows := out / f"{stage}.jsonl").write_text("")
    start = time.perf_counter()
    with (out / f"{stage}.log").open("w") as log, tempfile.TemporaryDirectory() as scratch:
        environment = os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1", "BENCH_SCRATCH": scratch}
        child = subprocess.Popen(command, cwd=ROOT, env=environment, stdout=log, stderr=log, start_new_session=True)
        try:
            status = f"failed with {child.returncode}, see {stage}.log," if child.wait(SECONDS) else "passed"
        except subprocess.TimeoutExpired:
            status = "ran out of time"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
    found = [json.loads(line) for line in rows.read_text().splitlines()]
    rows.unlink()
    return {"status": status, "seconds": round(time.perf_counter() - start), "rows": found}


def measure(stage: str, out: Path, rehearses: bool) -> int:
    """Ours stays loaded, and alternates with one peer at a time, so that a 7B race fits in 24 GB."""
    from peers import Transformers
    from profile_step import profile

    from accelerate_awq.benchmark.shapes import shape_config, write_checkpoint

    size, _, race = ("0.5b" if stage == "profile" else stage).partition("-")
    config, device, folder = (
        shape_config(SHAPES[size]),
        "cpu" if rehearses else "cuda",
        Path(os.environ["BENCH_SCRATCH"]),
    )
    if rehearses:
        tiny = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2, "vocab_size": 1024}
        config.update(tiny | {"num_hidden_layers": 1, "layer_types": ["full_attention"]})
    write_checkpoint(config, folder)
    if stage == "profile":
        (out / "profile.txt").write_text(profile(folder, device, 4, 32, out / "profile.trace.json"))
        return 0

    ours, has_failed = Transformers("ours", folder, device=device), False
    for kind in PEERS:
        peer = Transformers(kind, folder, device=device)
        for scenario in RACES[race][: 2 if rehearses else None]:
            name = f"{scenario['prompt']} tokens" if race == "prefill" else f"batch {scenario['batch']}"
            row = {"shape": size, "phase": "prefill" if race == "prefill" else "decode", "case": name, "peer": kind}
            rates: dict[str, list[float]] = {"ours": [], "theirs": []}
            for _ in range(8):  # in the first three, graphs are compiled, recorded and checked
                rates["ours"].append(ours.rate(scenario))
                with contextlib.suppress(RuntimeError, OSError):  # as when it does not fit; the log says why
                    rates["theirs"].append(peer.rate(scenario))
            has_failed |= len(rates["theirs"]) < 8
            with (out / f"{stage}.jsonl").open("a") as file:
                print(json.dumps(row | {side: found[3:] for side, found in rates.items()}), file=file)
        peer.close()
    ours.close()
    return int(has_failed)


def describe(row: dict) -> str:
    line = f"  {row['case']:<12}{statistics.median(row['ours']):9.0f} tokens/s; {PEERS[row['peer']]}"
    if not (ratios := sorted(a / b for a, b in zip(row["ours"], row["theirs"], strict=False))):
        return f"{line} stopped"
    ratio = f"{statistics.median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})"
    return f"{line} {statistics.median(row['theirs']):.0f}: {ratio}"


def draw(results: dict, file: Path) -> None:
    panels: dict[str, dict[str, dict[str, float]]] = {}
    for row in (row for stage in results["stages"].values() for row in stage["rows"]):
        panel = panels.setdefault(f"{row['shape'].upper()} {row['phase']}", {})
        for name, rates in (("accelerate_awq", row["ours"]), (PEERS[row["peer"]], row["theirs"])):
            if rates:
                panel.setdefault(name, {})[row["case"]] = statistics.median(rates)
    if panels and find_spec("matplotlib") is None:
        print("The chart needs matplotlib.")
    elif panels:
        from accelerate_awq.benchmark import chart

        chart.draw(results["device"], panels, file)


if __name__ == "__main__":
    sys.exit(main())
