"""The LoRA adapters that a server offers as further models. All are attached to the one model."""

import os
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from accelerate_awq.compiler.fingerprint import all_modules
from accelerate_awq.model_patches.adapters import LoraAdapters, NotPlainLora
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


def load_adapters(model: Any, paths: dict[str, str]) -> dict[str, str]:
    """Attach them all. Returns PEFT's name for each, since it would not take every name that a client may use."""
    if paths and getattr(model, "peft_config", None):
        raise ValueError("The model is an adapter itself. Serve its base model, and give this one with --lora too.")
    names = {}
    for index, (name, path) in enumerate(paths.items()):
        names[name] = f"served_{index}"
        _load(model, path, names[name])
    return names


def _load(model: Any, path: str, name: str) -> None:
    before = _base_weights(model)
    try:
        report = model.load_adapter(path, name)
    except (OSError, ValueError, RuntimeError) as error:
        cure = "Give the folder that PEFT saved for an adapter of this model."
        raise ValueError(f"{path} does not load as an adapter ({str(error).strip()[:300]}). {cure}") from error
    try:
        LoraAdapters.of(model.eval(), all_modules(model))
    except NotPlainLora as error:
        raise _cannot_share(path, str(error)) from None
    missing = [key for key in report.missing_keys if name in key.split(".")]  # older transformers lists all adapters'
    refuse_misfit(path, missing, report.unexpected_keys)
    after = _base_weights(model)
    for key, weight in before.items():
        if not weight.is_set_to(after[key]) and not torch.equal(weight, after[key]):
            raise _cannot_share(path, f"it changes the model's own {key}")


def _base_weights(model: PreTrainedModel) -> dict[str, Tensor]:
    """Under the names that they have without adapters."""
    tensors = (*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False))
    return {key.replace(".base_layer.", "."): weight.detach() for key, weight in tensors}


def _cannot_share(path: str, reason: str) -> ValueError:
    problem = f"{path} cannot share a batch with the model, because {reason}."
    return ValueError(f"{problem} Give it a server of its own: accelerate-awq serve {path}")
