"""One model over several batch sizes and lengths, and then the same model unquantised."""

import gc
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from accelerate_awq.benchmark.measuring import peak_bytes, rates, read_bandwidth, step_bytes
from accelerate_awq.custom_ops.devices import device_for
from accelerate_awq.custom_ops.runtime.chips import chip_of, has_bfloat16_matmul, processor_name
from accelerate_awq.custom_ops.runtime.memory import free_bytes
from accelerate_awq.custom_ops.runtime.notices import long_step
from accelerate_awq.model_patches.layers.linear import awq_layers

Case = tuple[int, int, int]  # batch size, prefill length, decode length


def measure(open_model: Callable[[], Any], cases: Sequence[Case], rounds: int, baseline: bool) -> dict[str, Any]:
    start = time.perf_counter()
    model = open_model()
    loaded = time.perf_counter()
    rates(model, 1, 8, 4)
    where = model.device
    report: dict[str, Any] = {
        "device": f"{processor_name()}, {torch.get_num_threads()} threads"
        if where.type == "cpu"
        else chip_of(where).name,
        "kernels": device_for(where).kernels.description,
        "dtype": _name(model.dtype),
        "load_s": loaded - start,
        "first_answer_s": time.perf_counter() - loaded,
        "bandwidth_gb_per_s": read_bandwidth(where) / 1e9,
        "rows": [],
    }
    for batch, prefill, decode in cases:
        row = _row(model, (batch, prefill, decode), rounds)
        read = step_bytes(model, batch, prefill + decode // 2) * row["decode_tokens_per_s"] / batch
        sizes = {"batch": batch, "prefill_length": prefill, "decode_length": decode}
        report["rows"].append(sizes | row | {"bandwidth_share": read / 1e9 / report["bandwidth_gb_per_s"]})

    report["unquantised"] = _make_stock(model) if baseline else "not asked for"
    if report["unquantised"] == _name(model.dtype):
        for row, case in zip(report["rows"], cases, strict=True):
            row["unquantised"] = _row(model, case, rounds)
    return report


def _row(model: Any, case: Case, rounds: int) -> dict[str, Any]:
    found: list[tuple[float, float]] = []

    def run(count: int) -> None:
        found.extend(rates(model, *case) for _ in range(count))

    with long_step("Measuring batch {}, prefill {}, decode {}".format(*case)):
        if model.device.type == "cpu":  # no shape of its own to tune or record
            rates(model, case[0], 8, 4)
        else:
            run(4)  # a graph is first replayed in its fourth call
        peak = peak_bytes(model.device, partial(run, rounds))
    prefill, decode = map(statistics.median, zip(*found[-rounds:], strict=True))
    return {"prefill_tokens_per_s": prefill, "decode_tokens_per_s": decode, "peak_bytes": peak}


def _make_stock(model: Any) -> str:
    """Turn `model` into unquantised eager transformers, in the dtype that serves that best. Returns it, or why not."""
    dtype = model.dtype
    if model.device.type == "cpu" and dtype != torch.float32:
        dtype = torch.bfloat16 if has_bfloat16_matmul() else torch.float32
    weights = sum(layer.in_features * layer.out_features for layer in awq_layers(model).values())
    needed = (weights + sum(parameter.numel() for parameter in model.parameters())) * dtype.itemsize
    vars(model).pop("generate", None)
    gc.collect()
    if needed * 1.2 > (free := free_bytes(model.device)):
        return f"does not fit: it needs {needed / 1e9:.1f} GB, and {free / 1e9:.1f} GB are free"
    if weights:
        model.dequantize()
    model.to(dtype)
    return _name(dtype)


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
