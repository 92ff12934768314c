"""The supported families: for each its tiny config, and the fused ops in each of its layers."""

from support.models import tiny

FIVE = {"norm_linears": 1, "paged_attention": 1, "linear_residual": 2, "norm_gated": 1}
NORMED_OUTPUTS = {"norm_linears": 1, "paged_attention": 1, "norm_gated": 1, "awq_matmul": 2, "rms_norm": 2}
PARALLEL = {"paged_attention": 1, "linear_residual": 1, "awq_matmul": 3}
MIXTURE = {"top_experts": 1, "expert_gated": 1, "expert_matmul": 1, "mix_experts": 1}
EXPERTS = {"norm_linears": 2, "paged_attention": 1, "linear_residual": 1, "rms_norm": 1} | MIXTURE
WINDOW = {"head_dim": 32, "sliding_window": 6}
FACTORS = {"short_factor": [1.0] * 16, "long_factor": [4.0] * 16}


def rope(kind, **settings):
    """The 9 + 16 tokens of a test cross the limit of 16."""
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 1e4, "factor": 2.0, **settings}}


SHORT = {"original_max_position_embeddings": 16}
LONG = {"max_position_embeddings": 32}

FAMILIES = {
    "llama": ({"attention_bias": True, "mlp_bias": True}, FIVE),
    "llama with linear rope": (rope("linear"), FIVE),
    "llama with dynamic rope": (rope("dynamic") | {"max_position_embeddings": 16}, FIVE),
    "llama with yarn": (rope("yarn", **SHORT) | LONG, FIVE),
    "llama with longrope": (rope("longrope", **SHORT, **FACTORS) | LONG, FIVE),
    "llama with llama3 rope": (rope("llama3", **SHORT, low_freq_factor=1.0, high_freq_factor=4.0) | LONG, FIVE),
    "mistral": (WINDOW, FIVE),
    "qwen2": ({}, FIVE),
    "qwen3": ({"head_dim": 48}, FIVE),
    "phi3": ({"sliding_window": 6}, FIVE),
    "phi3 with a partial rotary": ({"partial_rotary_factor": 0.75}, FIVE),
    "gemma": ({"head_dim": 32}, FIVE),
    "gemma2": (WINDOW | {"attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 24}, NORMED_OUTPUTS),
    "gemma3_text": (WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}, NORMED_OUTPUTS),
    "olmo2": ({}, NORMED_OUTPUTS | {"rms_norm": 4}),
    "granite": (
        {"residual_multiplier": 0.5},
        {"norm_linears": 1, "paged_attention": 1, "norm_gated": 1, "awq_matmul": 2},
    ),
    "cohere": ({"logit_scale": 1.0}, FIVE),
    "starcoder2": ({}, {"norm_linears": 1, "paged_attention": 1, "linear_residual": 2, "awq_matmul": 1}),
    "gpt_neox": ({}, PARALLEL),
    "falcon": ({}, {"paged_attention": 1, "awq_matmul": 4}),
    "mixtral": ({"num_local_experts": 4}, EXPERTS),
    "qwen3_moe": ({"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 64}, EXPERTS),
}


def tiny_of(row):
    return tiny(row.split()[0], **FAMILIES[row][0])
