"""The contenders of a race, and the files with random weights that they read."""

import json
import math
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM, PreTrainedConfig

Scenario = dict[str, Any]


class Worker:
    """A script in a process of its own, which answers each scenario with a rate, and perhaps notes on that run."""

    def __init__(self, python: str, script: str, *arguments: object) -> None:
        command = [python, str(Path(__file__).with_name(script)), *map(str, arguments)]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self.notes: dict[str, Any] = {}

    def rate(self, scenario: Scenario) -> float:
        print(json.dumps(scenario), file=self._process.stdin, flush=True)
        for line in self._process.stdout:
            if line.startswith("rate "):
                rate, _, notes = line.removeprefix("rate ").partition(" ")
                self.notes = json.loads(notes or "{}")
                return float(rate)
        raise RuntimeError(f"This stopped: {' '.join(self._process.args)}")

    def close(self) -> None:
        self._process.communicate()


class Transformers(Worker):
    def __init__(self, kind: str, folder: Path, python: str = sys.executable, device: str = "cpu") -> None:
        super().__init__(python, "contender.py", kind, folder, device)


class LlamaCpp:
    """Its benchmarks neither sample nor stream, and leave the prompt out of a decode rate."""

    def __init__(self, programs: Path, model: Path) -> None:
        self._programs, self._common = programs, ["-m", str(model), "-t", str(torch.get_num_threads())]

    def rate(self, scenario: Scenario) -> float:
        batch, prompt, new = scenario["batch"], scenario["prompt"], scenario["new"]
        if batch > 1:
            sizes = ["-npl", batch, "-npp", prompt, "-ntg", new, "-c", 2048]
            output = self._run("llama-batched-bench", *sizes, "--output-format", "jsonl")
            return json.loads(next(line for line in output.splitlines() if line.startswith("{")))["speed_tg"]
        sizes = ["-p", prompt, "-n", 0, "--no-warmup"] if new == 1 else ["-p", 0, "-n", new, "-d", prompt]
        return json.loads(self._run("llama-bench", *sizes, "-r", 1, "-o", "json"))[0]["avg_ts"]

    def close(self) -> None:
        """Each run was a process of its own."""

    def _run(self, program: str, *arguments: object) -> str:
        command = [str(self._programs / program), *self._common, *map(str, arguments)]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


class IkLlamaCpp(LlamaCpp):
    """With its weights repacked at run time and without; the better counts."""

    def rate(self, scenario: Scenario) -> float:
        batch, prompt, new = scenario["batch"], scenario["prompt"], scenario["new"]
        if batch > 1:
            output = self._run("llama-batched-bench", "-npl", batch, "-npp", prompt, "-ntg", new, "-c", 2048, "-rtr")
            return float([line for line in output.splitlines() if line.startswith("|")][-1].split("|")[8])
        sizes = ["-p", prompt] if new == 1 else ["-p", 0, "-gp", f"{prompt},{new}"]
        runs = (self._run("llama-bench", *sizes, "-n", 0, "-r", 1, "-rtr", on, "-o", "json") for on in (0, 1))
        return max(json.loads(output[output.index("[\n") :])[0]["avg_ts"] for output in runs)


def write_unquantised(config: PreTrainedConfig, folder: Path) -> None:
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)


def write_gguf(config: PreTrainedConfig, file: Path) -> None:
    """The tensor types are those that `llama-quantize` picks for Q4_0."""
    import gguf

    kinds, random = gguf.GGMLQuantizationType, np.random.default_rng(0)
    hidden, inner, vocabulary = config.hidden_size, config.intermediate_size, config.vocab_size
    head_dim = getattr(config, "head_dim", None) or hidden // config.num_attention_heads
    queries, shared = head_dim * config.num_attention_heads, head_dim * config.num_key_value_heads
    is_mixture = config.model_type == "qwen3_moe"
    writer = gguf.GGUFWriter(file, config.model_type.replace("_", ""), use_temp_file=True)
    writer.add_key_length(head_dim)
    writer.add_value_length(head_dim)
    if is_mixture:
        writer.add_expert_count(config.num_experts)
        writer.add_expert_used_count(config.num_experts_per_tok)
        writer.add_expert_feed_forward_length(config.moe_intermediate_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(hidden)
    writer.add_feed_forward_length(inner)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(vocabulary)
    writer.add_tokenizer_model("no_vocab")
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q4_0)

    def matrix(name: str, outputs: int, inputs: int, kind: Any = kinds.Q4_0, stack: tuple[int, ...] = ()) -> None:
        weights, size = gguf.GGML_QUANT_SIZES[kind]
        count = math.prod(stack) * outputs * inputs // weights
        blocks = np.frombuffer(random.bytes(count * size), np.uint8).reshape(-1, size).copy()
        scale = {kinds.Q4_0: 0.1 * inputs**-0.5, kinds.Q8_0: 3e-4, kinds.Q6_K: 2e-5}[kind]
        signed = (scale * random.choice([-1, 1], (len(blocks), 1))).astype(np.float16).view(np.uint8)
        blocks[:, slice(-2, None) if kind == kinds.Q6_K else slice(2)] = signed
        writer.add_tensor(f"{name}.weight", blocks.reshape(*stack, outputs, -1), raw_dtype=kind)

    head = kinds.Q6_K if hidden % 256 == 0 else kinds.Q8_0
    matrix("token_embd", vocabulary, hidden, head if config.tie_word_embeddings else kinds.Q4_0)
    if not config.tie_word_embeddings:
        matrix("output", vocabulary, hidden, head)
    writer.add_tensor("output_norm.weight", np.ones(hidden, np.float32))
    for layer in (f"blk.{index}" for index in range(config.num_hidden_layers)):
        for name in ("attn_norm", "ffn_norm"):
            writer.add_tensor(f"{layer}.{name}.weight", np.ones(hidden, np.float32))
        for name, outputs in (("attn_q", queries), ("attn_k", shared), ("attn_v", shared)):
            matrix(f"{layer}.{name}", outputs, hidden)
            if config.model_type == "qwen2":
                writer.add_tensor(f"{layer}.{name}.bias", np.zeros(outputs, np.float32))
        matrix(f"{layer}.attn_output", hidden, queries)
        suffix, width, stack = "", inner, ()
        if is_mixture:
            suffix, width, stack = "_exps", config.moe_intermediate_size, (config.num_experts,)
            writer.add_tensor(f"{layer}.ffn_gate_inp.weight", random.normal(0, 0.02, (*stack, hidden)).astype("f4"))
            for name in ("attn_q_norm", "attn_k_norm"):
                writer.add_tensor(f"{layer}.{name}.weight", np.ones(head_dim, np.float32))
        for name, outputs, inputs in (("gate", width, hidden), ("up", width, hidden), ("down", hidden, width)):
            matrix(f"{layer}.ffn_{name}{suffix}", outputs, inputs, stack=stack)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
