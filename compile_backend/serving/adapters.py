"""A model for each LoRA adapter, all on the same base weights."""

import copy
import os
from typing import Any

from transformers import PreTrainedModel

from accelerate_awq.model_patches.loading.adapters import refuse_misfit


def parse_adapters(options: list[str], base_name: str) -> dict[str, str]:
    paths: dict[str, str] = {}
    for option in options:
        name, _, path = option.partition("=")
        if not name or not path:
            raise ValueError(f"--lora is {option!r}. Give NAME=PATH, such as sql=./adapters/sql.")
        if name == base_name or name in paths:
            raise ValueError(f"--lora uses the name {name!r}, which is taken. Give each model its own.")
        paths[name] = os.path.expanduser(path)
    return paths


def with_adapter(model: PreTrainedModel, path: str) -> Any:
    """A copy of the modules, so that the base keeps its fused layers and no step has to switch adapters."""
    shared = {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers())}
    adapted: Any = copy.deepcopy(model, shared)
    try:
        report = adapted.load_adapter(path)
    except (OSError, ValueError, RuntimeError) as error:
        cure = "Give the folder that PEFT saved for an adapter of this model."
        raise ValueError(f"{path} does not load as an adapter ({str(error).strip()[:300]}). {cure}") from error
    refuse_misfit(path, report.missing_keys, report.unexpected_keys)
    return adapted.eval()
