"""The rows of an ordinary `generate` as sequences, whose tokens the engine chooses."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import LogitsProcessorList, StoppingCriteriaList

from accelerate_awq.engine import Engine, Request, Sequence, Unsupported
from accelerate_awq.generation import rules
from accelerate_awq.generation.arguments import Arguments
from accelerate_awq.generation.image_arguments import RowImages
from accelerate_awq.generation.new_tokens import has_holes, place
from accelerate_awq.generation.paged_cache import OpenCaches, PagedCache
from accelerate_awq.model_patches.hf_compat import CACHE_ARGUMENT


class Prepared(NamedTuple):
    """What transformers hands to its loop."""

    call: dict[str, Any]  # the arguments of `forward` for the whole text, apart from `embeds`
    embeds: Tensor | None
    processors: LogitsProcessorList
    criteria: StoppingCriteriaList
    do_sample: bool
    shows_cache: bool  # whether the caller gets it
    images: RowImages | None = None


class Rows(NamedTuple):
    seqs: list[Sequence]
    criteria: StoppingCriteriaList  # those that the sequences' own rules do not cover
    paged: PagedCache | None  # if a cache is continued or returned


def make_rows(engine: Engine, caches: OpenCaches, prepared: Prepared, arguments: Arguments) -> Rows:
    """Raises `Unsupported`, with nothing changed, if the call needs transformers' loop."""
    call = prepared.call
    cache = call[CACHE_ARGUMENT]
    num_cached = int(cache.get_seq_length())
    token_ids = _token_ids(engine, prepared, num_cached)
    num_rows, length = token_ids.shape
    _check_shapes(prepared, num_cached, length)
    uses_cache = prepared.shows_cache or num_cached > 0
    if uses_cache:
        caches.check(cache, engine, num_rows)
    mask, offsets = place(call, num_cached, length - num_cached, 1, engine.dynamic_caches.counts_padding)
    if has_holes(mask):
        raise Unsupported("the attention mask has holes")
    pads = (~mask).sum(1).tolist()

    visible_length = call["input_ids"].shape[1]  # to processors and criteria
    sampling = rules.sampling_params(prepared.processors, prepared.do_sample, visible_length, pads, engine.vocab_size)
    stop = rules.stop_rules(prepared.criteria, visible_length)
    if sampling.processors or (sampling.has_penalties and visible_length != length):
        raise Unsupported("a logits processor needs transformers' own ids")
    if engine.decoder.rope_limit is not None:
        positions = call.get("position_ids")
        first_new = length if positions is None else max(length, int(positions.max()) + 1)
        if first_new + stop.max_new_tokens > engine.decoder.rope_limit:
            raise Unsupported("the rotary's frequencies would change")
    engine.check_room(num_rows, length + max((arguments.setting("min_new_tokens") or 0) - 1, 0))

    paged = None
    request = Request(keeps_blocks=True)
    seqs = [Sequence([]) for _ in range(num_rows)]
    if uses_cache:
        paged = caches.open(cache, engine, mask[:, :num_cached], token_ids[:, :num_cached])
        paged.mask = mask
        request = paged.request
        seqs = paged.seqs
    # A criterion may stop inside an accepted draft, and a recurrent state that is returned could not go back to there.
    speculate = not (stop.criteria and prepared.shows_cache and engine.dynamic_caches.is_recurrent)
    request = replace(request, sampling=sampling, stop=replace(stop, criteria=()), speculate=speculate)
    seeds = rules.draw_seeds(num_rows) if sampling.temperature else [0] * num_rows
    for row, (seq, ids) in enumerate(zip(seqs, token_ids.tolist(), strict=True)):
        embeds = None if prepared.embeds is None else prepared.embeds[row, pads[row] :]
        own = replace(request, seed=seeds[row], position_offset=offsets[row], prompt_embeds=embeds)
        if prepared.images is not None:
            own = own.with_images(prepared.images[row])
        seq.extend(ids[max(num_cached, pads[row]) :], own)
    return Rows(seqs, StoppingCriteriaList(stop.criteria), paged)


def _token_ids(engine: Engine, prepared: Prepared, num_cached: int) -> Tensor:
    """Of the whole text, on the CPU. Embeddings that come without ids get zeros."""
    input_ids: Tensor = prepared.call["input_ids"].cpu()
    embeds = prepared.embeds
    if embeds is not None:
        if num_cached or embeds.dtype != engine.decoder.dtype or embeds.device != engine.decoder.device:
            raise Unsupported("the embeddings continue a cache, or are not like the model's own")
        if input_ids.shape[1] not in (0, embeds.shape[1]):
            raise Unsupported("the embeddings and the ids differ in length")
        if not input_ids.shape[1]:
            return torch.zeros(embeds.shape[:2], dtype=torch.long, device="cpu")
    if not input_ids.numel() or input_ids.max() >= engine.vocab_size:
        raise Unsupported("the ids are not the head's")
    return input_ids


def _check_shapes(prepared: Prepared, num_cached: int, length: int) -> None:
    given = [prepared.call.get(name) for name in ("attention_mask", "position_ids")]
    widths = {x.shape[-1] for x in given if x is not None}
    if widths - {length} or (num_cached and not widths) or num_cached >= length:
        raise Unsupported("the ids may not be the whole text")
    if prepared.shows_cache and len(prepared.call["input_ids"]) > 1:
        raise Unsupported("transformers goes on caching padding for a row that has ended")
