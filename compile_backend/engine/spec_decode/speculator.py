"""Which draft tokens are worth a row of the next step. Nothing here reads a clock, so a call repeats its steps."""

import contextlib
import heapq
from collections import defaultdict
from collections.abc import Collection, Iterator
from itertools import chain, islice
from typing import cast

import torch
from torch import Tensor

from accelerate_awq.config import EngineConfig
from accelerate_awq.custom_ops.devices import device_for
from accelerate_awq.custom_ops.runtime import fallback_log
from accelerate_awq.engine.errors import Unsupported
from accelerate_awq.engine.execution.paged_model import PagedModel
from accelerate_awq.engine.sequence import Sequence
from accelerate_awq.engine.spec_decode.ngram import NgramProposer
from accelerate_awq.engine.spec_decode.proposer import Drafter, DraftToken, StepCost, TrainedProposer
from accelerate_awq.engine.stats import Acceptance

_MAX_ROWS = 16  # of a step with drafts. More no longer come cheap, and a CPU's head would round them differently
_MIN_NEW_TOKENS = 4  # a shorter answer does not pay for reading its prompt
_MIN_GAIN = 1.03
_WAIT_COST = 0.25  # in steps: after a draft, a device that could have run ahead waits for the host
_EXPERTS_WEIGHT = 3  # each row reads experts of its own
_GOOD_MATCH = 0.75  # a match in the text whose first token is this likely goes before a trained proposer
_GRAMMAR = "a grammar"

Drafts = dict[Sequence, tuple[int, ...]]
_Proposals = dict[Sequence, Iterator[DraftToken]]


class Speculator:
    def __init__(self, model: PagedModel, write_cost: float) -> None:
        """`write_cost` is what the cache adds to each draft token, as a share of a step."""
        self.is_enabled = False
        self.ngram = NgramProposer()
        self.trained: TrainedProposer | None = None
        self.acceptance: defaultdict[str, Acceptance] = defaultdict(Acceptance)  # by the proposer's name
        self._drafter: Drafter | None = None
        self._proposer_of: dict[Sequence, str] = {}  # of its latest draft

        decoder = model.decoder
        device = device_for(decoder.device)
        self._target = decoder.model
        self._row_cost = device.kernels.row_cost
        self._write_cost = write_cost
        self._wait_cost = 0 if device.transfers is None else _WAIT_COST
        self._row_weight = 2 if decoder.dtype == torch.float32 else 1
        if model.summary is not None and "expert_matmul" in model.summary.ops:
            self._row_weight *= _EXPERTS_WEIGHT
        # At about this length a row's attention costs as much as its matmuls.
        self._long_text = 4 * cast(Tensor, decoder.model.get_input_embeddings().weight).shape[-1]

        self._max_rows = _MAX_ROWS
        must_keep_bits = decoder.device.type == "cpu" and not device.uses_inductor
        if must_keep_bits and model.summary is not None:
            self._max_rows = min(model.summary.invariant_rows, _MAX_ROWS)

        self.fallback_reason: str | None = None  # why this model can have no drafts
        if model.summary is None:
            self.fallback_reason = "the step is eager"
        elif not model.mixes_prefill:
            self.fallback_reason = "attention has no kernel for several tokens"
        elif self._max_rows < 2:
            self.fallback_reason = "a step with more rows would round differently"

    def configure(self, config: EngineConfig) -> None:
        self.is_enabled = config.speculate and self.fallback_reason is None
        drafter = config.draft if self.is_enabled else None
        if drafter is self._drafter:
            return
        self.close()
        fallback_log.clear(self)
        if drafter is not None:
            try:
                self.trained = drafter.open(self._target, config.prefix_cache)
            except Unsupported as error:
                fallback_log.record(self, f"the draft model is not used, because {error}")
        self._drafter = drafter

    def close(self) -> None:
        if self.trained is not None:
            self.trained.close()
        self.trained = None
        self._drafter = None

    def forget(self, seq: Sequence) -> None:
        self._proposer_of.pop(seq, None)
        self.ngram.forget(seq)
        if self.trained is not None:
            self.trained.forget(seq)

    def note_result(self, seq: Sequence, num_drafted: int, num_accepted: int) -> None:
        if seq not in self._proposer_of:  # it was withdrawn meanwhile
            return
        acceptance = self.acceptance[self._proposer_of[seq]]
        acceptance.num_drafted += num_drafted
        acceptance.num_accepted += num_accepted

    def drafts(self, seqs: Collection[Sequence], max_tokens: int = _MAX_ROWS) -> Drafts:
        """For a step in which all `seqs` decode: the drafts that promise the most tokens for its cost."""
        cost = self._cost_of(seqs, max_tokens)
        if cost is None:
            return {}
        proposals = self._free_proposals(seqs, cost)
        if self.trained is not None:
            self._replace_weak(proposals, self.trained, cost)
        return _most_paying(proposals, cost)

    def expects_drafts(self, seqs: Collection[Sequence]) -> bool:
        """Whether the texts so far suggest that the next step will have any. No model is run for this."""
        cost = self._cost_of(seqs, _MAX_ROWS)
        if cost is None:
            return False
        proposals = self._free_proposals(seqs, cost)
        if self.trained is not None and self.trained.would_draft(proposals, cost):
            return True
        return bool(_most_paying(proposals, cost))

    def _cost_of(self, seqs: Collection[Sequence], max_tokens: int) -> StepCost | None:
        """None if the step can have no drafts."""
        if not self.is_enabled or not 0 < len(seqs) < self._max_rows:
            return None
        weight = self._row_weight + max(len(seq.token_ids) for seq in seqs) / self._long_text
        max_tokens = min(self._max_rows - len(seqs), max_tokens)
        return StepCost(len(seqs), max_tokens, self._row_cost, weight, self._write_cost, self._wait_cost)

    def _free_proposals(self, seqs: Collection[Sequence], cost: StepCost) -> _Proposals:
        """What a grammar forces, or else what the text suggests."""
        seqs = [seq for seq in seqs if _takes_drafts(seq)]
        proposals = dict(zip(seqs, self.ngram.propose(seqs, cost), strict=True))
        for seq in seqs:
            forced = _forced_tokens(seq)
            self._proposer_of[seq] = _GRAMMAR if forced else self.ngram.name
            if forced:
                proposals[seq] = (DraftToken(token_id, 1.0) for token_id in forced)
        return proposals

    def _replace_weak(self, proposals: _Proposals, trained: TrainedProposer, cost: StepCost) -> None:
        weak = []
        for seq, proposal in proposals.items():
            first, proposals[seq] = _peek(proposal)
            if first is None or first.probability < _GOOD_MATCH:
                weak.append(seq)
        for seq, proposal in zip(weak, trained.propose(weak, cost), strict=True):
            first, proposal = _peek(proposal)
            if first is not None:
                proposals[seq] = proposal
                self._proposer_of[seq] = trained.name


def _most_paying(proposals: _Proposals, cost: StepCost) -> Drafts:
    best_rate = _MIN_GAIN * cost.rate(0, 0)
    best_count = 0
    num_accepted = 0.0  # as expected
    taken: list[tuple[Sequence, int]] = []
    for seq, token in islice(_likeliest_first(proposals), cost.max_draft_tokens):
        row_cost = cost.of_rows(len(taken) + 1) - cost.of_rows(len(taken))
        if token.probability < best_rate * row_cost:  # it does not pay, nor will any later one
            break
        taken.append((seq, token.id))
        num_accepted += token.probability
        rate = cost.rate(len(taken), num_accepted)
        if rate > best_rate:
            best_rate = rate
            best_count = len(taken)
    drafts: Drafts = {}
    for seq, token_id in taken[:best_count]:
        drafts[seq] = (*drafts.get(seq, ()), token_id)
    return drafts


def _likeliest_first(proposals: _Proposals) -> Iterator[tuple[Sequence, DraftToken]]:
    """A draft token is never likelier than the one before it, so each sequence's stay in order."""

    def within_limit(seq: Sequence) -> Iterator[tuple[Sequence, DraftToken]]:
        for token in islice(proposals[seq], max(seq.max_len - len(seq.token_ids) - 1, 0)):
            yield seq, token

    each = list(map(within_limit, proposals))
    return each[0] if len(each) == 1 else iter(heapq.merge(*each, key=lambda pair: -pair[1].probability))


def _takes_drafts(seq: Sequence) -> bool:
    request = seq.request
    if request.sampling.processors:  # which may keep a state
        return False
    return request.speculate and request.stop.max_new_tokens >= _MIN_NEW_TOKENS


def _forced_tokens(seq: Sequence) -> list[int]:
    if seq.request.grammar is not None:
        with contextlib.suppress(Exception):  # a grammar that has failed ends its sequence when its mask is asked for
            return seq.request.grammar.forced()
    return []


def _peek(proposal: Iterator[DraftToken]) -> tuple[DraftToken | None, Iterator[DraftToken]]:
    """Its first token, and the whole of it again."""
    first = next(proposal, None)
    return first, proposal if first is None else chain([first], proposal)
