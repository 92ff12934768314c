"""From the processors and criteria that transformers prepares to a sequence's settings."""

import math
from collections.abc import Iterable
from typing import Any

import torch
import transformers as hf

from accelerate_awq.engine import FOREVER, Bias, SamplingParams, StopRules

NO_MAX_TIME = "With max_time the ranks would stop at different tokens. Use max_new_tokens."

_FILTERS = {  # from last to first, as the sampler applies them
    hf.MinPLogitsWarper: "min_p",
    hf.TopPLogitsWarper: "top_p",
    hf.TopKLogitsWarper: "top_k",
    hf.TemperatureLogitsWarper: "temperature",
}


def sampling_params(
    processors: Iterable[hf.LogitsProcessor], do_sample: bool, length: int, pads: list[int], vocab_size: int
) -> SamplingParams:
    """For rows of `length` tokens that begin with `pads`. What tensors cannot express stays a processor."""
    rest: list[Any] = list(processors)
    settings: dict[str, Any] = {"temperature": 1.0}
    if rest and type(rest[-1]) is hf.LogitNormalization:
        rest.pop()
    for kind, name in _FILTERS.items():
        if rest and type(rest[-1]) is kind and _is_plain_filter(rest[-1]):
            settings[name] = getattr(rest.pop(), name)
    if rest and type(rest[0]) is hf.RepetitionPenaltyLogitsProcessor:
        ignored = rest[0].prompt_ignore_length
        if (torch.as_tensor(0 if ignored is None else ignored).flatten().cpu() == torch.tensor(pads)).all():
            settings["repetition_penalty"] = rest.pop(0).penalty
    biases = []
    while rest and (forbidden := _forbidden(rest[0], length)):
        rest.pop(0)
        token_ids, new_tokens = forbidden
        biases += [
            Bias(token, -math.inf, new_tokens) for token in token_ids.flatten().tolist() if 0 <= token < vocab_size
        ]
    settings["temperature"] *= do_sample
    return SamplingParams(**settings, biases=tuple(biases), processors=tuple(rest))


def stop_rules(criteria: Iterable[hf.StoppingCriteria], length: int) -> StopRules:
    max_new_tokens, eos_token_ids, rest = FOREVER, frozenset[int](), []
    for criterion in criteria:
        if type(criterion) is hf.EosTokenCriteria:
            eos_token_ids |= set(criterion.eos_token_id.flatten().tolist())
        elif type(criterion) is hf.MaxLengthCriteria:
            max_new_tokens = min(max_new_tokens, criterion.max_length - length)
        else:
            rest.append(criterion)
    return StopRules(max_new_tokens, eos_token_ids, tuple(rest))


def _is_plain_filter(warper: object) -> bool:
    return getattr(warper, "filter_value", -math.inf) == -math.inf and getattr(warper, "min_tokens_to_keep", 1) == 1


def _forbidden(processor: object, length: int) -> tuple[torch.Tensor, int] | None:
    """The tokens that `processor` forbids, and for how many new tokens, if that is all it does."""
    if type(processor) is hf.MinLengthLogitsProcessor:
        return processor.eos_token_id, processor.min_length - length
    if type(processor) is hf.MinNewTokensLengthLogitsProcessor:
        return processor.eos_token_id, processor.prompt_length_to_skip + processor.min_new_tokens - length
    if type(processor) is hf.SuppressTokensAtBeginLogitsProcessor and processor.begin_index == length:
        return processor.begin_suppress_tokens, 1
    return (processor.suppress_tokens, FOREVER) if type(processor) is hf.SuppressTokensLogitsProcessor else None


def is_callers_own(rule: object) -> bool:
    """Whether a processor or a criterion runs the caller's code, which the engine must not do under its lock."""
    return not type(rule).__module__.startswith("transformers.") or type(rule) is hf.PrefixConstrainedLogitsProcessor


def draw_seeds(count: int) -> list[int]:
    """One for each sequence, from torch's generator, so that `torch.manual_seed` makes a call repeatable."""
    return torch.randint(1 << 62, (count,), device="cpu").tolist()
