"""Every use of a private or version-dependent part of transformers."""

import copy
import inspect
import re
from collections.abc import Callable, Iterable
from typing import Any

from torch import nn
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.generation.utils import GenerationMixin

CACHE_ARGUMENT = (
    "cache"
    if "cache" in inspect.signature(GenerationMixin.prepare_inputs_for_generation).parameters
    else "past_key_values"
)
"""What `forward` and its outputs call the cache."""


def rename_keys(model: PreTrainedModel, keys: Iterable[str], known: dict[str, Any]) -> dict[str, tuple[str, bool]]:
    """For each key of a checkpoint: its name in the model, and whether it is merged with others or split on the way.

    `known` holds the names that the model has, which decide whether the base model's prefix is added or dropped.
    """
    rules = get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    renamed = {}
    for key in keys:
        name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, known)
        renamed[key] = (key, False) if name not in known and key in known else (name, pattern is not None)
    return renamed


def split_targets(model: PreTrainedModel) -> list[str]:
    """Endings of the names of the parameters that come from splitting one tensor of the checkpoint."""
    converters = [rule for rule in get_model_conversion_mapping(model) if isinstance(rule, WeightConverter)]
    return [target for rule in converters for target in rule.target_patterns[1:]]


def may_be_missing(model: PreTrainedModel, name: str) -> bool:
    return any(re.search(pattern, name) for pattern in model._keys_to_ignore_on_load_missing or ())


def may_be_unexpected(model: PreTrainedModel, name: str) -> bool:
    patterns = [*(model._keys_to_ignore_on_load_unexpected or ()), r"rotary_emb\.inv_freq$", r"position_ids$"]
    if model.get_output_embeddings() is None:  # only the base model was asked for
        patterns.append(r"^(lm_head|embed_out)\.")
    return any(re.search(pattern, name) for pattern in patterns)


def came_from_files(model: PreTrainedModel) -> bool:
    """True after `from_pretrained`, and false for a model that was built from a config."""
    return hasattr(model, "_weight_conversions")


def uses_attention_interface(model: PreTrainedModel) -> bool:
    return bool(model._supports_attention_backend)


def has_plain_attention(model: PreTrainedModel) -> bool:
    """Flash attention's wrapper reads the padding mask on the host, and no graph can hold that."""
    return model.config.get_text_config(decoder=True)._attn_implementation in ("sdpa", "eager")


def with_attention(config: PreTrainedConfig, implementation: str) -> PreTrainedConfig:
    """A copy of `config` that names another attention function. The public setter would change shared sub-configs."""
    changed = copy.copy(config)
    changed._attn_implementation_internal = implementation
    return changed


def has_foreign_hooks(module: nn.Module) -> bool:
    """Hooks other than those with which transformers collects hidden states, which do nothing unless asked."""
    hooks = (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
    return any(getattr(hook, "__module__", None) != "transformers.utils.output_capturing" for hook in hooks)


def intercept_cache_choice(
    model: PreTrainedModel, choose: Callable[[GenerationConfig, dict[str, Any], Callable[[], None]], None]
) -> None:
    """Have `generate` call `choose(settings, model_kwargs, choose_stock)` once it has resolved all its settings."""
    stock: Any = model._prepare_cache_for_generation

    def prepare(settings: GenerationConfig, model_kwargs: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        choose(settings, model_kwargs, lambda: stock(settings, model_kwargs, *args, **kwargs))

    vars(model)["_prepare_cache_for_generation"] = prepare
