"""`from_pretrained` with the cases that it gets wrong in silence: old AWQ folders, and weights left random."""

import os
import warnings
from pathlib import Path
from typing import Any

import torch
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    MODEL_MAPPING,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING as LOADERS
from transformers.utils import cached_file

from accelerate_awq.custom_ops.cpu.thread_count import limit_threads
from accelerate_awq.custom_ops.runtime.notices import first_line
from accelerate_awq.model_patches import hf_compat
from accelerate_awq.model_patches.errors import CheckpointError, MissingWeights
from accelerate_awq.model_patches.heads import in_task_head
from accelerate_awq.model_patches.loading.adapters import refuse_misfit
from accelerate_awq.model_patches.loading.files import old_weights_name, read_headers, weight_files
from accelerate_awq.model_patches.loading.mtp_tensors import keep_mtp_tensors
from accelerate_awq.model_patches.loading.plan import CODE_TENSORS, listed
from accelerate_awq.model_patches.loading.registry import reading_gptq
from accelerate_awq.model_patches.loading.settings import (
    check_json_files,
    marked_files,
    naming_unknown_values,
    optional_file,
    quantization_settings,
    read_config,
    read_generation_config,
    read_json,
)

_HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")
_STANDARD_ERRORS = 8
_CLASSIFIERS = {
    "ForSequenceClassification": AutoModelForSequenceClassification,
    "ForTokenClassification": AutoModelForTokenClassification,
}


def load_pretrained(name_or_path: str | os.PathLike[str], **options: Any) -> PreTrainedModel:
    """A decoder with its saved head and every weight from its files, on the best device unless `options` place it."""
    limit_threads()
    name = os.path.expanduser(name_or_path)
    hub = {key: options[key] for key in _HUB_OPTIONS if key in options}
    check_folder(name, options.get("subfolder"), needs_config="config" not in options)

    config = options.get("config")
    if config is None and optional_file(name, "config.json", hub) is not None:
        config = read_config(name, hub, options.get("trust_remote_code"))
    if isinstance(config, PreTrainedConfig):
        changes = {
            "quantization_config": quantization_settings(name, config, hub),
            "transformers_weights": old_weights_name(name, config, hub),
        }
        is_marked = "config" not in options and marked_files(Path(name, options.get("subfolder") or ""))
        if is_marked and "generation_config" not in options:
            options = options | {"generation_config": read_generation_config(name, hub)}
        if is_marked or any(changes.values()):
            options = _with_changes(config, {key: value for key, value in changes.items() if value}, options)
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is not None and not options.keys() & {"device_map", "tp_plan", "distributed_config"}:
        options = options | {"device_map": accelerator.type}

    first, *others = auto_classes(config)
    try:
        return _filled(first, name, config, options)
    except MissingWeights as error:
        if not others:
            raise
        missing = error.with_traceback(None)  # which frees that model
    try:
        model = _filled(others[0], name, config, options)
    except CheckpointError:
        raise missing from None
    warnings.warn(f"Only the text half of the model was loaded. {missing}", stacklevel=3)
    return model


def _filled(auto_class: Any, name: str, config: PreTrainedConfig | None, options: dict[str, Any]) -> PreTrainedModel:
    with reading_gptq(), naming_unknown_values(name, config):
        model, report = auto_class.from_pretrained(name, **options | {"output_loading_info": True})
    if getattr(model, "peft_config", None):  # then the report is the adapter's
        refuse_misfit(name, report["missing_keys"], report["unexpected_keys"])
    if random := sorted(report["missing_keys"]):
        raise MissingWeights(
            f"{name} has no values for {listed(random)}, which would be left random. If the checkpoint is quantised, "
            "its config.json needs a quantization_config; otherwise download it again."
        )
    keep_mtp_tensors(model, {key: options[key] for key in _HUB_OPTIONS if key in options})
    return model


def placed_on(device: str | None) -> dict[str, Any]:
    """The option of `load_pretrained` that puts a model on the device that the user named, if any."""
    return {} if device is None else {"device_map": usable_device(device)}


def usable_device(device: str | torch.device | None) -> torch.device:
    """The device that the user named, or the best one."""
    try:
        return torch.empty(
            0, device=device or torch.accelerator.current_accelerator(check_available=True) or "cpu"
        ).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ValueError(f"The device {device!r} cannot be used ({first_line(error)}). Try cpu.") from error


def refuse_random_weights(model: PreTrainedModel) -> None:
    """Raise if `from_pretrained` found no values for layers of `model`, of which it only warns: they hold noise."""
    _refuse_unannounced_codes(model)
    deviation = getattr(model.config.get_text_config(decoder=True), "initializer_range", None) or 0.02
    unloaded = [item for item in hf_compat.unloaded_weights(model).items() if not in_task_head(model, item[0])]
    if random := [name for name, weight in unloaded if _is_fresh_draw(weight, deviation)]:
        raise CheckpointError(
            f"from_pretrained found no values for {listed(random)} in {model.name_or_path}, and left them random. "
            "Open it with accelerate_awq.load and the same options, which reads more layouts or names the fault."
        )


def _is_fresh_draw(weight: torch.Tensor, deviation: float) -> bool:
    """Unlike a trained weight that the user has put there, all its rows and columns have the initialiser's variance."""
    values = weight.detach().flatten(0, -2).float() / deviation
    if values.mean().abs() * values.numel() ** 0.5 >= _STANDARD_ERRORS:  # such as a quantiser's scales
        return False
    squares = values.square()
    errors = ((squares.mean(dim) - 1).abs().max() * (squares.shape[dim] / 2) ** 0.5 for dim in (0, 1))
    return all(error < _STANDARD_ERRORS for error in errors)


def _refuse_unannounced_codes(model: PreTrainedModel) -> None:
    """The usual cause, which the files show even for a copy of the model."""
    if getattr(model, "is_quantized", False) or not hf_compat.came_from_files(model) or not model.name_or_path:
        return
    try:
        config = cached_file(model.name_or_path, "config.json", local_files_only=True)
        if config is None or read_json(Path(config)).get("quantization_config", {}).get("quant_method") in LOADERS:
            return
        stored = read_headers(weight_files(Path(config).parent))
    except (
        OSError,
        ValueError,
        AttributeError,
    ):  # the files are gone or have changed, so they say nothing about this model
        return
    if any(name.endswith(CODE_TENSORS) for name in stored):
        raise CheckpointError(
            f"{model.name_or_path} holds 4-bit weights, but its config.json has no quantization_config with a "
            "quant_method that transformers knows, so from_pretrained left those layers random. "
            f"Use accelerate_awq.load({str(model.name_or_path)!r}), which reads quant_config.json and capitals too."
        )


def check_folder(name: str, subfolder: str | None = None, needs_config: bool = True) -> None:
    folder = Path(name, subfolder or "")
    if folder.is_dir():
        if needs_config and not any((folder / file).is_file() for file in ("config.json", "adapter_config.json")):
            raise CheckpointError(f"{folder} has no config.json. Name the folder that holds the model's files.")
        check_json_files(folder)
        read_headers(weight_files(folder))
    elif folder.exists() or folder.is_absolute() or name.startswith("."):
        raise CheckpointError(f"{folder} is not a folder. Name a checkpoint's folder, or a model on the hub.")


def auto_classes(config: Any) -> list[Any]:
    """The class that loads all of a model, and then one that loads only its text half, if there is one."""
    kind, named = type(config), getattr(config, "architectures", None) or ()
    for ending, classifier in _CLASSIFIERS.items():
        if any(name.endswith(ending) for name in named):
            return [classifier]
    base: Any = MODEL_MAPPING.get(kind, None)
    if getattr(base, "__name__", None) in named and not base.can_generate():
        return [AutoModel]
    if kind not in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return [AutoModelForCausalLM]
    if kind not in MODEL_FOR_CAUSAL_LM_MAPPING:
        return [AutoModelForImageTextToText]
    causal: Any = MODEL_FOR_CAUSAL_LM_MAPPING[kind]
    is_all = causal.config_class is kind or causal.__name__ in named
    return [AutoModelForCausalLM] if is_all else [AutoModelForImageTextToText, AutoModelForCausalLM]


def _with_changes(config: PreTrainedConfig, changes: dict[str, Any], options: dict[str, Any]) -> dict[str, Any]:
    # from_pretrained applies overrides such as `sliding_window=` only to a config that it reads itself.
    overrides = {key: options[key] for key in options.keys() & config.to_dict().keys() - {"dtype"}}
    config = type(config).from_dict(config.to_dict() | overrides | changes)
    return {key: value for key, value in options.items() if key not in overrides} | {"config": config}
