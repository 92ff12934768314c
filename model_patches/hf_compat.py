"""The private names of transformers that we use, and what to do where one has moved."""

import contextlib
import copy
import inspect
import re
import sys
from abc import abstractmethod
from collections.abc import Callable, Iterable
from functools import cache, partial
from importlib import import_module
from types import FunctionType, MethodType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel, __version__
from transformers.generation.utils import GenerationMixin
from transformers.quantizers import HfQuantizer

from accelerate_awq.custom_ops import torch_compat
from accelerate_awq.custom_ops.runtime import fallback_log

CACHE_ARGUMENT = (
    "cache"
    if "cache" in inspect.signature(GenerationMixin.prepare_inputs_for_generation).parameters
    else "past_key_values"
)
"""What `forward` and its outputs call the cache."""

BOOKKEEPING = {
    "name_or_path",
    "_name_or_path",
    "_commit_hash",
    "_weight_conversions",
    "_is_hf_initialized",
    "rope_deltas",
}
BOOKKEEPING |= {"_output_capturing_hooks_installed", "_compiled_call", "_last_compile_config", "_cache"}
BOOKKEEPING |= {"gradient_checkpointing", "_gradient_checkpointing_func", "_require_grads_hook", "_require_grads_hooks"}
BOOKKEEPING |= {"_original_forward", "_is_accelerate_prepared", "model_tags"}
BOOKKEEPING |= {"peft_config", "_hf_peft_config_loaded"}  # PEFT's layers hold all that they use
"""Attributes of models and configs that change nothing about a step."""

ADD_LAYER_FEATURES = "_deepstack_process"
"""The method by which a text decoder adds an image's features to the hidden states after a layer."""

_CONVERSION_NAMES = {
    "conversion_mapping": ("get_model_conversion_mapping",),
    "core_model_loading": ("WeightConverter", "WeightRenaming", "rename_source_key"),
}


class HookedQuantizer(HfQuantizer):
    @abstractmethod
    def before_loading(self, model: PreTrainedModel, files: list[str] | None) -> None: ...

    @abstractmethod
    def after_loading(self, model: PreTrainedModel) -> None: ...

    @abstractmethod
    def unpack(self, model: PreTrainedModel, dtype: torch.dtype | None) -> PreTrainedModel: ...

    def _convert_model_for_quantization(self, model: PreTrainedModel) -> None:
        """transformers would put slow experts of its own in the place of Llama 4's."""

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


def _conversions() -> SimpleNamespace | None:
    """What transformers renames a checkpoint's tensors with."""
    found = SimpleNamespace()
    for module, names in _CONVERSION_NAMES.items():
        source = None
        with contextlib.suppress(ImportError):
            source = import_module(f"transformers.{module}")
        for name in names:
            if (item := _probed(source, name, "a checkpoint's tensors must have their names in the model")) is None:
                return None
            setattr(found, name, item)
    return found


def _rules(model: PreTrainedModel) -> tuple[list[Any], list[Any]]:
    """Those that only rename, and those that merge or split."""
    if (stock := _conversions()) is None:
        return [], []
    rules = without_expert_merging(stock.get_model_conversion_mapping(model))
    renamings = [rule for rule in rules if isinstance(rule, stock.WeightRenaming)]
    return renamings, [rule for rule in rules if isinstance(rule, stock.WeightConverter)]


def rename_keys(model: PreTrainedModel, keys: Iterable[str], known: dict[str, Any]) -> dict[str, tuple[str, bool]]:
    """For each key of a checkpoint: its name in the model, and whether it is merged with others or split on the way.

    `known` holds the names that the model has, which decide whether the base model's prefix is added or dropped.
    """
    stock, rules, prefix = _conversions(), _rules(model), model.base_model_prefix
    renamed = {}
    for key in keys:
        if stock is None:
            name, pattern = next(filter(known.get, (key.removeprefix(f"{prefix}."), f"{prefix}.{key}")), key), None
        else:
            name, pattern = stock.rename_source_key(key, *rules, prefix, known)
        renamed[key] = (key, False) if name not in known and key in known else (name, pattern is not None)
    return renamed


def saved_paths(model: PreTrainedModel, paths: Iterable[str]) -> list[str]:
    """What `save_pretrained` calls these modules."""
    rules = getattr(model, "_weight_conversions", None)
    if (stock := _conversions()) is None:
        return list(paths)
    if rules is None:
        rules = stock.get_model_conversion_mapping(model, add_legacy=False)
        rules = [rule for rule in rules if type(rule).__name__ != "PrefixChange"]
    names = [f"{path}.weight" for path in paths]
    for back in (rule.reverse_transform() for rule in rules[::-1] if isinstance(rule, stock.WeightRenaming)):
        names = [back.rename_source_key(name)[0] for name in names]
    return [name.rpartition(".")[0] for name in names]


def without_expert_merging(rules: list[Any]) -> list[Any]:
    """Older rules that merge the experts' `weight` match `weight_packed` too. These match only what they mean."""
    for rule in rules:
        patterns = getattr(rule, "_original_source_patterns", rule.source_patterns)
        if getattr(rule, "operations", None) and all(pattern.endswith(".weight") for pattern in patterns):
            rule.compiled_sources = re.compile(f"(?:{rule.compiled_sources.pattern})$")
    return rules


def has_gate_function(experts: nn.Module) -> bool:
    return _probed(experts, "_apply_gate", "experts cannot be kept in 4 bits") is not None


def apply_gate(experts: Any, gate_up: Tensor) -> Tensor:
    return experts._apply_gate(gate_up)


def expert_names(model: PreTrainedModel) -> tuple[str, ...]:
    """What the family's checkpoints call an expert's gate, up and down layers."""
    is_numbered = any(".w3" in pattern for rules in _rules(model) for rule in rules for pattern in rule.source_patterns)
    return ("w1", "w3", "w2") if is_numbered else ("gate_proj", "up_proj", "down_proj")


def split_targets(model: PreTrainedModel) -> list[str]:
    """Endings of the names of the parameters that come from splitting one tensor of the checkpoint."""
    return [target for rule in _rules(model)[1] for target in rule.target_patterns[1:]]


def may_be_missing(model: PreTrainedModel, name: str) -> bool:
    patterns = _probed(model, "_keys_to_ignore_on_load_missing", "a checkpoint must hold every tensor of its model")
    return any(re.search(pattern, name) for pattern in patterns or ())


def may_be_unexpected(model: PreTrainedModel, name: str) -> bool:
    ignored = _probed(model, "_keys_to_ignore_on_load_unexpected", "a checkpoint may hold only its model's tensors")
    patterns = [*(ignored or ()), r"rotary_emb\.inv_freq$", r"position_ids$"]
    if model.get_output_embeddings() is None:  # the base model was asked for, alone or with another head
        patterns.append(r"^(lm_head|embed_out|score|classifier)\.")
    return any(re.search(pattern, name) for pattern in patterns)


def pass_over(model: PreTrainedModel, names: Iterable[str]) -> None:
    """Keep `from_pretrained` from reporting these tensors as unexpected."""
    ignored = getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()
    model._keys_to_ignore_on_load_unexpected = {*ignored, *(f"^{re.escape(name)}$" for name in names)}


def loaded_parameter(values: Tensor) -> nn.Parameter:
    """With the mark by which transformers knows that it came from the files."""
    parameter = nn.Parameter(values)
    vars(parameter)["_is_hf_initialized"] = True
    return parameter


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


def adds_layer_features(decoder: nn.Module) -> bool:
    return hasattr(decoder, ADD_LAYER_FEATURES)


def takes_static_cache(model: PreTrainedModel) -> bool:
    return bool(_probed(model, "_can_compile_fullgraph", "a model that needs its own attention runs eagerly"))


def attention_name(model: PreTrainedModel) -> str | None:
    config = model.config.get_text_config(decoder=True)
    return _probed(config, "_attn_implementation", "attention is computed as transformers' eager kind is")


def with_attention(config: PreTrainedConfig, implementation: str) -> PreTrainedConfig:
    """A copy of `config` that names another attention function. The public setter would change shared sub-configs."""
    changed = copy.copy(config)
    changed._attn_implementation_internal = implementation
    return changed


def has_foreign_hooks(module: nn.Module) -> bool:
    """Hooks other than those that change no value: they collect hidden states if asked, or ask for a gradient."""
    hooks = [hook for hook in torch_compat.forward_hooks(module) if not is_input_gradient_hook(hook)]
    return any(getattr(hook, "__module__", None) != "transformers.utils.output_capturing" for hook in hooks)


def is_input_gradient_hook(hook: object) -> bool:
    """The one that gradient checkpointing puts on the embedding, and leaves there."""
    package, name = _origin(hook)
    return package in ("transformers", "peft") and name in ("make_inputs_require_grads", "make_inputs_require_grad")


def adapter_names_in(hook: object) -> list[str] | None:
    """An adapter for each row, if this is the hook by which PEFT hands its layers a call's `adapter_names`."""
    if isinstance(hook, partial) and _origin(hook.func) == ("peft", "_adapter_names_pre_forward_hook"):
        return list(hook.keywords["adapter_names"])
    return None


def has_trainer_forward(module: nn.Module) -> bool:
    """Whether `forward` is the class's own inside nothing but TRL's fused head and accelerate's mixed precision."""
    forward: Any = vars(module).get("forward")
    if not isinstance(forward, MethodType):
        return False
    while forward is not None and forward is not type(module).forward:
        if isinstance(forward, MethodType):
            forward = forward.__func__ if forward.__self__ is module else None
        elif _origin(forward) == ("trl", "_fused_forward"):
            forward = inspect.getclosurevars(forward).nonlocals.get("original_forward")
        elif _origin(forward) == ("accelerate", "forward"):
            with_autocast = getattr(vars(forward).get("__wrapped__"), "model_forward", None)
            forward = getattr(with_autocast, "__wrapped__", None)
        else:
            return False
    return forward is not None


def _origin(function: object) -> tuple[str, str]:
    """The package and the name with which a function was defined, whatever `functools.wraps` has made it say."""
    if not isinstance(function, FunctionType):
        return "", ""
    return function.__globals__.get("__name__", "").partition(".")[0], function.__code__.co_name


def intercept_sampling(model: PreTrainedModel, sample: Callable[..., object]) -> None:
    """Have greedy search and sampling call `sample(stock, model, ...)`. This changes the class: pass a stand-in."""
    stock = _probed(GenerationMixin, "_sample", "generate keeps transformers' slower loop around the compiled step")
    if stock is not None and getattr(model._sample, "__func__", None) is stock:
        base: type = type(model)
        model.__class__ = _with_sampling_hook(base, stock)
        vars(model)["our_sample"] = sample


@cache
def _with_sampling_hook(base: type, stock: Callable[..., object]) -> type:
    def sample(self: Any, *args: object, **kwargs: object) -> object:
        return self.our_sample(stock, self, *args, **kwargs)

    return type(base.__name__, (base,), {"_sample": sample, "__module__": base.__module__})


def prepares_own_inputs(model: PreTrainedModel) -> bool:
    """Whether code from outside transformers prepares or watches each step's `forward`."""
    methods = (
        getattr(model, name, None) for name in ("prepare_inputs_for_generation", "_update_model_kwargs_for_generation")
    )
    modules = [getattr(method, "__module__", "") for method in methods if method is not None]
    return has_foreign_hooks(model) or not all(module.startswith("transformers.") for module in modules)


def _probed(owner: object, name: str, consequence: str) -> Any:
    """A private attribute, or None with one warning if this release of transformers does not have it."""
    if not hasattr(owner, name):
        fallback_log.record(sys.modules[__name__], f"{consequence}, because transformers {__version__} has no {name}")
    return getattr(owner, name, None)
