"""Random weights in the shape of a published model. Speed depends on shapes only, so nothing is downloaded."""

import torch
from transformers import AutoModelForCausalLM, PreTrainedModel, Qwen2Config

QWEN_05B = Qwen2Config(
    hidden_size=896,
    intermediate_size=4864,
    num_hidden_layers=24,
    num_attention_heads=14,
    num_key_value_heads=2,
    vocab_size=151936,
    tie_word_embeddings=True,
)


def random_model(dtype: torch.dtype) -> PreTrainedModel:
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(Qwen2Config(**QWEN_05B.to_dict()), dtype=dtype).eval()
