"""Random AWQ checkpoints in the shapes of published models. Speed depends on shapes, not on values."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig

from accelerate_awq.model_patches.layers.experts import separate_experts
from accelerate_awq.model_patches.layers.stock_experts import stock_experts
from accelerate_awq.model_patches.loading.configs import AwqConfig

GROUP_SIZE = 128
_FIELDS = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
SHAPES: dict[str, tuple[str, tuple[int, ...], int, bool]] = {  # family, `_FIELDS`, vocabulary, whether the head is tied
    "qwen2.5-0.5b": ("qwen2", (896, 4864, 24, 14, 2), 151936, True),
    "qwen2.5-7b": ("qwen2", (3584, 18944, 28, 28, 4), 152064, False),
    "qwen2.5-14b": ("qwen2", (5120, 13824, 48, 40, 8), 152064, False),
    "llama-2-7b": ("llama", (4096, 11008, 32, 32, 32), 32000, False),
    "qwen3.5-0.8b": ("qwen3_5_text", (1024, 3584, 24, 8, 2), 248320, True),
    "qwen3-30b-a3b": ("qwen3_moe", (2048, 6144, 48, 32, 4), 151936, False),
    "qwen3-30b-a3b-4-layers": ("qwen3_moe", (2048, 6144, 4, 32, 4), 151936, False),
    "glm-4.7-flash-4-layers": ("glm4_moe_lite", (2048, 10240, 4, 20, 20), 154880, False),
}
_A3B = {"head_dim": 128, "num_experts": 128, "moe_intermediate_size": 768, "norm_topk_prob": True}
_OTHER_SETTINGS: dict[str, dict[str, Any]] = {
    "qwen3.5-0.8b": {"linear_num_key_heads": 16, "linear_num_value_heads": 16},
    "qwen3-30b-a3b": _A3B,
    "qwen3-30b-a3b-4-layers": _A3B,
}
_MIN_PACKED_OUTPUTS = 64  # narrower layers, such as a delta net's two gates, stay in 16 bits


def shape_config(name: str) -> PreTrainedConfig:
    if name.lower() not in SHAPES:
        raise ValueError(f"The shape {name!r} is unknown. Choose from {', '.join(SHAPES)}.")
    family, sizes, vocabulary, tied = SHAPES[name.lower()]
    settings: dict[str, Any] = dict(zip(_FIELDS, sizes, strict=True)) | _OTHER_SETTINGS.get(name.lower(), {})
    settings |= {"vocab_size": vocabulary, "tie_word_embeddings": tied, "max_position_embeddings": 32768}
    return AutoConfig.for_model(family, **settings, bos_token_id=None, eos_token_id=None, dtype="float16")


def write_checkpoint(config: PreTrainedConfig, folder: Path) -> None:
    """One file for each layer, so that no more than a layer is ever in memory."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
        separate_experts(model, stock_experts(model))
    generator = torch.Generator().manual_seed(0)
    layers = {f"model.layers.{index}": layer for index, layer in enumerate(model.model.layers)}
    others = {"model.embed_tokens": model.model.embed_tokens, "model.norm": model.model.norm}
    linears = {name: module for name, module in model.named_modules() if isinstance(module, nn.Linear)}
    dense = [name for name, module in linears.items() if module.out_features < _MIN_PACKED_OUTPUTS]
    files: dict[str, str] = {}
    for path, part in (layers | others | ({} if config.tie_word_embeddings else {"lm_head": model.lm_head})).items():
        tensors = {
            f"{name}.{kind}": tensor
            for name, module in part.named_modules(prefix=path)
            for kind, tensor in _random_tensors(module, path in layers and name not in dense, generator).items()
        }
        save_file(tensors, folder / f"{path}.safetensors", {"format": "pt"})
        files |= dict.fromkeys(tensors, f"{path}.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    described = {
        "architectures": [type(model).__name__],
        "quantization_config": AwqConfig(group_size=GROUP_SIZE, modules_to_not_convert=dense or None).to_dict(),
    }
    (folder / "config.json").write_text(json.dumps(config.to_dict() | described))


def _random_tensors(module: nn.Module, is_quantized: bool, generator: torch.Generator) -> dict[str, Tensor]:
    def normal(*shape: int) -> Tensor:
        return torch.empty(shape, dtype=torch.float16).normal_(0, 0.02, generator=generator)

    if not (is_quantized and isinstance(module, nn.Linear)):
        own = module.named_parameters(recurse=False)
        parameters = {name: normal(*own_one.shape) + (own_one.ndim == 1) for name, own_one in own}
        return parameters | {name: torch.zeros(x.shape) for name, x in module.named_buffers(recurse=False)}
    inputs, words, groups = module.in_features, module.out_features // 8, module.in_features // GROUP_SIZE
    tensors = {
        "qweight": torch.randint(-(2**31), 2**31, (inputs, words), dtype=torch.int32, generator=generator),
        # Zero points of 7 and 8 in turn centre the codes.
        "qzeros": torch.where(torch.arange(groups)[:, None] % 2 == 0, 0x77777777, -0x77777778).int().repeat(1, words),
        "scales": normal(groups, module.out_features).abs_().div_(20).add_(0.1 * inputs**-0.5),
    }
    return tensors | ({} if module.bias is None else {"bias": normal(module.out_features)})
