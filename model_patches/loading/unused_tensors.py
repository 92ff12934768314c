"""Tensors that a sound checkpoint may hold, and that generating text does not need."""

import re
from collections.abc import Sequence

from transformers import PreTrainedModel

from accelerate_awq.model_patches import hf_compat

CACHE_SCALE = re.compile(r"\.[qkv]_(scale|zero_point)$")
_DRAFT_BLOCK = re.compile(r"(^|\.)mtp(_\w+)?\.")
# Where a draft block is numbered like a layer, these tell it from one that a wrong num_hidden_layers has cut off.
_ONLY_IN_DRAFTS = re.compile(r"(.*\blayers\.\d+\.)(eh_proj|enorm)\.")
_TOWER = re.compile(r"(model\.)?(vision_\w+|visual|audio_tower|multi_modal_projector|embed_vision|embed_audio)\.")


def unused_tensors(model: PreTrainedModel, unplaced: Sequence[str], has_cache_scales: bool) -> list[str]:
    """Of names that `model` has no place for: draft blocks, scales for a rounded cache, and a wrapper's towers."""
    drafts = tuple({match[1] for match in map(_ONLY_IN_DRAFTS.match, unplaced) if match})
    is_text_half = model.config.get_text_config(decoder=True) is model.config
    return [
        name
        for name in unplaced
        if name.startswith(drafts)
        or _DRAFT_BLOCK.search(name)
        or (has_cache_scales and CACHE_SCALE.search(name))
        or (is_text_half and _TOWER.match(name))
        or hf_compat.may_be_unexpected(model, name)
    ]
