"""As contender.py, for OpenVINO GenAI with its defaults. It runs in an environment that has optimum-intel too.

usage: python openvino_contender.py UNQUANTISED_FOLDER THREADS
"""

import json
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import openvino
import openvino_genai

folder, threads = Path(sys.argv[1]), int(sys.argv[2])
export = ["export", "openvino", "--model", folder, "--task", "text-generation-with-past", "--disable-convert-tokenizer"]
export += ["--weight-format", "int4", "--group-size", "128", "--ratio", "1.0", folder / "openvino"]
subprocess.run([Path(sys.executable).with_name("optimum-cli"), *export], stdout=sys.stderr, check=True)
pipelines = [
    openvino_genai.LLMPipeline(folder / "openvino", "CPU", INFERENCE_NUM_THREADS=threads, ATTENTION_BACKEND=backend)
    for backend in ("PA", "SDPA")
]


def rate(pipeline: openvino_genai.LLMPipeline, batch: int, prompt: int, new: int, streamed: bool = False) -> float:
    ids, start = openvino.Tensor(np.random.default_rng().integers(1000, size=(batch, prompt))), time.perf_counter()
    result = pipeline.generate(ids, max_new_tokens=new, ignore_eos=True, eos_token_id=0, stop_token_ids={0})
    seconds = time.perf_counter() - start
    if new > 1 and prompt > 16:
        return batch * (new - 1) / (seconds - result.perf_metrics.get_ttft().mean / 1e3)
    return batch * (prompt if new == 1 else new) / seconds


for line in sys.stdin:
    print("rate", max(rate(pipeline, **json.loads(line)) for pipeline in pipelines), flush=True)
