"""What the prefix cache costs a new prompt: its speed over that with `prefix_cache=False`, in alternating rounds."""

import argparse
import time

import torch
from contender import Stream
from race import report

from accelerate_awq import accelerate_awq, load


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--prompt", type=int, default=20)
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 16], help="the lengths of the answers")
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    model = load(args.model)

    def rates(prefix_cache: bool, tokens: int) -> dict[str, float]:
        accelerate_awq(model, prefix_cache=prefix_cache, speculate=False)
        ids, stream = torch.randint(1000, (1, args.prompt)), Stream()
        start = time.perf_counter()
        model.generate(ids, do_sample=False, min_new_tokens=tokens, max_new_tokens=tokens, streamer=stream)
        return {"first token": 1 / (stream.times[1] - start), "whole call": 1 / (time.perf_counter() - start)}

    field = {"default": True, "prefix_cache=False": False}
    for tokens in args.tokens:
        _, *rounds = ({name: rates(on, tokens) for name, on in field.items()} for _ in range(1 + args.rounds))
        print(f"answers of {tokens} tokens")
        for part in ("first token", "whole call"):
            report(part, {name: [found[name][part] for found in rounds] for name in field}, ["default"], "a second")


if __name__ == "__main__":
    main()
