"""Serving LoRA adapters: eight clients on four over eight on one, and a warm start with two over one with none."""

import argparse
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from urllib.request import Request, urlopen

import peft
import torch

from accelerate_awq import load

NAMES = ("first", "second", "third", "fourth")
TOPICS = ("rivers", "bread", "chess", "the moon", "bicycles", "glass", "bees", "clocks")


def write_adapters(model: str, folder: Path, rank: int) -> None:
    """Random ones on all linear layers, strong enough to change the answers."""
    torch.manual_seed(0)
    config = peft.LoraConfig(r=rank, lora_alpha=rank / 4, target_modules="all-linear", init_lora_weights=False)
    adapted = peft.get_peft_model(load(model, device_map="cpu"), config, NAMES[0])
    for name in NAMES[1:]:
        adapted.add_adapter(name, config)
    adapted.save_pretrained(str(folder), save_embedding_layers=False)


@contextmanager
def serving(model: str, folder: Path, names: tuple[str, ...]) -> Iterator[str]:
    """Without drafts, whose gain would depend on the answers."""
    command = [sys.executable, "-m", "accelerate_awq", "serve", model, "--port", "0", "--no-speculate"]
    command += [f"--lora={name}={folder / name}" for name in names]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as server:
        try:
            address = re.search(r"http://\S+/v1", server.stdout.readline() if server.stdout else "")
            if address is None:
                raise RuntimeError(f"This stopped: {' '.join(command)}")
            yield address[0]
        finally:
            server.terminate()


def answer(address: str, tokens: int, name: str, topic: str) -> str:
    body = {"model": name, "prompt": f"A short history of {topic}:", "temperature": 0, "max_tokens": tokens}
    content = json.dumps(body | {"ignore_eos": True}).encode()
    with urlopen(Request(f"{address}/completions", content, {"Content-Type": "application/json"})) as response:
        return str(json.load(response)["choices"][0]["text"])


def throughput(model: str, folder: Path, tokens: int, rounds: int) -> None:
    mixes = {"four": NAMES * 2, "one": NAMES[:1] * 8}
    rates: dict[str, list[float]] = {mix: [] for mix in mixes}
    with serving(model, folder, NAMES) as address, ThreadPoolExecutor(8) as clients:
        ask = partial(answer, address, tokens)
        solo = list(map(ask, mixes["four"], TOPICS))
        answers = {}
        for turn in range(rounds):
            for mix in reversed(mixes) if turn % 2 else mixes:
                start = time.perf_counter()
                answers[mix] = list(clients.map(ask, mixes[mix], TOPICS))
                rates[mix].append(8 * tokens / (time.perf_counter() - start))
            if answers["four"] != solo:
                print(f"In round {turn + 1}, some client did not get its solo answer.")
    num_same = sum(map(str.__eq__, answers["four"], solo))
    num_other = sum(map(str.__ne__, answers["four"], answers["one"]))
    report("eight clients on four adapters, and on one", rates["four"], rates["one"], "tokens/s")
    print(f"{num_same} of 8 got their solo answers; {num_other} of the 6 with another adapter got another answer")


def warm_start(model: str, folder: Path, rounds: int) -> None:
    """The first round fills the cache."""
    seconds: dict[tuple[str, ...], list[float]] = {NAMES[:2]: [], (): []}
    for turn in range(1 + rounds):
        for names in reversed(seconds) if turn % 2 else seconds:
            start = time.perf_counter()
            with serving(model, folder, names):
                seconds[names].append(time.perf_counter() - start)
    report("a warm start with two adapters, and with none", seconds[NAMES[:2]][1:], seconds[()][1:], "s")


def report(what: str, first: list[float], second: list[float], unit: str) -> None:
    ratios = sorted(a / b for a, b in zip(first, second, strict=True))
    print(
        f"{what}: {statistics.median(first):.1f} against {statistics.median(second):.1f} {unit}: "
        f"{statistics.median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a 4-bit checkpoint with a tokenizer")
    parser.add_argument("--only", choices=["throughput", "start"])
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        write_adapters(args.model, Path(scratch), args.rank)
        if args.only != "start":
            throughput(args.model, Path(scratch), args.tokens, args.rounds)
        if args.only != "throughput":
            warm_start(args.model, Path(scratch), args.rounds)


if __name__ == "__main__":
    main()
