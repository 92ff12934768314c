"""Seconds and peak memory for loading and one 128-token answer on the CPU, each time in a new process."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def resident(field: str) -> int:
    return int(Path("/proc/self/status").read_text().partition(f"{field}:")[2].split()[0]) * 1024


def answer_once(kind: str, folder: str, prompt: str, tokens: str) -> None:
    import torch._dynamo
    import transformers
    from contender import open_model

    getattr(transformers, json.loads(Path(folder, "config.json").read_text())["architectures"][0])
    before, start = resident("VmRSS"), time.perf_counter()
    model, options = open_model(kind, folder)
    model.generate(torch.randint(1000, (1, int(prompt))), max_new_tokens=int(tokens), do_sample=False, **options)
    print(time.perf_counter() - start, resident("VmHWM") - before)


def measure(python: str, kind: str, model: Path, prompt: int, caches: str) -> tuple[float, float]:
    folders = dict.fromkeys(("ACCELERATE_AWQ_CACHE", "TORCHINDUCTOR_CACHE_DIR", "TMPDIR"), caches)
    command = [python, __file__, "--once", kind, str(model), str(prompt), "128"]
    seconds, peak = subprocess.check_output(command, env=os.environ | folders).split()[-2:]
    return float(seconds), float(peak)


def report(case: str, results: dict[str, list[tuple[float, float]]], size: int) -> None:
    for name, rounds in results.items():
        seconds, peak = map(statistics.median, zip(*rounds, strict=True))
        line = f"{case:<30}{name:<20}{seconds:6.1f} s {peak / 1e6:7.0f} MB, {peak / size:.2f} times the checkpoint"
        if name != "accelerate_awq":
            ratios = sorted(ours[0] / own[0] for ours, own in zip(results["accelerate_awq"], rounds, strict=True))
            line += f"; we take {statistics.median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f}) of its time"
        print(line)


def main() -> None:
    from peers import write_unquantised

    from accelerate_awq.benchmark.shapes import SHAPES, shape_config, write_checkpoint

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="qwen2.5-0.5b")
    parser.add_argument("--stock", action="store_true", help="also unquantised bfloat16 transformers")
    parser.add_argument("--prompts", type=int, nargs="*", default=[], help="further prompt lengths, for their memory")
    parser.add_argument("--baseline", metavar="PYTHON", help="of an environment that has another version of ours")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--cold", action="store_true", help="only with empty caches")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        folder, config = Path(scratch), shape_config(args.shape)
        write_checkpoint(config, folder)
        size = sum(file.stat().st_size for file in folder.glob("*.safetensors"))
        cases = {"empty caches": 16} | ({} if args.cold else {"a later process": 16})
        cases |= {f"the same, {prompt} prompt tokens": prompt for prompt in args.prompts}
        field = {"accelerate_awq": (sys.executable, "ours", folder, cases)}
        if args.baseline:
            field["baseline"] = args.baseline, "ours", folder, cases
        if args.stock:
            write_unquantised(config, original := folder / "unquantised")
            field["torch.compile"] = sys.executable, "compiled", original, {"empty caches": 16}
            field["eager transformers"] = sys.executable, "eager", original, {"empty caches": 16}
        os.sync()  # or the first contender would share the disk with the writing of these files

        found: dict[str, dict[str, list[tuple[float, float]]]] = {case: {} for case in cases}
        for turn in range(args.rounds):
            for name in reversed(field) if turn % 2 else field:
                python, kind, model, own = field[name]
                with tempfile.TemporaryDirectory(dir=scratch) as caches:
                    for case, prompt in own.items():
                        found[case].setdefault(name, []).append(measure(python, kind, model, prompt, caches))
    for case, results in found.items():
        report(case, results, size)


if __name__ == "__main__":
    answer_once(*sys.argv[2:]) if sys.argv[1:2] == ["--once"] else main()
