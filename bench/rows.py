"""What further rows cost: the total decoding rate of each batch size over that of batch 1, in alternating rounds."""

import argparse
import statistics
import tempfile
from pathlib import Path

from accelerate_awq import load
from accelerate_awq.benchmark.measuring import rates
from accelerate_awq.benchmark.shapes import SHAPES, shape_config, write_checkpoint


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="qwen2.5-0.5b")
    parser.add_argument("--rows", type=int, nargs="+", default=[2, 4, 8, 16])
    parser.add_argument("--against", choices=SHAPES, help="compare with batch 1 of this shape instead")
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        models = {}
        for shape in {args.shape, args.against or args.shape}:
            (folder := Path(scratch, shape)).mkdir()
            write_checkpoint(shape_config(shape), folder)
            models[shape] = load(folder, speculate=False)
        cases = [(args.against or args.shape, 1), *((args.shape, rows) for rows in args.rows)]
        _, *rounds = ([rates(models[shape], rows, 4, 32)[1] for shape, rows in cases] for _ in range(1 + args.rounds))
    for index, (shape, rows) in enumerate(cases):
        ratios = sorted(found[index] / found[0] for found in rounds)
        line = f"{shape}, batch {rows:<3}{statistics.median(found[index] for found in rounds):7.1f} tokens/s"
        print(f"{line}   {statistics.median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})")


if __name__ == "__main__":
    main()
