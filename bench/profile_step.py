"""Where the time of a decoded token goes, kernel by kernel, on random weights in a model's shape."""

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
        self.profile = torch.profiler.profile()

    def put(self, value: torch.Tensor) -> None:
        if len(self.times) == 2:
            self.profile.start()
        super().put(value)

    def end(self) -> None:
        self.profile.stop()


def profile(folder: Path, device: str, prompt_len: int, tokens: int, batch: int) -> str:
    model = load(folder, device_map=device, speculate=False)
    plain, clock = [Clock() for _ in range(3)], Profiling()
    for streamer in (*plain, clock):
        prompt, start = torch.randint(1000, (batch, prompt_len), device=device), time.perf_counter()
        model.generate(prompt, max_new_tokens=tokens + 2, streamer=streamer)
        streamer.times[0] = start

    parts = Counter()
    for event in clock.profile.key_averages():
        if device != "cpu" and event.device_type != torch.autograd.DeviceType.CPU:
            parts[f"{event.key[:60]} x{event.count / tokens:.0f}"] += event.self_device_time_total / 1e3 / tokens
        elif device == "cpu" and event.key.startswith("accelerate_awq_"):
            parts[event.key.partition("::")[2]] += event.self_cpu_time_total / 1e3 / tokens
    total, times = (clock.times[-1] - clock.times[2]) * 1e3 / tokens, plain[-1].times
    parts["all else, with the profiler's own time"] = total - parts.total()
    rows = dict(parts.most_common()) | {
        "a token, not profiled": (times[-1] - times[2]) * 1e3 / tokens,
        "the prompt": (times[1] - times[0]) * 1e3,
        "the first step, with its set-up": (times[2] - times[1]) * 1e3,
    }
    lines = [f"{milliseconds:9.3f} ms  {name}" for name, milliseconds in rows.items()]
    return "\n".join([*lines, f"memory reads at {read_bandwidth(model.device) / 1e9:.0f} GB/s"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="qwen2.5-0.5b")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--prompt", type=int, default=4)
    parser.add_argument("--tokens", type=int, default=128)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        write_checkpoint(shape_config(args.shape), Path(folder))
        print(profile(Path(folder), args.device, args.prompt, args.tokens, args.batch))


if __name__ == "__main__":
    main()
