"""From logits to the next tokens by transformers' rules, touching the whole vocabulary as seldom as they allow."""

import math
from typing import Any

import numpy as np
import torch
import transformers as hf
from torch import Tensor

# These look only at the scores' values and ignore those at -inf, so they do the same on a shortlist.
_WARPERS = (
    *(hf.TemperatureLogitsWarper, hf.TopKLogitsWarper, hf.TopPLogitsWarper, hf.MinPLogitsWarper),
    *(hf.TypicalLogitsWarper, hf.EpsilonLogitsWarper, hf.EtaLogitsWarper, hf.LogitNormalization),
)
_SPARE_RANKS = 8  # top-k keeps all that tie with the k-th
_NUCLEUS_RANKS = 512


class Chooser:
    """`processors` are split into the stock warpers at their end, and all that comes before."""

    def __init__(self, processors: list[Any], samples: bool) -> None:
        split = len(processors)
        while split and _is_warper(processors[split - 1]):
            split -= 1
        self._front, self._warpers, self._samples = processors[:split], processors[split:], samples
        self._heat = next((w for w in self._warpers[:1] if type(w) is hf.TemperatureLogitsWarper), None)
        self._cut = next((w for w in self._warpers if w is not self._heat), None)

    @property
    def ranks(self) -> int | None:
        """How many of the best logits decide, apart from those of `lowered` tokens. None if any logit may matter."""
        if not all(_lowered_ids(processor) is not None for processor in self._front):
            return None
        if type(self._cut) is hf.TopKLogitsWarper:
            return int(self._cut.top_k)
        return 1 if not self._samples and self._cut is None else None

    def mark_lowered(self, lowered: Tensor, new_ids: Tensor) -> None:
        """Mark in `[B, vocabulary]` the tokens whose scores the processors may lower once `new_ids` are seen."""
        for processor in self._front:
            ids = _lowered_ids(processor)
            if isinstance(ids, str):
                lowered.scatter_(1, new_ids.clamp(max=lowered.shape[1] - 1), True)
            elif isinstance(ids, Tensor):
                lowered[:, ids[ids < lowered.shape[1]]] = True

    @property
    def lowers(self) -> bool:
        return bool(self._front)

    def choose(self, input_ids: Tensor, scores: Tensor, luck: Tensor | None = None) -> Tensor:
        """`scores` is float32 `[B, vocabulary]`, and may be overwritten. `luck` has each row's own draw from [0, 1)."""
        for processor in self._front:
            scores = _process(processor, input_ids, scores)
        if not self._samples and not self._warpers:
            return torch.from_numpy(scores.numpy().argmax(1)) if _suits_numpy(scores) else scores.argmax(1)
        ids, warpers = None, self._warpers
        if shortlist := self._shortlist(scores):
            scores, ids, warpers = shortlist
        for warper in warpers:
            scores = warper(input_ids, scores)
        picks = _draw(scores, luck) if self._samples else scores.argmax(-1, keepdim=True)
        return (picks if ids is None else ids.gather(1, picks))[:, 0]

    def _shortlist(self, scores: Tensor) -> tuple[Tensor, Tensor, list[Any]] | None:
        """Scores and ids, in the ids' order, of all that can survive the first cut, and the warpers still to run."""
        cut, warpers = self._cut, self._warpers
        if type(cut) is hf.TopKLogitsWarper and cut.top_k + _SPARE_RANKS < scores.shape[1]:
            best, ids = _top(scores, cut.top_k + _SPARE_RANKS)
            if any(row[0] == row[-1] > -math.inf for row in best[:, cut.top_k - 1 :].tolist()):
                return None
        elif type(cut) is hf.TopPLogitsWarper and max(cut.min_tokens_to_keep, 4 * _NUCLEUS_RANKS) < scores.shape[1]:
            scores = scores if self._heat is None else scores / self._heat.temperature
            best, ids = _top(scores, max(_NUCLEUS_RANKS, cut.min_tokens_to_keep))
            shares = (best - scores.logsumexp(-1, keepdim=True)).exp()
            if not bool((shares.sum(-1) > cut.top_p + 1e-4).all()):
                return None
            beyond = shares.cumsum(-1) - shares >= cut.top_p
            beyond[:, : cut.min_tokens_to_keep] = False
            best, warpers = best.masked_fill(beyond, -math.inf), warpers[warpers.index(cut) + 1 :]
        else:
            return None
        ids, order = ids.sort(-1)
        return best.gather(1, order), ids, warpers


def _is_warper(processor: Any) -> bool:
    return type(processor) in _WARPERS and getattr(processor, "filter_value", -math.inf) == -math.inf


def _lowered_ids(processor: Any) -> Tensor | str | None:
    """The tokens that `processor` may lower, or "seen"; None if it may do anything else."""
    kind = type(processor)
    if kind is hf.RepetitionPenaltyLogitsProcessor:
        return "seen" if processor.penalty >= 1 else None
    if kind in (hf.MinLengthLogitsProcessor, hf.MinNewTokensLengthLogitsProcessor):
        return processor.eos_token_id.flatten()
    return processor.suppress_tokens if kind is hf.SuppressTokensLogitsProcessor else None


def _process(processor: Any, input_ids: Tensor, scores: Tensor) -> Tensor:
    """These stock processors make several passes over the vocabulary in order to change a few scores."""
    if type(processor) is hf.RepetitionPenaltyLogitsProcessor and _suits_numpy(scores):
        return _penalise(processor, input_ids, scores)
    if type(processor) is hf.MinLengthLogitsProcessor:
        least = processor.min_length
    elif type(processor) is hf.MinNewTokensLengthLogitsProcessor:
        least = processor.prompt_length_to_skip + processor.min_new_tokens
    else:
        return processor(input_ids, scores)
    if input_ids.shape[1] >= least:
        return scores
    ends = processor.eos_token_id.flatten().to(scores.device)
    return scores.index_fill_(1, ends[ends < scores.shape[1]], -math.inf)


def _suits_numpy(scores: Tensor) -> bool:
    """After a step the CPU's caches are cold, and then a small operation costs several times as much in torch."""
    return scores.is_cpu and scores.dtype == torch.float32 and not scores.requires_grad


def _penalise(processor: Any, input_ids: Tensor, scores: Tensor) -> Tensor:
    table, ids = scores.numpy(), input_ids.numpy()
    if processor.prompt_ignore_length is not None or ids.max(initial=0) >= table.shape[1]:
        return processor(input_ids, scores)
    places, penalty = (np.arange(len(ids))[:, None], ids), np.float32(processor.penalty)
    seen = table[places]
    with np.errstate(over="ignore"):
        table[places] = np.where(seen < 0, seen * penalty, seen / penalty)
    return scores


def _top(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """A CPU finds the maxima of short runs far faster than it ranks scores, so it ranks only the best runs."""
    width = math.gcd(scores.shape[1], 128)
    if not scores.is_cpu or width < 16 or 2 * count * width >= scores.shape[1]:
        return scores.topk(count)
    runs = scores.unflatten(1, (-1, width)).amax(2).topk(count).indices.numpy()
    ids = torch.from_numpy((runs[:, :, None] * width + np.arange(width)).reshape(len(runs), -1))
    best, places = scores.gather(1, ids).topk(count)
    return best, ids.gather(1, places)


def _draw(scores: Tensor, luck: Tensor | None) -> Tensor:
    """On a CPU `multinomial` draws a random number for every token, where one for each row is enough."""
    shares = scores.softmax(-1)
    if luck is not None:
        running = shares.cumsum(-1)
        return torch.searchsorted(running, luck[:, None] * running[:, -1:], right=True).clamp(max=scores.shape[1] - 1)
    if scores.is_cpu and math.isfinite((total := (running := shares.cumsum(-1))[:, -1:]).sum()):
        return torch.searchsorted(running, torch.rand(total.shape) * total, right=True)
    return torch.multinomial(shares, 1)
