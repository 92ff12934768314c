"""Seconds and peak memory for loading and one 128-token answer on the CPU, each time in a new process."""

import argparse
import json
import os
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


def main() -> None:
    from peers import write_unquantised

    from accelerate_awq.benchmark.shapes import SHAPES, shape_config, write_checkpoint

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="qwen2.5-0.5b")
    parser.add_argument("--stock", action="store_true", help="also unquantised bfloat16 transformers")
    parser.add_argument("--prompts", type=int, nargs="*", default=[], help="further prompt lengths, for their memory")
    parser.add_argument("--baseline", metavar="PYTHON", help="of an environment that has another version of ours")
    parser.add_argument("--rounds", type=int, default=1, help="of later processes")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        folder, config = Path(scratch), shape_config(args.shape)
        write_checkpoint(config, folder)
        size = sum(file.stat().st_size for file in folder.glob("*.safetensors"))

        def run(label: str, kind: str, model: Path, prompt: int = 16, python: str = sys.executable) -> None:
            own = f"{folder}/{'ours' if python == sys.executable else 'baseline'}"
            caches = {"ACCELERATE_AWQ_CACHE": own, "TORCHINDUCTOR_CACHE_DIR": f"{own}-torch", "TMPDIR": scratch}
            command = [python, __file__, "--once", kind, str(model), str(prompt), "128"]
            seconds, peak = map(float, subprocess.check_output(command, env=os.environ | caches).split()[-2:])
            print(
                f"{label:<36}{seconds:6.1f} s {peak / 1e6:7.0f} MB, {peak / size:.2f} times the checkpoint", flush=True
            )

        versions = {"accelerate_awq": sys.executable} | ({"baseline": args.baseline} if args.baseline else {})
        for when in ("empty caches", *["a later process"] * args.rounds):
            for name, python in versions.items():
                run(f"{name}, {when}", "ours", folder, python=python)
        for prompt in args.prompts:
            run(f"the same, {prompt} prompt tokens", "ours", folder, prompt)
        if args.stock:
            write_unquantised(config, folder / "unquantised")
            run("torch.compile, empty caches", "compiled", folder / "unquantised")
            run("eager transformers", "eager", folder / "unquantised")


if __name__ == "__main__":
    answer_once(*sys.argv[2:]) if sys.argv[1:2] == ["--once"] else main()
