"""Time the compilation of a decode step for CUDA, against the unquantised model in stock `torch.compile`. Needs no GPU.

usage: python bench/compile_time.py [--layers 32] [--rounds 1]
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from os import environ
from pathlib import Path


def compile_once(contender: str, layers: int) -> float:
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    import torch
    from torch._subclasses import FakeTensorMode
    from transformers import StaticCache

    from accelerate_awq.custom_ops import torch_compat
    from accelerate_awq.model_patches.hf_compat import CACHE_ARGUMENT
    from support import fake_cuda

    fake_cuda.install()
    model = fake_cuda.meta_model("llama", layers, quantized=contender == "ours")
    start = time.perf_counter()
    if contender == "ours":
        fake_cuda.compile_ours(model)
        return time.perf_counter() - start

    with FakeTensorMode(allow_non_fake_inputs=True):
        fake_cuda.move_to_fake_cuda(model)
        cache, config = StaticCache(config=model.config, max_cache_len=256), model.config
        for layer in cache.layers:
            layer.cumulative_length = torch.empty(1, dtype=torch.long, device="cuda:0")
        cache.early_initialization(
            1, config.num_key_value_heads, config.head_dim, torch.float16, torch.device("cuda:0")
        )
        tokens, positions = (torch.empty((1, 1), dtype=torch.long, device="cuda:0") for _ in range(2))
    options = torch_compat.mode_options("reduce-overhead") | fake_cuda.OPTIONS
    fake_cuda.compile_until_it_would_run(
        lambda *inputs: model(inputs[0], position_ids=inputs[1], **{CACHE_ARGUMENT: cache}).logits,
        (tokens, positions),
        lambda graph, inputs: torch_compat.compile_with_inductor(graph, inputs, options),
    )
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--only", choices=["ours", "stock"], help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.only:
        print(compile_once(args.only, args.layers))
        return

    def in_a_fresh_process(contender: str) -> float:
        with tempfile.TemporaryDirectory() as empty:
            caches = {"TRITON_CACHE_DIR": empty, "TORCHINDUCTOR_CACHE_DIR": empty}
            command = [sys.executable, __file__, "--only", contender, "--layers", str(args.layers)]
            return float(subprocess.check_output(command, env=environ | caches).split()[-1])

    rounds = [(in_a_fresh_process("ours"), in_a_fresh_process("stock")) for _ in range(args.rounds)]
    ours, stock = map(statistics.median, zip(*rounds, strict=True))
    print(f"accelerate_awq {ours:.0f} s, stock {stock:.0f} s, ratio {ours / stock:.2f}")


if __name__ == "__main__":
    main()
