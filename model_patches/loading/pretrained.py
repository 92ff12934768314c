"""`from_pretrained` with the cases that it gets wrong in silence: old AWQ folders, and weights left random."""

import json
import os
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel
from transformers.utils import cached_file

from accelerate_awq.custom_ops.notices import first_line
from accelerate_awq.model_patches import hf_compat
from accelerate_awq.model_patches.errors import CheckpointError
from accelerate_awq.model_patches.loading.files import read_headers, weight_files
from accelerate_awq.model_patches.loading.plan import CODE_TENSORS, listed

_HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")


def load_pretrained(name_or_path: str | os.PathLike[str], **options: Any) -> PreTrainedModel:
    """A causal language model on the best device, unless `options` place it, with every weight from its files."""
    name = os.path.expanduser(name_or_path)
    hub = {key: options[key] for key in _HUB_OPTIONS if key in options}
    folder = Path(name, options.get("subfolder") or "")
    if folder.is_dir():
        if "config" not in options and not any((folder / f).is_file() for f in ("config.json", "adapter_config.json")):
            raise CheckpointError(f"{folder} has no config.json. Name the folder that holds the model's files.")
        read_headers(weight_files(folder))
    elif folder.exists() or folder.is_absolute() or name.startswith("."):
        raise CheckpointError(f"{folder} is not a folder. Name a checkpoint's folder, or a model on the hub.")

    if (legacy := _legacy_settings(name, hub)) is not None:
        options = _with_settings(name, legacy, options, hub)
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is not None and not options.keys() & {"device_map", "tp_plan", "distributed_config"}:
        options = options | {"device_map": accelerator.type}

    loaded: Any = AutoModelForCausalLM.from_pretrained(name, **options | {"output_loading_info": True})
    model, report = loaded
    if random := sorted(report["missing_keys"]):
        raise CheckpointError(
            f"{name} has no values for {listed(random)}, which would be left random. If the checkpoint is quantised, "
            "its config.json needs a quantization_config; otherwise download it again."
        )
    return model


def placed_on(device: str | None) -> dict[str, Any]:
    """The option of `load_pretrained` that puts a model on the device that the user named, if any."""
    return {} if device is None else {"device_map": usable_device(device)}


def usable_device(device: str | None) -> torch.device:
    """The device that the user named, or the best one."""
    try:
        return torch.empty(
            0, device=device or torch.accelerator.current_accelerator(check_available=True) or "cpu"
        ).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ValueError(f"The device {device!r} cannot be used ({first_line(error)}). Try cpu.") from error


def refuse_random_weights(model: PreTrainedModel) -> None:
    """Raise if `model` came from 4-bit files whose config.json does not say so: its layers then hold noise."""
    if getattr(model, "is_quantized", False) or not hf_compat.came_from_files(model) or not model.name_or_path:
        return
    try:
        config = cached_file(model.name_or_path, "config.json", local_files_only=True)
        if config is None or "quantization_config" in json.loads(Path(config).read_text(encoding="utf-8")):
            return
        stored = read_headers(weight_files(Path(config).parent))
    except (OSError, ValueError):  # the files are gone or have changed, so they say nothing about this model
        return
    if any(name.endswith(CODE_TENSORS) for name in stored):
        raise CheckpointError(
            f"{model.name_or_path} holds 4-bit weights, but its config.json has no quantization_config, so "
            f"from_pretrained left those layers random. Use accelerate_awq.load({str(model.name_or_path)!r}), "
            "which reads quant_config.json too."
        )


def _legacy_settings(name: str, hub: dict[str, Any]) -> Path | None:
    """The quant_config.json in which early AutoAWQ kept its settings, if there is one."""
    try:
        file = cached_file(name, "quant_config.json", **hub)
    except OSError:  # from_pretrained reports a model that cannot be reached
        return None
    return None if file is None else Path(file)


def _with_settings(name: str, file: Path, options: dict[str, Any], hub: dict[str, Any]) -> dict[str, Any]:
    """`options`, with a config that has `file`'s settings unless config.json has its own."""
    given = options.get("config")
    config = given or AutoConfig.from_pretrained(name, trust_remote_code=options.get("trust_remote_code"), **hub)
    if getattr(config, "quantization_config", None):
        return options
    try:
        settings = {**json.loads(file.read_bytes()), "quant_method": "awq"}
    except (ValueError, TypeError) as error:
        raise CheckpointError(f"{file} is not a JSON object ({error}). Download it again.") from error
    # from_pretrained applies overrides such as `sliding_window=` only to a config that it reads itself.
    overrides = {key: options[key] for key in options.keys() & config.to_dict().keys() - {"dtype"}}
    config = type(config).from_dict(config.to_dict() | overrides | {"quantization_config": settings})
    return {key: value for key, value in options.items() if key not in overrides} | {"config": config}
