"""The time to a chat's first token, in the turn that brings a long history and in the next.

The next prompt has the last four tokens of the first written in another way, as by a template that drops a thought.
So the first answer is computed again too, which is the dear case for a model with recurrent layers.
"""

import argparse
import json
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from urllib.request import Request, urlopen

import torch
from race_servers import start
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

from accelerate_awq import load
from accelerate_awq.benchmark.shapes import shape_config, write_checkpoint

FirstToken = Callable[[list[int]], object]

_REWRITTEN, _ANSWER, _QUESTION = 4, 32, 16  # tokens


def through_generate(folder: str) -> FirstToken:
    model = load(folder)
    return lambda ids: model.generate(torch.tensor([ids], device=model.device), max_new_tokens=1, do_sample=False)


def through_server(stack: ExitStack, folder: str) -> FirstToken:
    url = start(stack, sys.executable, "-m", "accelerate_awq", "serve", folder).url

    def first_token(ids: list[int]) -> bytes:
        body = json.dumps({"prompt": ids, "max_tokens": 1, "temperature": 0}).encode()
        with urlopen(Request(f"{url}/v1/completions", body, {"Content-Type": "application/json"})) as response:
            return response.read()

    return first_token


def seconds(first_token: FirstToken, ids: list[int]) -> float:
    before = time.perf_counter()
    first_token(ids)
    return time.perf_counter() - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a 4-bit checkpoint with a tokenizer")
    parser.add_argument("--shape", default="qwen3.5-0.8b", help="with random weights, unless a --model is given")
    parser.add_argument("--history", type=int, default=1500, help="in tokens")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    luck = random.Random(0)

    def text(length: int) -> list[int]:
        return luck.choices(range(10, 1000), k=length)

    with ExitStack() as stack:
        folder = args.model or stack.enter_context(tempfile.TemporaryDirectory())
        if args.model is None:
            write_checkpoint(shape_config(args.shape), Path(folder))
            tokenizer = Tokenizer(models.BPE({"a": 0}, []))  # the server needs one, though its prompts are ids
            PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
        for name, connect in (("generate", through_generate), ("server", lambda own: through_server(stack, own))):
            first_token = connect(folder)
            first_token(text(40))
            times = []
            for _ in range(args.rounds):
                history = text(args.history)
                later = history[:-_REWRITTEN] + text(_ANSWER + _QUESTION)
                times.append((seconds(first_token, history), seconds(first_token, later)))
            first, second = map(statistics.median, zip(*times, strict=True))
            ratios = sorted(later / earlier for earlier, later in times)
            ratio = f"{statistics.median(ratios):.3f} ({ratios[0]:.3f} to {ratios[-1]:.3f})"
            print(f"{name:<10}first turn {first:.2f} s, second {second:.2f} s: {ratio}", flush=True)


if __name__ == "__main__":
    main()
