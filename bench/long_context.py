"""Decoding after a long prompt, over that after a short one, with each kind of KV cache and beside llama.cpp's.

Each long prompt is computed once, and the alternating rounds take it from the prefix cache. llama-bench cannot be
paused, so its repetitions for a kind of cache come in one run afterwards.
"""

import argparse
import json
import statistics
import subprocess
import time
from pathlib import Path

import torch

from accelerate_awq import load
from accelerate_awq.custom_ops.runtime.chips import processor_name

CACHES = {"16 bits": None, "int8": "int8", "int4": "int4"}
LLAMA_CACHE_BITS = {"f16": 16, "q8_0": 8.5, "q4_0": 4.5}
SHORT_PROMPT = 32


class Clock:
    """A streamer that notes when the prompt and each token come."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, _: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        """The last token has its time already."""


class Ours:
    def __init__(self, args: argparse.Namespace, kv_cache_dtype: str | None) -> None:
        room = args.prompt + 4 * (SHORT_PROMPT + args.new)
        self._model = load(args.model, kv_cache_dtype=kv_cache_dtype, cache_tokens=room, speculate=False)
        self._new = args.new
        ids = torch.randint(10, 1000, (1, SHORT_PROMPT + args.prompt), generator=torch.Generator().manual_seed(0))
        self.short, self.long = ids.to(self._model.device).split([SHORT_PROMPT, args.prompt], dim=1)
        self.decode(self.short)
        times = self._times(self.long, 1)
        self.prompt_seconds = times[1] - times[0]
        with self._model.generate.engines.session() as session:
            self.block_bytes = sum(spec.block_bytes for spec in session.engine.report().attention_specs)

    def decode(self, prompt: torch.Tensor) -> float:
        times = self._times(prompt, self._new + 1)
        return self._new / (times[-1] - times[1])

    def _times(self, prompt: torch.Tensor, new: int) -> list[float]:
        clock = Clock()
        self._model.generate(prompt, max_new_tokens=new, do_sample=False, eos_token_id=None, streamer=clock)
        return clock.times


def llama_cpp(args: argparse.Namespace, cache: str) -> list[list[float]]:
    """The rates after the short prompt and after the long one. A rounded cache needs its flash attention."""
    program, file = args.llama_bench
    sizes = ["-p", 0, "-n", args.new, "-d", f"{SHORT_PROMPT},{args.prompt}", "-r", args.rounds]
    options = ["-t", torch.get_num_threads(), "-ctk", cache, "-ctv", cache, "-fa", "on", "-o", "json"]
    output = subprocess.run([program, "-m", file, *map(str, sizes + options)], capture_output=True, check=True).stdout
    return [run["samples_ts"] for run in json.loads(output)]


def report(name: str, short: list[float], long: list[float], size: float, note: str = "") -> None:
    ratios = sorted(after / before for after, before in zip(long, short, strict=True))
    rates = f"{statistics.median(short):6.1f} then {statistics.median(long):5.1f} tokens/s"
    ratio = f"{statistics.median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})"
    print(f"{name:<16}{rates}: {ratio}, {size:.3f} of the bytes{note}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a 4-bit checkpoint")
    parser.add_argument("--llama-bench", nargs=2, metavar=("PROGRAM", "GGUF"))
    parser.add_argument("--prompt", type=int, default=4096, help="in tokens")
    parser.add_argument("--new", type=int, default=16, help="tokens that are timed")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()

    field = {name: Ours(args, kv_cache_dtype) for name, kv_cache_dtype in CACHES.items()}
    print(f"{Path(args.model).name} on {processor_name()}, {torch.get_num_threads()} threads, {args.prompt} tokens")
    rates: dict[str, tuple[list[float], list[float]]] = {name: ([], []) for name in field}
    for _ in range(args.rounds):
        for name, ours in field.items():
            rates[name][0].append(ours.decode(ours.short))
            rates[name][1].append(ours.decode(ours.long))
    for name, ours in field.items():
        size = ours.block_bytes / field["16 bits"].block_bytes
        report(name, *rates[name], size, f"; the prompt took {ours.prompt_seconds:.1f} s")
    if args.llama_bench:
        for cache, bits in LLAMA_CACHE_BITS.items():
            short, long = llama_cpp(args, cache)
            report(f"llama.cpp {cache}", short, long, bits / 16)


if __name__ == "__main__":
    main()
