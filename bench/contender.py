"""One transformers model in a process of its own. It reads a scenario on each line, and answers with tokens/s.

usage: python contender.py KIND FOLDER    (only the kinds "ours" and "ours-int8" import accelerate_awq)
"""

import json
import queue
import sys
import threading
import time
from typing import Any

import torch
from transformers import AutoModelForCausalLM

SAMPLING = {"do_sample": True, "temperature": 0.7, "top_k": 20, "top_p": 0.8, "repetition_penalty": 1.1}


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


def open_model(kind: str, folder: str) -> tuple[Any, dict[str, Any]]:
    if kind.startswith("ours"):
        from accelerate_awq import load

        plain = {"speculate": False} if "speculate" in load.__kwdefaults__ else {}  # random weights repeat themselves
        return load(folder, device_map="cpu", activations="int8" if kind == "ours-int8" else None, **plain), {}
    if kind == "gptqmodel":
        return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16, device_map="cpu"), {}
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    if kind == "eager":
        return model, {}
    from transformers import CompileConfig

    compiling = CompileConfig(mode="default")
    compiling._compile_all_devices = True
    return model, {"cache_implementation": "static", "compile_config": compiling}


def rate(model: Any, options: dict[str, Any], batch: int, prompt: int, new: int, streamed: bool = False) -> float:
    """After a short prompt the whole call counts. After a long one, the time from the first new token on."""
    ids, stream = torch.randint(1000, (batch, prompt)), Stream()
    options = options | (SAMPLING if streamed else {"do_sample": False})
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


if __name__ == "__main__":
    loaded = open_model(*sys.argv[1:])
    for line in sys.stdin:
        print("rate", rate(*loaded, **json.loads(line)), flush=True)
