"""Rotary embeddings whose frequencies change as the text grows: "dynamic" and "longrope".

Their rule branches on a position's value and keeps state, so it runs eagerly before each step, and the graph reads
the frequencies from tensors of ours.
"""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from accelerate_awq.model_patches.stand_ins import with_changes


def moving_rotaries(model: nn.Module) -> dict[str, Any]:
    kinds = {path: (module, str(vars(module).get("rope_type"))) for path, module in model.named_modules()}
    return {path: module for path, (module, kind) in kinds.items() if "dynamic" in kind or "longrope" in kind}


def frequencies_at(rotaries: dict[str, Any], position_ids: Tensor) -> dict[str, Tensor]:
    """Let each rotary see these positions, as an eager step would."""
    like = position_ids.new_empty(0, dtype=torch.float32)
    for rotary in rotaries.values():
        for layer_type in rotary.rope_type if isinstance(rotary.rope_type, dict) else [None]:
            rotary.forward(like, position_ids, **({} if layer_type is None else {"layer_type": layer_type}))
    return {f"{path}.{name}": tensor for path, rotary in rotaries.items() for name, tensor in rotary._buffers.items()}


def with_frequencies(model: PreTrainedModel, frequencies: dict[str, Tensor]) -> PreTrainedModel:
    paths = {rotary: path for path, rotary in moving_rotaries(model).items()} if frequencies else {}

    def changes(module: Any) -> dict[str, Any]:
        if module not in paths:
            return {}
        fixed = dict.fromkeys(module.rope_type, "default") if isinstance(module.rope_type, dict) else "default"
        buffers = {name: frequencies[f"{paths[module]}.{name}"] for name in module._buffers}
        return {"rope_type": fixed, "_buffers": buffers}

    return with_changes(model, changes) if paths else model
