"""Quantising while half of the cores are busy, over one thread in the same conditions, in alternating rounds."""

import argparse
import copy
import time

import torch
from busy import busy_processes
from race import report
from transformers import AutoModelForCausalLM, AutoTokenizer

from accelerate_awq import quantize
from accelerate_awq.custom_ops.cpu.cores import usable_cores


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--layers", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=3)
    args, cores = parser.parse_args(), usable_cores().count
    model = AutoModelForCausalLM.from_pretrained(args.model, num_hidden_layers=args.layers)
    tokenizer = AutoTokenizer.from_pretrained(args.model)

    def layers_per_minute(threads: int) -> float:
        torch.set_num_threads(threads)
        fresh, start = copy.deepcopy(model), time.perf_counter()
        quantize(fresh, tokenizer)
        return 60 * args.layers / (time.perf_counter() - start)

    field = {"all threads": cores, "one thread": 1}
    with busy_processes(cores // 2):
        rounds = [{name: layers_per_minute(threads) for name, threads in field.items()} for _ in range(args.rounds)]
    report("half busy", {name: [found[name] for found in rounds] for name in field}, ["all threads"], "layers/minute")


if __name__ == "__main__":
    main()
