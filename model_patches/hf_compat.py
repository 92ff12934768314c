"""Every use of a private or version-dependent part of transformers."""

import copy
import inspect
import re
from abc import abstractmethod
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.generation.utils import GenerationMixin
from transformers.quantizers import HfQuantizer

CACHE_ARGUMENT = (
    "cache"
    if "cache" in inspect.signature(GenerationMixin.prepare_inputs_for_generation).parameters
    else "past_key_values"
)
"""What `forward` and its outputs call the cache."""


class HookedQuantizer(HfQuantizer):
    @abstractmethod
    def before_loading(self, model: PreTrainedModel, files: list[str] | None) -> None: ...

    @abstractmethod
    def after_loading(self, model: PreTrainedModel) -> None: ...

    @abstractmethod
    def unpack(self, model: PreTrainedModel, dtype: torch.dtype | None) -> PreTrainedModel: ...

    def _process_model_before_weight_loading(self, model: PreTrainedModel, **kwargs: Any) -> None:
        self.before_loading(model, kwargs.get("checkpoint_files"))

    def _process_model_after_weight_loading(self, model: PreTrainedModel, **kwargs: Any) -> PreTrainedModel:
        self.after_loading(model)
        return model

    def _dequantize(self, model: PreTrainedModel, dtype: torch.dtype | None = None) -> PreTrainedModel:
        return self.unpack(model, dtype)


def dispatch_hook(module: nn.Module) -> Any:
    """The hook with which accelerate spreads or offloads `module` for a `device_map`, if it does."""
    return vars(module).get("_hf_hook")


def rename_keys(model: PreTrainedModel, keys: Iterable[str], known: dict[str, Any]) -> dict[str, tuple[str, bool]]:
    """For each key of a checkpoint: its name in the model, and whether it is merged with others or split on the way.

    `known` holds the names that the model has, which decide whether the base model's prefix is added or dropped.
    """
    rules = without_expert_merging(get_model_conversion_mapping(model))
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    renamed = {}
    for key in keys:
        name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, known)
        renamed[key] = (key, False) if name not in known and key in known else (name, pattern is not None)
    return renamed


def without_expert_merging(rules: list[Any]) -> list[Any]:
    """Older rules that merge the experts' `weight` match `weight_packed` too. These match only what they mean."""
    for rule in rules:
        if isinstance(rule, WeightConverter) and all(p.endswith(".weight") for p in rule._original_source_patterns):
            rule.compiled_sources = re.compile(f"(?:{rule.compiled_sources.pattern})$")
    return rules


def fused_experts(model: nn.Module) -> dict[str, Any]:
    """The blocks of experts that each compute `down(act(gate(x)) * up(x))`, with no bias."""

    def is_plain(module: Any) -> bool:
        gating = getattr(getattr(type(module), "_apply_gate", None), "__name__", None)
        layout = getattr(module, "is_concatenated", True) and not getattr(module, "is_transposed", True)
        tensors = module._parameters.keys() == {"gate_up_proj", "down_proj"} and module._modules.keys() <= {"act_fn"}
        return bool(gating == "_default_apply_gate" and layout and tensors and hasattr(module, "act_fn"))

    return {path: module for path, module in model.named_modules() if is_plain(module)}


def expert_names(model: PreTrainedModel) -> tuple[str, str, str]:
    """What the family's checkpoints call an expert's gate, up and down layers."""
    patterns = [pattern for rule in get_model_conversion_mapping(model) for pattern in rule.source_patterns]
    return (
        ("w1", "w3", "w2") if any(".w3" in pattern for pattern in patterns) else ("gate_proj", "up_proj", "down_proj")
    )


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


def unloaded_weights(model: PreTrainedModel) -> dict[str, Tensor]:
    """The matrices that `from_pretrained` initialised and did not read, or that were replaced after it."""

    def is_marked(item: object) -> bool:
        return getattr(item, "_is_hf_initialized", False)

    if not came_from_files(model) or not any(map(is_marked, model.parameters())):  # a copy has lost the marks
        return {}
    embeddings = (model.get_input_embeddings(), model.get_output_embeddings())  # resizing replaces these
    return {
        name: weight
        for path, module in model.named_modules()
        if is_marked(module) and module not in embeddings
        for name, weight in module.named_parameters(path, recurse=False)
        if weight.ndim > 1 and weight.is_floating_point() and not (weight.is_meta or is_marked(weight))
    }


def uses_attention_interface(model: PreTrainedModel) -> bool:
    return bool(model._supports_attention_backend or model._can_set_attn_implementation())


def takes_static_cache(model: PreTrainedModel) -> bool:
    return bool(model._can_compile_fullgraph)


def attention_name(model: PreTrainedModel) -> str | None:
    return model.config.get_text_config(decoder=True)._attn_implementation


def takes_positions(model: PreTrainedModel) -> bool:
    return "position_ids" in inspect.signature(type(model).forward).parameters


def mark_as_kept(cache: Any, is_kept: bool) -> None:
    """`generate` may leave a surplus token in a cache, unless it is marked as one that the caller keeps."""
    cache._is_user_defined = is_kept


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


def intercept_sampling(model: PreTrainedModel, sample: Callable[..., Any]) -> None:
    """Have greedy search and sampling call `sample(stock, model, ...)`. This changes the class: pass a stand-in."""
    if _is_stock(model, "_sample"):
        vars(model)["_our_sample"] = sample
        stock: type = type(model)
        model.__class__ = _with_sampling_hook(stock)


@cache
def _with_sampling_hook(stock: Any) -> Any:
    def sample(self: Any, *args: Any, **kwargs: Any) -> Any:
        return self._our_sample(stock._sample, self, *args, **kwargs)

    return type(stock.__name__, (stock,), {"_sample": sample, "__module__": stock.__module__})


def _is_stock(model: PreTrainedModel, method: str) -> bool:
    return method not in vars(model) and getattr(type(model), method) is getattr(GenerationMixin, method)


def prepares_own_inputs(model: PreTrainedModel) -> bool:
    """Whether anything but the last token and the next position may reach a step's `forward`, or watch it."""
    methods = ("prepare_inputs_for_generation", "_update_model_kwargs_for_generation")
    return has_foreign_hooks(model) or not all(_is_stock(model, method) for method in methods)


def prefill(model: Any, input_ids: Tensor, settings: GenerationConfig, model_kwargs: dict[str, Any]) -> Any:
    return model._prefill(input_ids, settings, model_kwargs, is_first_iteration=True)


def advance(model: Any, outputs: Any, model_kwargs: dict[str, Any], tokens: int) -> dict[str, Any]:
    more = {} if tokens == 1 else {"num_new_tokens": tokens}
    return model._update_model_kwargs_for_generation(outputs, model_kwargs, is_encoder_decoder=False, **more)


def resolved_settings(
    model: Any, given: GenerationConfig | None, changes: dict[str, Any]
) -> tuple[GenerationConfig, dict[str, Any]]:
    """The settings that `generate` would use, and those of them, or of `changes`, that are not at their default."""
    settings, unknown = model._prepare_generation_config(given, **changes)
    defaults = settings._get_default_generation_params()
    own = {name: value for name, value in vars(settings).items() if value and value != defaults.get(name)}
    return settings, {name: value for name, value in (own | unknown).items() if value and not name.startswith("_")}


def pad_token(settings: Any) -> Tensor:
    return settings._pad_token_tensor
