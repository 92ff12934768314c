"""Decoding while other processes keep cores busy, over one thread in the same conditions, in alternating rounds."""

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from peers import LlamaCpp, Transformers
from race import report
from random_gguf import write_gguf

from accelerate_awq.benchmark.shapes import SHAPES, shape_config, write_checkpoint
from accelerate_awq.custom_ops.cpu.cores import usable_cores
from accelerate_awq.custom_ops.runtime.chips import processor_name


@contextmanager
def busy_processes(count: int) -> Iterator[None]:
    processes = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(count)]
    try:
        yield
    finally:
        for process in processes:
            process.kill()
            process.wait()


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="qwen2.5-0.5b")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--prefill", type=int, metavar="TOKENS", help="time a prompt of this length instead")
    parser.add_argument("--llama-cpp", type=Path, metavar="FOLDER", help="with llama-bench")
    return parser.parse_args()


def main() -> None:
    args, cores = parse(), usable_cores().count
    scenario = {"batch": 1, "prompt": args.prefill or 4, "new": 1 if args.prefill else args.tokens}
    with tempfile.TemporaryDirectory() as scratch:
        folder, config = Path(scratch), shape_config(args.shape)
        write_checkpoint(config, folder)
        ours = Transformers("ours", folder)
        ours.rate(scenario)
        field = {"accelerate_awq": (ours, cores), "one thread": (ours, 1)}
        crowded = {f"{8 * cores} threads": (ours, 8 * cores)}
        if args.llama_cpp:
            write_gguf(config, folder / "q4_0.gguf")
            field["llama.cpp Q4_0"] = LlamaCpp(args.llama_cpp, folder / "q4_0.gguf"), cores

        print(f"{args.shape} on {processor_name()}, {cores} cores, torch {torch.__version__}")
        for label, count in {"idle": 0, "half busy": cores // 2, "all busy": cores}.items():
            contenders = field if count else field | crowded
            rates: dict[str, list[float]] = {name: [] for name in contenders}
            with busy_processes(count):
                for _ in range(args.rounds):
                    for name, (contender, threads) in contenders.items():
                        rates[name].append(contender.rate(scenario | {"threads": threads}))
            report(label, rates, ["accelerate_awq"] if count else ["accelerate_awq", *crowded])
        ours.close()


if __name__ == "__main__":
    main()
