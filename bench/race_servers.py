"""Race `accelerate-awq serve` against other servers on the CPU, over HTTP on loopback, in alternating rounds.

A ratio is our output tokens/s over the peer's: the median of the rounds' ratios, with their range.
"""

import argparse
import random
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from itertools import count, cycle
from pathlib import Path
from urllib.request import urlopen

import torch
from race import report
from tasks import TASKS
from transformers import AutoTokenizer

from accelerate_awq import load
from accelerate_awq.benchmark.client import Client
from accelerate_awq.benchmark.workloads import Prompt, synthetic
from accelerate_awq.custom_ops.runtime.chips import processor_name


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a 4-bit checkpoint")
    parser.add_argument("--llama-server", nargs=2, metavar=("PROGRAM", "GGUF"))
    parser.add_argument("--transformers", nargs=2, metavar=("PROGRAM", "ORIGINAL"), help="for `transformers serve`")
    parser.add_argument("--baseline", metavar="PYTHON", help="of an environment that has another version of ours")
    parser.add_argument("--int8", action="store_true", help="also ours with 8-bit activations")
    parser.add_argument("--speculate", action="store_true", help="also ours with speculation, at the most clients")
    parser.add_argument("--draft", metavar="MODEL", help="race only this: ours with that drafter, against without")
    parser.add_argument("--concurrency", type=int, nargs="+", default=[1, 4, 32])
    parser.add_argument("--prefill", type=int, default=32, help="words, to which the chat template is added")
    parser.add_argument("--decode", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=5)
    return parser.parse_args()


def start(stack: ExitStack, *command: object, model: str | None = None) -> Client:
    """`transformers serve` is told its `model` in each request, and does not take `ignore_eos`."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    log = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    server = stack.enter_context(
        subprocess.Popen([*map(str, command), "--host", "127.0.0.1", "--port", str(port)], **log)
    )
    stack.callback(server.terminate)
    while server.poll() is None:
        with suppress(OSError), urlopen(f"http://127.0.0.1:{port}/health"):
            return Client(f"http://127.0.0.1:{port}", None, model, ignore_eos=model is None)
        time.sleep(1)
    raise RuntimeError(f"This stopped: {' '.join(server.args)}")


class PlainGenerate:
    """The same requests without a server."""

    def __init__(self, folder: str) -> None:
        self._model = load(folder, device_map="cpu", speculate=False)
        self._tokenizer = AutoTokenizer.from_pretrained(folder)

    def measure(self, prompts: list[Prompt], _: int) -> dict:
        begin = time.perf_counter()
        for prompt in prompts:
            messages = [{"role": "user", "content": prompt.text}]
            inputs = self._tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
            self._model.generate(**inputs, do_sample=False, max_new_tokens=prompt.new_tokens, eos_token_id=None)
        return {"tokens_per_s": sum(each.new_tokens for each in prompts) / (time.perf_counter() - begin), "errors": {}}


def race_drafter(args: argparse.Namespace) -> None:
    """On natural prompts, since a drafter's worth depends on the text. Each is numbered, so that none is cached."""
    texts = cycle(TASKS["open"] + TASKS["writing code"])
    numbers = count(1)
    with ExitStack() as stack:
        serve = (sys.executable, "-m", "accelerate_awq", "serve", args.model, "--device", "cpu")
        field = {"with --draft": start(stack, *serve, "--draft", args.draft), "without": start(stack, *serve)}
        print(f"{Path(args.model).name} on {processor_name()}, {torch.get_num_threads()} threads")
        for server in field.values():
            server.measure([Prompt("Hello.", 16)], 1)
        for level in args.concurrency:
            rates: dict[str, list[float]] = {name: [] for name in field}
            for _ in range(args.rounds):
                prompts = [Prompt(f"Question {next(numbers)}: {next(texts)}", args.decode) for _ in range(level)]
                for name, server in field.items():
                    found = server.measure(prompts, level)
                    if found["errors"]:
                        raise RuntimeError(f"{name} failed: {found['errors']}")
                    rates[name].append(found["tokens_per_s"])
            report(f"{level} at once", rates, ["with --draft"])


def main() -> None:
    args, luck, threads = parse(), random.Random(0), torch.get_num_threads()
    if args.draft:
        race_drafter(args)
        return
    with ExitStack() as stack:
        serve = (sys.executable, "-m", "accelerate_awq", "serve", args.model, "--device", "cpu")
        ours = {"accelerate_awq": start(stack, *serve, "--no-speculate")}  # answers to random words soon loop
        ours |= {"int8": start(stack, *serve, "--no-speculate", "--activations", "int8")} if args.int8 else {}
        print(f"{Path(args.model).name} on {processor_name()}, {threads} threads, torch {torch.__version__}")
        for level in args.concurrency:
            with ExitStack() as own:
                peers = {"plain generate": PlainGenerate(args.model)} if level == 1 else {}
                if args.speculate and level == max(args.concurrency):
                    peers["with speculation"] = start(own, *serve)
                if args.baseline:
                    peers["baseline"] = start(own, args.baseline, *serve[1:], "--no-speculate")
                if args.llama_server:  # with a slot for each client
                    program, file = args.llama_server
                    context = level * (args.prefill + args.decode + 96)
                    peers["llama.cpp Q4_0"] = start(
                        own, program, "-m", file, "-t", threads, "-np", level, "-c", context
                    )
                if args.transformers:
                    program, name = args.transformers
                    peers["transformers serve"] = start(own, program, "serve", name, "--device", "cpu", model=name)
                field = ours | peers
                for contender in field.values():
                    contender.measure(synthetic(1, args.prefill, 8, luck), 1)
                rates: dict[str, list[float]] = {name: [] for name in field}
                for _ in range(args.rounds):
                    prompts = synthetic(level, args.prefill, args.decode, luck)
                    for name, contender in field.items():
                        if (found := contender.measure(prompts, level))["errors"]:
                            raise RuntimeError(f"{name} failed: {found['errors']}")
                        if (got := found.get("tokens")) != (asked := found.get("tokens_asked")):
                            print(f"Warning: {name} sent {got} tokens of {asked}.", file=sys.stderr)
                        rates[name].append(found["tokens_per_s"])
                report(f"{level} at once", rates, list(ours))


if __name__ == "__main__":
    main()
