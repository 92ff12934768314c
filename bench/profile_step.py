"""Where the time of a decoded token goes on the CPU, on random weights in a model's shape."""

import argparse
import tempfile
import time
from collections import Counter
from pathlib import Path

import torch

from accelerate_awq import load
from accelerate_awq.benchmark.measuring import Clock, read_bandwidth
from accelerate_awq.benchmark.shapes import SHAPES, shape_config, write_checkpoint


class Profiling(Clock):
    """Profiles the steps from the third on, by when the request's own set-up is over."""

    def __init__(self) -> None:
        super().__init__()
        self.profile = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU])

    def put(self, value: torch.Tensor) -> None:
        if len(self.times) == 2:
            self.profile.start()
        super().put(value)

    def end(self) -> None:
        self.profile.stop()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="qwen2.5-0.5b")
    parser.add_argument("--prompt", type=int, default=4)
    parser.add_argument("--tokens", type=int, default=128)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        write_checkpoint(shape_config(args.shape), Path(folder))
        model, prompt = load(folder, device_map="cpu", speculate=False), torch.randint(1000, (1, args.prompt))
        model.generate(prompt[:, :4], max_new_tokens=8)
        clock = Profiling()
        model.generate(prompt, max_new_tokens=args.tokens + 2, streamer=clock)
        plain, start = Clock(), time.perf_counter()
        model.generate(prompt, max_new_tokens=args.tokens + 2, streamer=plain)

    parts = Counter()
    for event in clock.profile.key_averages():
        if event.key.startswith("accelerate_awq_"):
            parts[event.key.partition("::")[2]] += event.self_cpu_time_total / 1e3 / args.tokens
    total = (clock.times[-1] - clock.times[2]) * 1e3 / args.tokens
    parts["all else, with the profiler's own time"] = total - parts.total()
    for name, milliseconds in parts.most_common():
        print(f"{name:<40}{milliseconds:6.2f} ms")
    print(f"{'a token, not profiled':<40}{(plain.times[-1] - plain.times[2]) * 1e3 / args.tokens:6.2f} ms")
    print(f"{'the prompt':<40}{(plain.times[1] - start) * 1e3:6.2f} ms")
    print(f"{'the first step, with its set-up':<40}{(plain.times[2] - plain.times[1]) * 1e3:6.2f} ms")
    print(f"memory reads at {read_bandwidth(model.device) / 1e9:.0f} GB/s")


if __name__ == "__main__":
    main()
