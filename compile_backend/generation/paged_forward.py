"""`forward` on the engine, for a call that keeps transformers' loop and so chooses its own tokens."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from transformers.modeling_outputs import CausalLMOutputWithPast

from accelerate_awq.engine import Engine, OutputKind
from accelerate_awq.generation.image_arguments import RowImages
from accelerate_awq.generation.new_tokens import place
from accelerate_awq.generation.paged_cache import OpenCaches, PagedCache
from accelerate_awq.model_patches.hf_compat import CACHE_ARGUMENT


def extend_cache(
    engine: Engine, caches: OpenCaches, call: Mapping[str, Any], room_for: int | None, images: RowImages | None
) -> PagedCache:
    """Give the tokens of a call of `forward` to its cache's sequences. Raises `Unsupported`, with nothing changed.

    `room_for` is how many further tokens each row is known to need, if that is to be checked.
    """
    cache = call[CACHE_ARGUMENT]
    input_ids = call["input_ids"].cpu()
    num_rows, num_new = input_ids.shape
    caches.check(cache, engine, num_rows)
    num_cached = int(cache.get_seq_length())
    num_logits = min(call.get("logits_to_keep") or num_new, num_new)
    mask, offsets = place(call, num_cached, num_new, num_logits, engine.dynamic_caches.counts_padding)
    if room_for is not None:
        engine.check_room(num_rows, num_cached + num_new + room_for)

    paged = caches.find(cache)
    cached_mask = mask[:, :num_cached]
    if paged is None or not torch.equal(paged.mask, cached_mask):
        unknown_ids = torch.zeros_like(cached_mask, dtype=torch.long)
        paged = caches.open(cache, engine, cached_mask, unknown_ids)
    longest_row = max(length + offset for length, offset in zip(mask.sum(1).tolist(), offsets, strict=True))
    request = replace(paged.request, output=OutputKind.LOGITS, num_logits=num_logits, longest_row=longest_row)
    rows = zip(paged.seqs, input_ids, mask[:, num_cached:], offsets, images or [None] * num_rows, strict=True)
    for seq, row, is_token, offset, own_images in rows:
        seq.extend(row[is_token].tolist(), replace(request, position_offset=offset).with_images(own_images))
    paged.mask = mask
    return paged


def compute_logits(engine: Engine, paged: PagedCache) -> CausalLMOutputWithPast:
    engine.add(paged.seqs)
    for seq in paged.seqs:
        engine.complete([seq])
        if seq.error is not None:
            raise seq.error
    logits = torch.cat([part for seq in paged.seqs for part in seq.logits]).unflatten(0, (len(paged.seqs), -1))
    outputs: dict[str, Any] = {"logits": logits, CACHE_ARGUMENT: paged.cache}
    return CausalLMOutputWithPast(**outputs)
