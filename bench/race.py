"""Race plain `generate()` against the peers on the CPU, in alternating rounds, on random weights in a model's shape.

A ratio is our rate over the peer's: the median of the rounds' ratios, with their range.
"""

import argparse
import json
import statistics
import sys
import tempfile
from functools import cache
from pathlib import Path

import torch
from peers import IkLlamaCpp, LlamaCpp, Transformers, Worker, write_unquantised

from accelerate_awq.benchmark.shapes import SHAPES, shape_config, write_checkpoint
from accelerate_awq.custom_ops.runtime.chips import processor_name

SCENARIOS = {
    "decode": {"batch": 1, "prompt": 4, "new": 128},
    "sampling": {"batch": 1, "prompt": 4, "new": 128, "streamed": True},
    "long": {"batch": 1, "prompt": 2048, "new": 64},
    "batch-4": {"batch": 4, "prompt": 4, "new": 64},
    "prefill": {"batch": 1, "prompt": 512, "new": 1},
    "prefill-4096": {"batch": 1, "prompt": 4096, "new": 1},
}
LABELS = {
    "decode": "greedy",
    "sampling": "sampled and\nstreamed",
    "long": "after 2048\ntokens",
    "batch-4": "batch 4",
    "prefill": "512 tokens",
    "prefill-4096": "4096 tokens",
}


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="qwen2.5-0.5b")
    parser.add_argument("--scenarios", nargs="+", choices=SCENARIOS, default=list(SCENARIOS))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--tokens", type=int, help="decode this many, instead of each scenario's own number")
    parser.add_argument("--llama-cpp", type=Path, metavar="FOLDER", help="with llama-bench and llama-batched-bench")
    parser.add_argument("--ik-llama-cpp", type=Path, metavar="FOLDER", help="with the same two programs")
    parser.add_argument("--openvino", metavar="PYTHON", help="of an environment with openvino-genai and optimum-intel")
    parser.add_argument("--gptqmodel", metavar="PYTHON", help="of an environment that has gptqmodel")
    parser.add_argument("--baseline", metavar="PYTHON", help="of an environment that has another version of ours")
    parser.add_argument("--stock", nargs="+", choices=["eager", "compiled"], default=[], help="unquantised bfloat16")
    parser.add_argument("--json", type=Path, metavar="FILE", help="every round's rates")
    parser.add_argument("--tasks", type=Path, metavar="FILE", help="the JSON of speculation.py, for the chart")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="a chart of the medians")
    return parser.parse_args()


def main() -> None:
    args = parse()
    with tempfile.TemporaryDirectory() as scratch:
        folder, config = Path(scratch), shape_config(args.shape)
        write_checkpoint(config, folder)
        peers = {}
        if args.llama_cpp or args.ik_llama_cpp:
            from random_gguf import write_gguf  # whose package a race on a GPU may lack

            write_gguf(config, folder / "q4_0.gguf")
        if args.llama_cpp:
            peers["llama.cpp Q4_0"] = LlamaCpp(args.llama_cpp, folder / "q4_0.gguf")
        if args.ik_llama_cpp:
            peers["ik_llama.cpp Q4_0"] = IkLlamaCpp(args.ik_llama_cpp, folder / "q4_0.gguf")
        if args.openvino:
            write_unquantised(config, original := folder / "unquantised")
            peers["OpenVINO int4"] = Worker(args.openvino, "openvino_contender.py", original, torch.get_num_threads())
        if args.gptqmodel:
            peers["gptqmodel"] = Transformers("gptqmodel", folder, args.gptqmodel)
        peers |= {f"transformers, {kind}": Transformers(kind, folder) for kind in args.stock}
        if args.baseline:
            peers["baseline"] = Transformers("ours", folder, args.baseline)
        ours = cache(lambda kind, python=sys.executable: Transformers(kind, folder, python))

        print(f"{args.shape} on {processor_name()}, {torch.get_num_threads()} threads, torch {torch.__version__}")
        results, started = {}, set(peers.values())
        for name in args.scenarios:
            is_prefill = SCENARIOS[name]["new"] == 1
            scenario = SCENARIOS[name] | ({"new": args.tokens} if args.tokens and not is_prefill else {})
            field = {"accelerate_awq": ours("ours")} | ({"int8": ours("ours-int8")} if is_prefill else {})
            others = {"baseline, int8": ours("ours-int8", args.baseline)} if args.baseline and "int8" in field else {}
            started |= {*field.values(), *others.values()}
            results[name] = race(field | peers | others, scenario, args.rounds)
            report(name, results[name], list(field))
        for contender in started:
            contender.close()
    if args.json:
        args.json.write_text(json.dumps(results, indent=1))
    if args.plot:
        plot(f"{args.shape} on {processor_name()}, {torch.get_num_threads()} threads", results, args.tasks, args.plot)


def plot(title: str, results: dict[str, dict[str, list[float]]], tasks: Path | None, file: Path) -> None:
    from accelerate_awq.benchmark.chart import draw

    panels: dict[str, dict[str, dict[str, float]]] = {}
    if tasks is not None:
        panels["a trained model, by task"] = json.loads(tasks.read_text())
    for scenario, rates in results.items():
        for name, found in rates.items():
            panel = panels.setdefault("prefill" if "prefill" in scenario else "decode", {})
            label = "accelerate_awq, int8 activations" if name == "int8" else name
            panel.setdefault(label, {})[LABELS[scenario]] = statistics.median(found)
    draw(title, panels, file)


def race(field: dict, scenario: dict, rounds: int) -> dict[str, list[float]]:
    for contender in field.values():
        if isinstance(contender, Worker):  # compiled transformers needs the cache's final size, and two calls
            for _ in range(2):
                contender.rate(scenario | {"prompt": min(scenario["prompt"], 64)})
    rates = [{name: contender.rate(scenario) for name, contender in field.items()} for _ in range(rounds)]
    return {name: [found[name] for found in rates] for name in field}


def report(scenario: str, rates: dict[str, list[float]], ours: list[str], unit: str = "tokens/s") -> None:
    for name, found in rates.items():
        line = f"{scenario:<14}{name:<24}{statistics.median(found):7.1f} {unit}"
        for side in ours * (name not in ours):
            ratios = sorted(a / b for a, b in zip(rates[side], found, strict=True))
            line += f"   {side} {statistics.median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})"
        print(line, flush=True)


if __name__ == "__main__":
    main()
