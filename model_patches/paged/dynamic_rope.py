"""Rotary embeddings whose frequencies change as the text grows: "dynamic" and "longrope".

Their rule branches on a position's value and keeps state, so it runs eagerly before each step, and the graph reads
the frequencies from tensors of ours. The usual "longrope" has only two sets of them, and takes `long_rope.py` instead.
"""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from accelerate_awq.custom_ops.torch_compat import BUFFERS
from accelerate_awq.model_patches.proxies import with_changes


def is_dynamic_rope(module: nn.Module) -> bool:
    kind = vars(module).get("rope_type")
    return kind is not None and ("dynamic" in str(kind) or "longrope" in str(kind))


def dynamic_ropes(model: nn.Module) -> dict[str, nn.Module]:
    return {path: module for path, module in model.named_modules() if is_dynamic_rope(module)}


def frequencies_at(rotaries: Mapping[str, nn.Module], position: int, device: torch.device) -> dict[str, Tensor]:
    """Let each rotary see this position, as an eager step would."""
    position_ids, like = torch.tensor([[position]], device=device), torch.empty(0, device=device)
    for rotary in rotaries.values():
        for layer_type in rotary.rope_type if isinstance(rotary.rope_type, dict) else [None]:
            rotary.forward(like, position_ids, **({} if layer_type is None else {"layer_type": layer_type}))
    return {f"{path}.{name}": x for path, rotary in rotaries.items() for name, x in getattr(rotary, BUFFERS).items()}


def with_frequencies(model: PreTrainedModel, frequencies: Mapping[str, Tensor]) -> PreTrainedModel:
    paths = {rotary: path for path, rotary in dynamic_ropes(model).items()} if frequencies else {}

    def changes(module: nn.Module) -> dict[str, object]:
        return fixed_attributes(module, paths[module], frequencies) if module in paths else {}

    return with_changes(model, changes) if paths else model


def fixed_attributes(rotary: nn.Module, path: str, frequencies: Mapping[str, Tensor]) -> dict[str, object]:
    """Those of a copy that reads the `frequencies` under `path`, and does not change them."""
    fixed = dict.fromkeys(rotary.rope_type, "default") if isinstance(rotary.rope_type, dict) else "default"
    return {"rope_type": fixed, BUFFERS: {name: frequencies[f"{path}.{name}"] for name in getattr(rotary, BUFFERS)}}
