"""Why a call of `generate`, or one of `forward` within it, must run eagerly. None means that nothing is against it."""

from collections.abc import Callable, Mapping

from transformers import DynamicCache, PreTrainedModel
from transformers.cache_utils import LinearAttentionCacheLayerMixin

from accelerate_awq.model_patches.hf_compat import CACHE_ARGUMENT

FOREIGN_CACHE = "the caller's cache is not a DynamicCache like the model's own"
NO_DRAFTS = "transformers' own drafts need every recurrent state in its cache"

_STEP_ARGUMENTS = {"input_ids", "position_ids", "attention_mask", "use_cache", "return_dict", CACHE_ARGUMENT}
_STEP_ARGUMENTS.add("tokenizer")  # for stop strings; older transformers hands it on to a forward that ignores it
# These place a prompt's images, and say nothing more once the positions are given.
ABOUT_IMAGES = {"image_grid_thw", "video_grid_thw", "second_per_grid_ts", "mm_token_type_ids"}


def asks_for_eager(setting: Callable[[str], object]) -> bool:
    return setting("use_cache") is False or bool(setting("disable_compile"))


def in_settings(setting: Callable[[str], object], model: PreTrainedModel) -> str | None:
    if setting("use_cache") is False:
        return "use_cache is False"
    if setting("disable_compile"):
        return "disable_compile is set"
    if (kind := setting("cache_implementation")) not in (None, "dynamic"):
        return f"cache_implementation is {kind!r}"
    extras = ("output_hidden_states", "output_attentions", "output_router_logits")
    config = model.config.get_text_config(decoder=True)
    return next((f"the model's config sets {name}" for name in extras if getattr(config, name, False)), None)


def in_call(kwargs: Mapping[str, object]) -> str | None:
    taken = _STEP_ARGUMENTS if kwargs.get("position_ids") is None else _STEP_ARGUMENTS | ABOUT_IMAGES
    for name, given in kwargs.items():
        is_unset = given is None or given is False or (isinstance(given, dict) and not given)
        if name not in taken and not is_unset and not (name == "logits_to_keep" and isinstance(given, int)):
            return f"the compiled step does not take {name}"
    if kwargs.get("input_ids") is None or getattr(kwargs.get("position_ids"), "ndim", 2) < 2:
        return "the model is given no token ids, or positions without a batch"
    if kwargs.get(CACHE_ARGUMENT) is None or kwargs.get("use_cache") is False:
        return "the model starts its cache afresh"
    if type(kwargs[CACHE_ARGUMENT]) is not DynamicCache:
        return FOREIGN_CACHE
    if any(map(_records_states, kwargs[CACHE_ARGUMENT].layers)):  # type: ignore[attr-defined]
        return NO_DRAFTS
    if (mask := kwargs.get("attention_mask")) is not None and getattr(mask, "ndim", None) != 2:
        return "the attention mask has more than two dimensions"
    return None


def _records_states(layer: object) -> bool:
    return LinearAttentionCacheLayerMixin in type(layer).__mro__ and vars(layer).get("record_past", False)
