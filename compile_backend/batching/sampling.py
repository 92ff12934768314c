"""Each row's next token, by its own settings and its own random numbers. Rows with equal settings go together."""

from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
import transformers as hf
from torch import Tensor

from accelerate_awq.batching.job import Job, Sampling, Token
from accelerate_awq.custom_ops.screen import Screen
from accelerate_awq.decoding.choosing import Chooser
from accelerate_awq.decoding.head import MAX_RANKS, MAX_ROWS, ScreenedHead

_COLDEST = 1e-5  # a temperature under this is greedy, and would overflow


def choose(jobs: Sequence[Job], logits: Tensor) -> list[Token]:
    """`logits` is `[len(jobs), vocabulary]`, and may be overwritten."""
    groups = defaultdict(list)
    for row, job in enumerate(jobs):
        groups[job.sampling].append(row)
    tokens: dict[int, Token] = {}
    for sampling, rows in groups.items():
        scores = (logits if len(groups) == 1 else logits[rows]).float()
        tokens.update(zip(rows, _choose_alike([jobs[row] for row in rows], sampling, scores), strict=True))
    return [tokens[row] for row in range(len(jobs))]


def screened_head(jobs: Sequence[Job], screen: Screen | None) -> ScreenedHead | None:
    if screen is None or len(jobs) > MAX_ROWS:
        return None
    ranks = [None if job.sampling.needs_all_logits else _chooser(job.sampling).ranks for job in jobs]
    if None in ranks or (most := max(filter(None, ranks))) > min(MAX_RANKS, screen.outputs):
        return None
    lowered = None
    if any(job.sampling.repetition_penalty != 1 for job in jobs):
        lowered = screen.codes.new_zeros((len(jobs), screen.outputs), dtype=torch.bool)
        lowered.scatter_(1, _seen(jobs).to(lowered.device), True)
    return ScreenedHead(screen, most, lowered)


def _choose_alike(jobs: Sequence[Job], sampling: Sampling, scores: Tensor) -> list[Token]:
    logprobs = None if sampling.alternatives is None else scores.log_softmax(-1)
    if sampling.logit_bias:
        ids, biases = zip(*sampling.logit_bias, strict=True)
        scores[:, ids] += scores.new_tensor(biases)
    if sampling.presence_penalty or sampling.frequency_penalty:
        for row, job in zip(scores, jobs, strict=True):
            said, counts = (x.to(scores.device) for x in _tokens(job)[job.prompt_length :].unique(return_counts=True))
            row[said] -= sampling.presence_penalty + sampling.frequency_penalty * counts
    seen: Any = None if sampling.repetition_penalty == 1 else _seen(jobs).to(scores.device)
    is_greedy = sampling.temperature < _COLDEST
    luck = None if is_greedy else scores.new_tensor([job.luck.getrandbits(24) / 2**24 for job in jobs])
    picks = _chooser(sampling).choose(seen, scores, luck)
    if logprobs is None:
        return list(map(Token, picks.tolist()))
    own = logprobs.gather(1, picks[:, None])[:, 0]
    best = logprobs.topk(min(sampling.alternatives or 0, logprobs.shape[1]))
    others = (list(zip(*pair, strict=True)) for pair in zip(best.indices.tolist(), best.values.tolist(), strict=True))
    return list(map(Token, picks.tolist(), own.tolist(), others))


def _tokens(job: Job) -> Tensor:
    return torch.frombuffer(bytearray(job.tokens), dtype=torch.long)


def _seen(jobs: Sequence[Job]) -> Tensor:
    """Each row's tokens, padded with its first."""
    padded = torch.nn.utils.rnn.pad_sequence([_tokens(job) for job in jobs], batch_first=True, padding_value=-1)
    return padded.where(padded >= 0, padded[:, :1])


@lru_cache(maxsize=512)
def _chooser(sampling: Sampling) -> Chooser:
    """The processors that `generate` would make, in its order."""
    processors: list[Any] = []
    if sampling.repetition_penalty != 1:
        processors.append(hf.RepetitionPenaltyLogitsProcessor(float(sampling.repetition_penalty)))
    if samples := sampling.temperature >= _COLDEST:
        warpers: list[tuple[Any, float, float]] = [
            (hf.TemperatureLogitsWarper, float(sampling.temperature), 1),
            (hf.TopKLogitsWarper, sampling.top_k, 0),
            (hf.TopPLogitsWarper, sampling.top_p, 1),
            (hf.MinPLogitsWarper, sampling.min_p, 0),
        ]
        processors += [warper(setting) for warper, setting, neutral in warpers if setting != neutral]
    return Chooser(processors, samples)
