"""One transformers model in a process of its own. It answers each line's scenario with tokens/s and notes.

usage: python contender.py KIND FOLDER DEVICE
"""

import json
import queue
import sys
import threading
import time
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

SAMPLING = {"do_sample": True, "temperature": 0.7, "top_k": 20, "top_p": 0.8, "repetition_penalty": 1.1}
SETTINGS = {
    "ours": {},
    "ours-int8": {"activations": "int8"},
    "ours-kv-int8": {"kv_cache_dtype": "int8"},
    "ours-kv-int4": {"kv_cache_dtype": "int4"},
}


class Stream:
    """Hands tokens to another thread as `TextIteratorStreamer` does, and notes when."""

    def __init__(self) -> None:
        self.times: list[float] = []
        self.tokens: queue.Queue[Any] = queue.Queue()

    def put(self, value: torch.Tensor) -> None:
        self.times.append(time.perf_counter())
        self.tokens.put(value)

    def end(self) -> None:
        self.tokens.put(None)


class Tinygemm(torch.nn.Module):
    """PyTorch's own int4 matmul, as gpt-fast and torchao use it, on random codes."""

    def __init__(self, layer: torch.nn.Linear) -> None:
        from accelerate_awq.custom_ops.torch_compat import int4_matmul, pack_int4

        super().__init__()
        self.matmul, self.bias, weight = int4_matmul, layer.bias, layer.weight
        self.register_buffer("codes", pack_int4(torch.randint_like(weight, 1, 16, dtype=torch.uint8)))
        self.register_buffer("scales_and_zeros", weight.new_zeros((layer.in_features // 128, layer.out_features, 2)))
        self.scales_and_zeros[..., 0] = 0.1 * layer.in_features**-0.5

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = self.matmul(x.flatten(0, -2), self.codes, 128, self.scales_and_zeros).unflatten(0, x.shape[:-1])
        return y if self.bias is None else y + self.bias


def open_model(kind: str, folder: str, device: str = "cpu") -> tuple[Any, dict[str, Any]]:
    """Given a 4-bit checkpoint, the kinds "eager", "compiled" and "tinygemm" take only its shape."""
    if kind.startswith("ours"):
        from accelerate_awq import load

        # Random weights repeat themselves, which would flatter speculation.
        return load(folder, device_map=device, speculate=False, **SETTINGS[kind]), {}
    if kind == "gptqmodel":
        return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16, device_map=device), {}
    config = AutoConfig.from_pretrained(folder)
    needs_bfloat16 = device == "cpu" or kind == "tinygemm" or hasattr(config, "num_experts")  # for their fast kernels
    dtype = torch.bfloat16 if needs_bfloat16 else torch.float16
    if vars(config).pop("quantization_config", None):
        with torch.device(device):
            model = AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    else:
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).to(device)
    if kind == "eager":
        return model, {}
    if kind == "tinygemm":  # holding only paths frees each 16-bit layer as it is replaced
        for path in [path for path, layer in model.model.named_modules() if isinstance(layer, torch.nn.Linear)]:
            model.model.set_submodule(path, Tinygemm(model.model.get_submodule(path)))
        torch.cuda.empty_cache()
    from transformers import CompileConfig

    compiling = CompileConfig(mode="default" if device == "cpu" else "reduce-overhead")
    compiling._compile_all_devices = True
    return model, {"cache_implementation": "static", "compile_config": compiling}


def rate(
    model: Any,
    options: dict[str, Any],
    batch: int,
    prompt: int,
    new: int,
    streamed: bool = False,
    sampled: bool = False,
) -> float:
    """After a short prompt the whole call counts. After a long one, the time from the first new token on."""
    ids, stream = torch.randint(1000, (batch, prompt), device=model.device), Stream()
    options = options | (SAMPLING if streamed or sampled else {"do_sample": False})
    options |= {"attention_mask": torch.ones_like(ids), "max_new_tokens": new, "streamer": stream}
    start = time.perf_counter()
    if streamed:
        worker = threading.Thread(target=model.generate, args=(ids,), kwargs=options)
        worker.start()
        while stream.tokens.get(timeout=600) is not None:
            pass
        worker.join()
    else:
        model.generate(ids, **options)
    if new > 1 and prompt > 16:
        return batch * (new - 1) / (stream.times[-1] - stream.times[1])
    return batch * (prompt if new == 1 else new) / (time.perf_counter() - start)


def explained(model: Any) -> dict[str, Any]:
    """What fell back, and where activations are rounded."""
    from accelerate_awq import explain

    report = explain(model)
    listed = [line.strip() for line in report.rpartition("\nfallbacks")[2].splitlines()]
    activations = report.partition("\nactivations")[2].partition("\n")[0].strip()
    return {"fallbacks": [] if listed == ["none"] else listed, "activations": activations}


def main(kind: str, folder: str, device: str) -> None:
    model, options = open_model(kind, folder, device)
    replay, replays = torch.cuda.CUDAGraph.replay, []
    torch.cuda.CUDAGraph.replay = lambda graph: replays.append(replay(graph))
    for line in sys.stdin:
        replays.clear()
        scenario = json.loads(line)
        if "threads" in scenario:
            torch.set_num_threads(scenario.pop("threads"))
        found = rate(model, options, **scenario)
        notes = {"replays": len(replays)} | (explained(model) if kind.startswith("ours") else {"fallbacks": []})
        print("rate", found, json.dumps(notes), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
