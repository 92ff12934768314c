"""The host's time, on a model so small that it has no other. Versions alternate, each in a process of its own."""

import argparse
import statistics
import subprocess
import sys
import time
from collections.abc import Callable

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from accelerate_awq import accelerate_awq, quantize

SAMPLING = {"do_sample": True, "temperature": 0.7, "top_k": 20, "top_p": 0.8, "repetition_penalty": 1.1}


def cases() -> dict[str, Callable[[], float]]:
    """Each gives microseconds."""
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2, "num_hidden_layers": 1}
    config = LlamaConfig(**sizes, vocab_size=1024, eos_token_id=None, pad_token_id=0)
    model = quantize(AutoModelForCausalLM.from_config(config, dtype=torch.float16).eval(), method="rtn")
    accelerate_awq(model, speculate=False)

    def timed(call: Callable[[], object], seconds: float = 0.3) -> list[float]:
        """In a fixed time, since a process that has just been woken is slow."""
        times: list[float] = []
        while sum(times) < seconds * 1e6:
            start = time.perf_counter()
            call()
            times.append((time.perf_counter() - start) * 1e6)
        return times

    def generate(new: int, **settings: object) -> float:
        return min(timed(lambda: model.generate(torch.randint(1, 1024, (1, 8)), max_new_tokens=new, **settings)))

    def generate_batch(rows: int, length: int, new: int, **settings: object) -> None:
        model.generate_batch(torch.randint(1, 1024, (rows, length)).tolist(), max_new_tokens=new, **settings)

    def batch(rows: int, length: int, new: int, **settings: object) -> float:
        return min(timed(lambda: generate_batch(rows, length, new, **settings)))

    def mean(rows: int) -> float:
        """The fastest of several short runs would escape the full garbage collections that a long one pays for."""
        return statistics.mean(timed(lambda: generate_batch(rows, 1, 2), seconds=3))

    return {
        "a greedy token": lambda: (generate(130) - generate(2)) / 128,
        "a sampled token": lambda: (generate(130, **SAMPLING) - generate(2, **SAMPLING)) / 128,
        "a two-token request": lambda: generate(2),
        "a step of 64 sampled rows": lambda: (batch(64, 8, 34, **SAMPLING) - batch(64, 8, 2, **SAMPLING)) / 32,
        "admitting 64 prompts": lambda: batch(64, 8, 1),
        "3,000 prompts": lambda: mean(3000),
        "30,000 prompts": lambda: mean(30000),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--baseline", metavar="PYTHON", help="of an environment that has another version of ours")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--cases", type=int, default=7, help="only this many, from the first")
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    args, known = parser.parse_args(), cases()
    if args.worker:
        for line in sys.stdin:
            print(known[line.strip()](), flush=True)
        return
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    workers = [subprocess.Popen([x, __file__, "--worker"], **pipes) for x in (sys.executable, args.baseline) if x]

    def ask(worker: subprocess.Popen, name: str) -> float:
        print(name, file=worker.stdin, flush=True)
        return float(worker.stdout.readline())

    for name in list(known)[: args.cases]:
        field = workers[:1] if name.endswith("000 prompts") else workers
        _, *rounds = [[ask(worker, name) for worker in field] for _ in range(args.rounds + 1)]
        line = f"{name:<28}" + "".join(f"{statistics.median(own):12.0f} us" for own in zip(*rounds, strict=True))
        ratios = sorted(own[-1] / own[0] for own in rounds)
        print(line, f"  {statistics.median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})" * (len(field) > 1))
    for worker in workers:
        worker.communicate()


if __name__ == "__main__":
    main()
