"""Check and measure a GPU, the most telling results first. It needs no network, and this package need not be installed.

Each stage is a process that stops within 8 minutes, and saves as it goes. The folder of results gets results.json,
chart.png and each stage's log.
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

from gpu_race import describe, names_of

BENCH = Path(__file__).resolve().parent
ROOT = BENCH.parent
SECONDS = 470
SECONDS_TO_STOP = 10  # after an interrupt, in which pytest prints what has failed
RACES = ["0.5b", "7b", "0.5b-more", "7b-more", "experts", "7b-int8", "7b-kv"]
STAGES = ["tokens", *RACES, "profile", "tests", "doctor", "kernel-tests"]
REHEARSED = ["tokens", "0.5b", "7b-int8", "profile", "doctor"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=f"by default all, in order: {' '.join(STAGES)}")
    parser.add_argument("--out", type=Path, default=Path("gpu-results"), metavar="FOLDER")
    parser.add_argument("--rehearse", action="store_true", help="each kind of stage, on the CPU")
    args = parser.parse_args()
    if unknown := set(args.stages) - set(STAGES):
        parser.error(f"There is no stage {min(unknown)}. Choose from {', '.join(STAGES)}.")

    import torch

    if not (args.rehearse or torch.cuda.is_available()):
        parser.error("torch finds no CUDA or ROCm device. Install its build for your card, or pass --rehearse.")
    if args.rehearse:
        os.environ["OMP_NUM_THREADS"] = "1"  # on tiny shapes, threads only wait for each other
    (out := args.out.resolve()).mkdir(parents=True, exist_ok=True)
    device = "CPU, rehearsal" if args.rehearse else torch.cuda.get_device_name()
    file, has_failed = out / "results.json", False
    results = json.loads(file.read_text()) if file.exists() else {"device": device, "stages": {}}
    if results["device"] != device:
        parser.error(f"{out} has the results of {results['device']}. Name another folder with --out.")
    with tempfile.TemporaryDirectory() as scratch:
        if find_spec("accelerate_awq") is None:
            make_importable(Path(scratch, "site"))
        for stage in args.stages or (REHEARSED if args.rehearse else STAGES):
            found = run_stage(stage, command_for(stage, out, Path(scratch), args.rehearse), out)
            results["stages"][stage] = found | {"torch": torch.__version__}
            has_failed |= found["status"] != "passed"
            file.write_text(json.dumps(results, indent=1))
        draw(results, out / "chart.png")
    print(f"The results are in {out}.")
    return int(has_failed)


def make_importable(site: Path) -> None:
    """Lay out links to this checkout as an installed package, for this process and its children."""
    import tomllib  # which Python 3.10 lacks, so there the package must be installed

    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
    for package, source in settings["tool"]["setuptools"]["package-dir"].items():
        (folder := site.joinpath(*package.split("."))).mkdir(parents=True)
        for path in (ROOT / source).iterdir():
            (folder / path.name).symlink_to(path)
    project = settings["project"]
    (info := site / f"accelerate_awq-{project['version']}.dist-info").mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {project['name']}\nVersion: {project['version']}\n")
    with (info / "entry_points.txt").open("w") as file:
        for group, points in project["entry-points"].items():
            print(f"[{group}]", *(f"{name} = {target}" for name, target in points.items()), sep="\n", file=file)
    sys.path.append(str(site))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(site)]))


def command_for(stage: str, out: Path, scratch: Path, rehearses: bool) -> list[str]:
    pytest = ["-m", "pytest", "-v", "-p", "no:cacheprovider"]
    if not rehearses and find_spec("xdist") is not None and stage != "tokens":
        pytest += ["-n", str(min((os.cpu_count() or 1) // 2, 6))]
    kernel_tests = [
        "tests/custom_ops/ops/test_kernels.py",
        "tests/custom_ops/ops/test_recurrent.py",
        "tests/custom_ops/triton/test_tunable_kernels.py",
    ]
    commands = {
        "tokens": [*pytest, "tests/gpu/test_on_a_card.py::test_samples_in_float16[qwen2-gemm]"],
        "tests": [*pytest, "tests/gpu/test_on_a_card.py"],
        "kernel-tests": [*pytest, *kernel_tests],
        "doctor": ["-m", "accelerate_awq", "doctor"],
        "profile": [BENCH / "profile_step.py", "--device", "cpu" if rehearses else "cuda", "--tokens", 32],
    }
    race = [BENCH / "gpu_race.py", stage, out / f"{stage}.jsonl", scratch, *["--rehearse"] * rehearses]
    return [sys.executable, *map(str, commands.get(stage, race))]


def run_stage(stage: str, command: list[str], out: Path) -> dict:
    """A stage leaves its rows in a file of its own, which is read however it has ended."""
    print(stage, flush=True)
    (file := out / f"{stage}.jsonl").write_text("")
    start, rows = time.perf_counter(), []
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
    with (out / f"{stage}.log").open("w") as log:
        child = subprocess.Popen(command, cwd=ROOT, env=environment, stdout=log, stderr=log, start_new_session=True)
    try:
        while child.poll() is None and time.perf_counter() - start < SECONDS:
            time.sleep(0.2)
            show_new_rows(file, rows)
        statuses = {0: "passed", None: "ran out of time"}
        status = statuses.get(child.returncode, f"failed with {child.returncode}, see {stage}.log,")
    finally:
        stop(child)
    show_new_rows(file, rows)
    file.unlink()
    print(f"  {status} in {(seconds := round(time.perf_counter() - start))} s", flush=True)
    return {"status": status, "seconds": seconds, "rows": rows}


def show_new_rows(file: Path, rows: list[dict]) -> None:
    *whole_lines, _ = file.read_text().split("\n")
    for line in whole_lines[len(rows) :]:
        rows.append(json.loads(line))
        print(describe(rows[-1]), flush=True)


def stop(child: subprocess.Popen) -> None:
    with contextlib.suppress(subprocess.TimeoutExpired):
        child.send_signal(signal.SIGINT)
        child.wait(SECONDS_TO_STOP)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(child.pid, signal.SIGKILL)


def draw(results: dict, file: Path) -> None:
    panels: dict[str, dict[str, dict[str, float]]] = {}
    for row in (row for stage in results["stages"].values() for row in stage["rows"]):
        kind = "batches" if row["case"].startswith(("batch 64", "batch 256")) else row["phase"]
        panel = panels.setdefault(f"{row['shape'].upper()} {kind}", {"accelerate_awq": {}})  # which has every case
        for name, rates in zip(names_of(row), (row["ours"], row["theirs"]), strict=True):
            if rates:
                panel.setdefault(name, {})[row["case"]] = statistics.median(rates)
    if panels and find_spec("matplotlib") is None:
        print("The chart needs matplotlib.")
    elif panels:
        from accelerate_awq.benchmark import chart

        chart.draw(results["device"], panels, file)


if __name__ == "__main__":
    sys.exit(main())
