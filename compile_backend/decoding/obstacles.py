"""Why a model, a request or one call of `forward` must run eagerly. None means that nothing is in the way."""

from typing import Any

import torch
from transformers import GenerationConfig, PreTrainedModel

from accelerate_awq.custom_ops import torch_compat
from accelerate_awq.model_patches import hf_compat
from accelerate_awq.model_patches.hf_compat import CACHE_ARGUMENT

_STEP_ARGUMENTS = {"input_ids", "position_ids", "attention_mask", "use_cache", "return_dict", CACHE_ARGUMENT}
_STEP_ARGUMENTS.add("tokenizer")  # for stop strings; older transformers hands it on to a forward that ignores it
# These place a prompt's images, and say nothing more once the positions are given.
ABOUT_IMAGES = {"image_grid_thw", "video_grid_thw", "second_per_grid_ts", "mm_token_type_ids"}


def in_model(model: PreTrainedModel) -> str | None:
    is_usual = hf_compat.uses_attention_interface(model) and hf_compat.takes_positions(model)
    if not is_usual and not hf_compat.takes_static_cache(model):
        return f"{type(model).__name__} does not work with a cache of fixed size"
    if torch.is_autocast_enabled(model.device.type):
        return "autocast is on"
    if torch_compat.has_global_module_hooks():
        return "a global forward hook is set"
    for path, module in model.named_modules():
        if "_hf_hook" in vars(module):
            return "the model is spread or offloaded by a device_map"
        if module is not model and hf_compat.has_foreign_hooks(module):
            return f"{path} has a forward hook"
        if "forward" in vars(module) and getattr(module.forward, "__self__", None) is not module:
            return f"the forward of {path or 'the model'} was replaced"
        if module.training and getattr(module, "gradient_checkpointing", False):
            return "the model is in training mode with gradient checkpointing"
    return None


def in_settings(settings: GenerationConfig, model: PreTrainedModel) -> str | None:
    if not settings.use_cache:
        return "use_cache is False"
    if settings.disable_compile:
        return "disable_compile is set"
    if settings.cache_implementation not in (None, "dynamic"):
        return f"cache_implementation is {settings.cache_implementation!r}"
    extras = ("output_hidden_states", "output_attentions", "output_router_logits")
    config = model.config.get_text_config(decoder=True)
    return next((f"the model's config sets {name}" for name in extras if getattr(config, name, False)), None)


def in_call(kwargs: dict[str, Any], ignored: set[str]) -> str | None:
    for name, given in kwargs.items():
        unset = given is None or given is False or (name == "logits_to_keep" and isinstance(given, int))
        if name not in _STEP_ARGUMENTS | ignored and not unset:
            return f"the compiled step does not take {name}"
    if kwargs.get("input_ids") is None or getattr(kwargs.get("position_ids"), "ndim", 2) < 2:
        return "the model is given no token ids, or positions without a batch"
    if (mask := kwargs.get("attention_mask")) is not None and getattr(mask, "ndim", None) != 2:
        return "the attention mask has more than two dimensions"
    return None
