"""How fast a model decodes with a PEFT adapter on all its linear layers, against none, in alternating rounds."""

import argparse
import statistics
import tempfile
from pathlib import Path

import peft

from accelerate_awq import load
from accelerate_awq.benchmark.measuring import rates
from accelerate_awq.benchmark.shapes import SHAPES, shape_config, write_checkpoint


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="qwen2.5-0.5b")
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--prompt", type=int, default=4)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        write_checkpoint(shape_config(args.shape), Path(folder))
        plain, base = (load(folder, speculate=False) for _ in range(2))
        config = peft.LoraConfig(r=args.rank, target_modules="all-linear", task_type="CAUSAL_LM")
        models = plain, peft.get_peft_model(base, config).eval()  # in float32, as PEFT keeps adapters by default
        sizes = args.batch, args.prompt, args.tokens
        _, *rounds = ([rates(model, *sizes) for model in models] for _ in range(1 + args.rounds))
    for index, phase in enumerate(("prefill", "decode")):
        without, with_it = ([found[side][index] for found in rounds] for side in range(2))
        ratios = sorted(a / b for a, b in zip(with_it, without, strict=True))
        print(
            f"{phase:<8}{statistics.median(with_it):7.1f} against {statistics.median(without):7.1f} tokens/s: "
            f"{statistics.median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})"
        )


if __name__ == "__main__":
    main()
