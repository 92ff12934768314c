"""Tensors that a sound checkpoint may hold, and that its model has no place for."""

import re
from collections.abc import Sequence

from transformers import PreTrainedModel

from accelerate_awq.model_patches import hf_compat

CACHE_SCALE = re.compile(r"\.[qkv]_(scale|zero_point)$")
_DRAFT_BLOCK = re.compile(r"(^|\.)mtp(_\w+)?\.")
# Where a draft block is numbered like a layer, these tell it from one that a wrong num_hidden_layers has cut off.
_ONLY_IN_DRAFTS = re.compile(r"(.*\blayers\.\d+\.)(eh_proj|enorm|hnorm)\.")
_TOWER = re.compile(r"(model\.)?(vision_\w+|visual|audio_tower|multi_modal_projector|embed_vision|embed_audio)\.")


def draft_block_tensors(names: Sequence[str]) -> list[str]:
    """Those of a checkpoint's layers for multi-token prediction."""
    prefixes = tuple({match[1] for match in map(_ONLY_IN_DRAFTS.match, names) if match})
    return [name for name in names if name.startswith(prefixes) or _DRAFT_BLOCK.search(name)]


def unused_tensors(model: PreTrainedModel, unplaced: Sequence[str], has_cache_scales: bool) -> list[str]:
    """Of names that `model` has no place for: draft blocks, scales for a rounded cache, and a wrapper's towers."""
    drafts = set(draft_block_tensors(unplaced))
    is_text_half = model.config.get_text_config(decoder=True) is model.config
    return [
        name
        for name in unplaced
        if name in drafts
        or (has_cache_scales and CACHE_SCALE.search(name))
        or (is_text_half and _TOWER.match(name))
        or hf_compat.may_be_unexpected(model, name)
    ]
