"""Greedy search and sampling for callers who want only the tokens. transformers has prepared all the rules."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList
from transformers.generation.utils import GenerateDecoderOnlyOutput

from accelerate_awq.decoding.choosing import Chooser
from accelerate_awq.decoding.head import MAX_RANKS, MAX_ROWS, ScreenedHead
from accelerate_awq.model_patches import hf_compat
from accelerate_awq.model_patches.hf_compat import CACHE_ARGUMENT
from accelerate_awq.model_patches.parallel.ranks import first_ones_tensor, is_split

if TYPE_CHECKING:
    from accelerate_awq.decoding.request import Request

_MIN_SCREENED_TOKENS = 4  # checking that the screen is up to date costs what two tokens save


def wants_only_tokens(settings: GenerationConfig) -> bool:
    extras = (settings.output_scores, settings.output_logits, settings.output_attentions, settings.output_hidden_states)
    return not any(extras)


def choose_tokens(
    request: "Request",
    model: Any,
    input_ids: Tensor,
    processors: LogitsProcessorList,
    stops: StoppingCriteriaList,
    settings: GenerationConfig,
    streamer: Any,
    model_kwargs: dict[str, Any],
) -> Any:
    chooser = Chooser(list(processors), bool(settings.do_sample))
    pads = any(hasattr(stop, "eos_token_id") for stop in stops) and len(input_ids) > 1
    has_own_rules = hf_compat.prepares_own_inputs(request.model)
    finished = torch.zeros(len(input_ids), dtype=torch.bool, device=input_ids.device)

    outputs = hf_compat.prefill(model, input_ids, settings, model_kwargs)
    logits, behind = outputs.logits, 1  # `model_kwargs` is brought up to date only when it is needed
    request.head = head = _screened_head(request, chooser, input_ids, logits, stops.max_length)
    while True:
        tokens = chooser.choose(input_ids, logits[:, -1].to(input_ids.device, torch.float32))
        if is_split(request.model):
            tokens = first_ones_tensor(tokens)
        if pads:
            tokens = tokens.where(~finished, hf_compat.pad_token(settings).to(tokens.device))
        input_ids = torch.cat((input_ids, tokens[:, None]), dim=1)
        finished |= stops(input_ids, None)
        if streamer is not None:
            streamer.put(tokens.cpu())
        if finished.all():
            break
        if head is not None and head.lowered is not None:
            chooser.mark_lowered(head.lowered, input_ids[:, -1:])
        if has_own_rules or (logits := request.next_step(tokens)) is None:
            model_kwargs = hf_compat.advance(model, outputs, model_kwargs, behind)
            inputs = model.prepare_inputs_for_generation(input_ids, next_sequence_length=1, **model_kwargs)
            outputs = model(**inputs, return_dict=True)
            logits, behind = outputs.logits, 0
        behind += 1

    if streamer is not None:
        streamer.end()
    if not settings.return_dict_in_generate:
        return input_ids
    results: dict[str, Any] = {"sequences": input_ids, CACHE_ARGUMENT: outputs[CACHE_ARGUMENT]}
    return GenerateDecoderOnlyOutput(**results)


def _screened_head(
    request: "Request", chooser: Chooser, input_ids: Tensor, logits: Tensor, max_length: int | None
) -> ScreenedHead | None:
    ranks, (rows, _, vocabulary) = chooser.ranks, logits.shape
    is_brief = max_length is not None and max_length - input_ids.shape[1] < _MIN_SCREENED_TOKENS
    if ranks is None or ranks > min(MAX_RANKS, vocabulary) or rows > MAX_ROWS or is_brief:
        return None
    if (screen := request.engine.screens.screen_for(request.model)) is None:
        return None
    lowered = torch.zeros((rows, vocabulary), dtype=torch.bool, device=logits.device) if chooser.lowers else None
    if lowered is not None:
        chooser.mark_lowered(lowered, input_ids)
    return ScreenedHead(screen, ranks, lowered)
