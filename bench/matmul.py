"""How many times as fast the 4-bit matmul is as an unquantised `torch.matmul`, in alternating calls on the CPU."""

import argparse
import statistics
import time

import torch
import torch.nn.functional as F

from accelerate_awq.custom_ops import ops
from accelerate_awq.custom_ops.ops.samples import Samples
from accelerate_awq.custom_ops.runtime.chips import has_bfloat16_matmul
from accelerate_awq.custom_ops.weights.layouts import PANELS

GROUP = 128


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--features", type=int, nargs=2, default=[2048, 4096], metavar=("IN", "OUT"))
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    (inputs, outputs), samples = args.features, Samples("cpu", torch.float16, PANELS.name)
    weight, dtype = samples.weight(inputs, outputs, GROUP), torch.bfloat16 if has_bfloat16_matmul() else torch.float32
    packed, dense = PANELS.pack(weight), weight.dequantize().to(dtype).contiguous()
    for rows in (1, 16, 64, 256, 1024, 4096):
        x, ratios = samples.floats(rows, inputs), []
        theirs = x.to(dtype)
        for _ in range(args.rounds):
            start = time.perf_counter()
            ops.awq_matmul(x, *packed, None, PANELS.name, GROUP, outputs)
            middle = time.perf_counter()
            F.linear(theirs, dense)
            ratios.append((time.perf_counter() - middle) / (middle - start))
        print(f"{rows:5} rows  {statistics.median(ratios):.2f} against {dtype}")


if __name__ == "__main__":
    main()
