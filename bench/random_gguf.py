"""A GGUF file with random weights in a model's shape, in the tensor types that `llama-quantize` picks for Q4_0."""

import math
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Kind
from transformers import PreTrainedConfig

_ARCHITECTURES = {"qwen3_moe": "qwen3moe", "glm4_moe_lite": "deepseek2"}  # whose names differ


class RandomWriter(gguf.GGUFWriter):
    random = np.random.default_rng(0)

    def add_matrix(self, name: str, *shape: int, kind: Kind = Kind.Q4_0) -> None:
        """`shape` ends with the outputs and the inputs."""
        weights, size = gguf.GGML_QUANT_SIZES[kind]
        count = math.prod(shape) // weights
        blocks = np.frombuffer(self.random.bytes(count * size), np.uint8).reshape(-1, size).copy()
        scale = {Kind.Q4_0: 0.1 * shape[-1] ** -0.5, Kind.Q8_0: 3e-4, Kind.Q6_K: 2e-5}[kind]
        signed = (scale * self.random.choice([-1, 1], (len(blocks), 1))).astype(np.float16).view(np.uint8)
        blocks[:, slice(-2, None) if kind == Kind.Q6_K else slice(2)] = signed
        self.add_tensor(f"{name}.weight", blocks.reshape(*shape[:-1], -1), raw_dtype=kind)

    def add_norm(self, name: str, width: int) -> None:
        self.add_tensor(f"{name}.weight", np.ones(width, np.float32))

    def add_mlp(self, layer: str, suffix: str, hidden: int, inner: int, stack: tuple[int, ...] = ()) -> None:
        for name, outputs, inputs in (("gate", inner, hidden), ("up", inner, hidden), ("down", hidden, inner)):
            self.add_matrix(f"{layer}.ffn_{name}{suffix}", *stack, outputs, inputs)

    def add_experts(self, layer: str, experts: int, hidden: int, inner: int) -> None:
        self.add_tensor(f"{layer}.ffn_gate_inp.weight", self.random.normal(0, 0.02, (experts, hidden)).astype("f4"))
        self.add_mlp(layer, "_exps", hidden, inner, (experts,))


def write_gguf(config: PreTrainedConfig, file: Path) -> None:
    writer = RandomWriter(file, _ARCHITECTURES.get(config.model_type, config.model_type), use_temp_file=True)
    hidden, vocabulary = config.hidden_size, config.vocab_size
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(hidden)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(vocabulary)
    writer.add_tokenizer_model("no_vocab")
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q4_0)

    head = Kind.Q6_K if hidden % 256 == 0 else Kind.Q8_0
    writer.add_matrix("token_embd", vocabulary, hidden, kind=head if config.tie_word_embeddings else Kind.Q4_0)
    if not config.tie_word_embeddings:
        writer.add_matrix("output", vocabulary, hidden, kind=head)
    writer.add_norm("output_norm", hidden)
    layers = [f"blk.{index}" for index in range(config.num_hidden_layers)]
    for layer in layers:
        writer.add_norm(f"{layer}.attn_norm", hidden)
        writer.add_norm(f"{layer}.ffn_norm", hidden)
    if config.model_type == "glm4_moe_lite":
        _add_latent_attention(writer, config, layers)
        _add_shared_and_routed_experts(writer, config, layers)
    else:
        _add_attention(writer, config, layers)
        _add_mlps(writer, config, layers)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_attention(writer: RandomWriter, config: PreTrainedConfig, layers: list[str]) -> None:
    hidden = config.hidden_size
    head_dim = getattr(config, "head_dim", None) or hidden // config.num_attention_heads
    queries, shared = head_dim * config.num_attention_heads, head_dim * config.num_key_value_heads
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(head_dim)
    writer.add_value_length(head_dim)
    for layer in layers:
        for name, outputs in (("attn_q", queries), ("attn_k", shared), ("attn_v", shared)):
            writer.add_matrix(f"{layer}.{name}", outputs, hidden)
            if config.model_type == "qwen2":
                writer.add_tensor(f"{layer}.{name}.bias", np.zeros(outputs, np.float32))
        writer.add_matrix(f"{layer}.attn_output", hidden, queries)
        if config.model_type == "qwen3_moe":
            writer.add_norm(f"{layer}.attn_q_norm", head_dim)
            writer.add_norm(f"{layer}.attn_k_norm", head_dim)


def _add_mlps(writer: RandomWriter, config: PreTrainedConfig, layers: list[str]) -> None:
    if config.model_type != "qwen3_moe":
        for layer in layers:
            writer.add_mlp(layer, "", config.hidden_size, config.intermediate_size)
        return
    writer.add_expert_count(config.num_experts)
    writer.add_expert_used_count(config.num_experts_per_tok)
    writer.add_expert_feed_forward_length(config.moe_intermediate_size)
    for layer in layers:
        writer.add_experts(layer, config.num_experts, config.hidden_size, config.moe_intermediate_size)


def _add_latent_attention(writer: RandomWriter, config: PreTrainedConfig, layers: list[str]) -> None:
    hidden, heads, latent = config.hidden_size, config.num_attention_heads, config.kv_lora_rank
    key, rotary, value = config.qk_nope_head_dim, config.qk_rope_head_dim, config.v_head_dim
    writer.add_head_count_kv(1)
    writer.add_key_length(latent + rotary)
    writer.add_value_length(latent)
    writer.add_key_length_mla(key + rotary)
    writer.add_value_length_mla(value)
    writer.add_rope_dimension_count(rotary)
    writer.add_q_lora_rank(config.q_lora_rank)
    writer.add_kv_lora_rank(latent)
    for layer in layers:
        writer.add_matrix(f"{layer}.attn_q_a", config.q_lora_rank, hidden)
        writer.add_norm(f"{layer}.attn_q_a_norm", config.q_lora_rank)
        writer.add_matrix(f"{layer}.attn_q_b", heads * (key + rotary), config.q_lora_rank)
        writer.add_matrix(f"{layer}.attn_kv_a_mqa", latent + rotary, hidden)
        writer.add_norm(f"{layer}.attn_kv_a_norm", latent)
        writer.add_matrix(f"{layer}.attn_k_b", heads, latent, key)
        writer.add_matrix(f"{layer}.attn_v_b", heads, value, latent)
        writer.add_matrix(f"{layer}.attn_output", hidden, heads * value)


def _add_shared_and_routed_experts(writer: RandomWriter, config: PreTrainedConfig, layers: list[str]) -> None:
    hidden, inner = config.hidden_size, config.moe_intermediate_size
    num_dense = config.mlp_layer_types.count("dense")
    writer.add_leading_dense_block_count(num_dense)
    writer.add_expert_count(config.n_routed_experts)
    writer.add_expert_used_count(config.num_experts_per_tok)
    writer.add_expert_shared_count(config.n_shared_experts)
    writer.add_expert_feed_forward_length(inner)
    writer.add_expert_gating_func(gguf.ExpertGatingFuncType.SIGMOID)
    for layer in layers[:num_dense]:
        writer.add_mlp(layer, "", hidden, config.intermediate_size)
    for layer in layers[num_dense:]:
        writer.add_experts(layer, config.n_routed_experts, hidden, inner)
        writer.add_mlp(layer, "_shexp", hidden, inner * config.n_shared_experts)
