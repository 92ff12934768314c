"""Race `generate()` on Qwen2.5-0.5B's shape: an AWQ checkpoint with default arguments against unquantised bfloat16.

usage: python bench/decode.py [--rounds 5] [--tokens 64]
"""

import argparse
import statistics
import tempfile
import time

import torch
import transformers
from shapes import random_model
from transformers import PreTrainedModel

from accelerate_awq import explain, load, quantize


def tokens_per_second(model: PreTrainedModel, tokens: int) -> float:
    """Over the whole call, so the prompt and transformers' own work count against the rate."""
    prompt = torch.arange(100, 108, device=model.device)[None]
    start = time.perf_counter()
    output = model.generate(prompt, max_new_tokens=tokens, do_sample=False).cpu()
    return (output.shape[1] - prompt.shape[1]) / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--tokens", type=int, default=64)
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        quantize(random_model(torch.float16), method="rtn").save_pretrained(folder)
        ours = load(folder)
        stock = random_model(torch.bfloat16).to(ours.device)
        print(f"torch {torch.__version__}, transformers {transformers.__version__}, {torch.get_num_threads()} threads")
        print(explain(ours), end="\n\n")
        for model in (ours, stock):
            tokens_per_second(model, 4)
        rounds = [[tokens_per_second(model, args.tokens) for model in (ours, stock)] for _ in range(args.rounds)]

    ratios = sorted(fast / slow for fast, slow in rounds)
    for name, rates in zip(("accelerate_awq", "transformers, bfloat16"), zip(*rounds, strict=True), strict=True):
        print(f"{name:<24}{statistics.median(rates):7.1f} tokens/s")
    print(f"{'ratio':<24}{statistics.median(ratios):7.2f} (from {ratios[0]:.2f} to {ratios[-1]:.2f})")


if __name__ == "__main__":
    main()
