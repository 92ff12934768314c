"""Stand-ins for the model that have another attention function. The user's model is not touched."""

from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from accelerate_awq.custom_ops import ops
from accelerate_awq.model_patches import hf_compat
from accelerate_awq.model_patches.stand_ins import with_changes
from accelerate_awq.model_patches.traced_caches import Paged

Module = TypeVar("Module", bound=nn.Module)

_NAME, _FLOAT32 = "accelerate_awq_step", "accelerate_awq_float32"
LACKING = "this model's attention has a feature that decode_attention lacks"
# The mask already holds all that these say.
_IRRELEVANT = ("sliding_window", "position_ids", "use_cache", "is_causal", "output_attentions", "cache_position")


def _attention(
    module: Any,
    query: Tensor,
    keys: Tensor | Paged,
    values: Tensor | Paged,
    attention_mask: Tensor,
    *,
    scaling: float | None = None,
    softcap: float | None = None,
    dropout: float = 0.0,
    **others: Any,
) -> tuple[Tensor, None]:
    unknown = [name for name, value in others.items() if name not in _IRRELEVANT and value not in (None, False)]
    widths = [(states.new if isinstance(states, Paged) else states).shape[-1] for states in (keys, values)]
    if unknown or dropout or widths[0] != widths[1] or attention_mask.dtype not in (torch.bool, torch.int32):
        raise NotImplementedError(LACKING)
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    settings = (module.step_position, scale, softcap if softcap and module.applies_softcap else 0.0)
    if isinstance(keys, Paged) and isinstance(values, Paged):
        flat = [states.transpose(1, 2).flatten(2) for states in (query, keys.new, values.new)]
        unfused = (None, None, 0.0, 0.0, None, None)
        mixed = ops.rotary_attention(*flat, *unfused, keys.pool, values.pool, attention_mask, *settings)
        return mixed.unflatten(-1, (-1, widths[0])), None
    if not module.tokens_are_rows:
        return ops.decode_attention(query, keys, values, attention_mask, *settings), None
    rows, masks = query.transpose(0, 2), attention_mask.transpose(0, 2)
    return ops.decode_attention(rows, keys, values, masks, *settings).transpose(0, 1), None


def _mask(*args: Any, attention_mask: Tensor, **settings: Any) -> Tensor:
    """The step's padding mask covers the whole cache, so it needs none of the indexing that transformers would do."""
    settings["allow_is_causal_skip"] = False
    visible: Any = sdpa_mask(*args, **settings)
    if (table := getattr(settings.get("config"), "step_table", None)) is not None:
        return table[:, None, None].where(visible, -1)
    return visible & attention_mask[:, None, None]


def with_step_attention(
    model: PreTrainedModel, position: Tensor, tokens_are_rows: bool, table: Tensor | None = None
) -> PreTrainedModel:
    """`model` as it is now, sharing its weights, for a `StepCache` whose last used slot is `position`.

    With `tokens_are_rows` it takes several tokens of one text, and otherwise one token of several. With a `table`
    it is for a `PagedCache`, in whose pool that gives the place of each row's slots.
    """
    AttentionInterface.register(_NAME, _attention)
    AttentionMaskInterface.register(_NAME, _mask)
    applies_softcap = hf_compat.attention_name(model) != "sdpa"  # transformers' sdpa leaves it out
    settings = {"step_position": position, "tokens_are_rows": tokens_are_rows, "applies_softcap": applies_softcap}
    return _with_attention(model, _NAME, settings, table)


def _float32_attention(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Any:
    mixed, _ = sdpa_attention_forward(module, query.float(), key.float(), value.float(), *args, **kwargs)
    return mixed.to(query.dtype), None


def with_float32_attention(model: PreTrainedModel) -> PreTrainedModel:
    """`model` as it is now, sharing its weights, with PyTorch's fused attention in float32."""
    AttentionInterface.register(_FLOAT32, _float32_attention)
    AttentionMaskInterface.register(_FLOAT32, sdpa_mask)
    return _with_attention(model, _FLOAT32, {})


def _with_attention(
    model: PreTrainedModel, implementation: str, settings: dict[str, Any], table: Tensor | None = None
) -> PreTrainedModel:
    configs: dict[int, PreTrainedConfig] = {}

    def changes(module: nn.Module) -> dict[str, Any]:
        if not isinstance(config := vars(module).get("config"), PreTrainedConfig):
            return {}
        if id(config) not in configs:
            configs[id(config)] = hf_compat.with_attention(config, implementation)
            vars(configs[id(config)])["step_table"] = table  # the mask function is given nothing but the config
        return {"config": configs[id(config)], **settings}

    return with_changes(model, changes)
