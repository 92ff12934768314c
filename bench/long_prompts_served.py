"""The server's throughput for long prompts, with and without a rounded KV cache and 8-bit activations.

Each server gets the same bytes for its cache, so one that rounds holds more requests at once. Rounds alternate.
"""

import argparse
import random
import sys
from contextlib import ExitStack
from pathlib import Path

import torch
from race import report
from race_servers import start
from transformers import AutoConfig

from accelerate_awq.benchmark.workloads import synthetic
from accelerate_awq.custom_ops.ops.rounded_cache import slot_words
from accelerate_awq.custom_ops.runtime.chips import processor_name


def tokens_in_the_same_bytes(args: argparse.Namespace) -> int:
    config = AutoConfig.from_pretrained(args.model).get_text_config()
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    bits = int(args.kv_cache_dtype.removeprefix("int"))
    return args.cache_tokens * 2 * head_dim // (4 * slot_words(head_dim, bits))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a 4-bit checkpoint with 16-bit activations")
    parser.add_argument("--kv-cache-dtype", choices=["int8", "int4"], default="int4")
    parser.add_argument("--cache-tokens", type=int, default=10_000, help="that the unrounded cache holds")
    parser.add_argument("--each-alone", action="store_true", help="also a server for each of the two settings")
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--prefill", type=int, default=1670, help="words, to which the chat template is added")
    parser.add_argument("--decode", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=3)
    args, luck = parser.parse_args(), random.Random(0)

    unrounded = ["--cache-tokens", args.cache_tokens]
    rounded = ["--kv-cache-dtype", args.kv_cache_dtype, "--cache-tokens", tokens_in_the_same_bytes(args)]
    int8 = ["--activations", "int8"]
    settings = {"both": rounded + int8, "neither": unrounded}
    if args.each_alone:
        settings |= {f"{args.kv_cache_dtype} cache": rounded, "int8 activations": unrounded + int8}
    serve = (sys.executable, "-m", "accelerate_awq", "serve", args.model, "--device", "cpu", "--no-speculate")
    with ExitStack() as stack:
        field = {name: start(stack, *serve, *flags) for name, flags in settings.items()}
        print(f"{Path(args.model).name} on {processor_name()}, {torch.get_num_threads()} threads")
        print(f"The cache holds {unrounded[-1]} tokens, or {rounded[-1]} rounded ones")
        rates: dict[str, list[float]] = {name: [] for name in field}
        for _ in range(args.rounds):
            prompts = synthetic(args.clients, args.prefill, args.decode, luck)
            for name, server in field.items():
                found = server.measure(prompts, args.clients)
                if found["errors"]:
                    raise RuntimeError(f"{name} failed: {found['errors']}")
                rates[name].append(found["tokens_per_s"])
        report(f"{args.clients} at once", rates, ["both"], "output tokens/s")


if __name__ == "__main__":
    main()
