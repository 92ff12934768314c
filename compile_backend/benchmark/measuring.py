"""Rates, memory and bandwidth, measured through plain `generate`."""

import contextlib
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.generation.streamers import BaseStreamer

from accelerate_awq.custom_ops.tuning.timing import seconds
from accelerate_awq.custom_ops.weights.screen import BITS
from accelerate_awq.engine import cache_bytes_per_token
from accelerate_awq.generation.generate import Generate
from accelerate_awq.model_patches.paged.cache_specs import BLOCK_SIZE

_prompts = torch.Generator().manual_seed(0)  # no two are alike, so none is found in the prefix cache


class Clock(BaseStreamer):
    """The time at which the prompt went in, and then that of each new token."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, value: Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        """Nothing is held back."""


def rates(model: Any, batch: int, prefill: int, decode: int) -> tuple[float, float]:
    """Tokens per second in the prompt, and in the `decode` steps after it."""
    vocabulary = model.config.get_text_config(decoder=True).vocab_size
    prompt = torch.randint(vocabulary, (batch, prefill), generator=_prompts).to(model.device)
    clock = Clock()
    settings = {"do_sample": False, "num_beams": 1, "eos_token_id": None, "use_cache": True, "max_length": None}
    model.generate(
        prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=decode + 1, streamer=clock, **settings
    )
    start, first, *_, last = *clock.times, clock.times[-1]
    return batch * prefill / (first - start), batch * decode / (last - first)


def peak_bytes(device: torch.device, work: Callable[[], object]) -> int | None:
    """The most that tensors took on an accelerator during `work`, or that the whole process took on a CPU."""
    if device.type in ("cuda", "xpu"):
        torch.accelerator.reset_peak_memory_stats(device)
        work()
        return torch.accelerator.max_memory_allocated(device)
    with contextlib.suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")  # Linux starts the high-water mark afresh
    work()
    with contextlib.suppress(OSError):
        return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024
    return None


def read_bandwidth(device: torch.device) -> float:
    """Bytes per second with which the device sums a tensor that no cache holds."""
    block = torch.ones(128 << 20, device=device)
    return block.nbytes / min(seconds(torch.sum, (block,), 3) for _ in range(5))


def step_bytes(model: Any, batch: int, length: int) -> int:
    """What one step of the last request had to read: each weight once, the head or its screen, and the cache."""
    head = model.get_output_embeddings()
    skipped = {id(tensor) for tensor in (*head.parameters(), *head.buffers(), model.get_input_embeddings().weight)}
    body = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()) if id(tensor) not in skipped)
    generate = Generate.of(model)
    if generate is not None and generate.last_request is not None and generate.last_request.screened:
        body += head.weight.numel() * BITS // 8
    else:
        body += sum(tensor.nbytes for tensor in (*head.parameters(), *head.buffers()))
    return int(body + batch * length * _cache_bytes_per_token(model, generate))


def _cache_bytes_per_token(model: Any, generate: Generate | None) -> int:
    """Only its engine knows whether a model got the rounded cache that was asked for."""
    last = None if generate is None else generate.last_request
    if generate is None or last is None or not last.compiled or not generate.engines.config.kv_cache_bits:
        return cache_bytes_per_token(model)
    with generate.engines.session() as session:
        return sum(spec.block_bytes for spec in session.engine.report().attention_specs) // BLOCK_SIZE
