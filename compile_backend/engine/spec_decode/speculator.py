"""Which draft tokens are worth a row of the next step. Nothing here reads a clock, so a call repeats its steps."""

import contextlib
import heapq
from collections.abc import Collection, Iterator
from itertools import islice
from typing import cast

import torch
from torch import Tensor

from accelerate_awq.custom_ops.devices import device_for
from accelerate_awq.engine.execution.paged_model import PagedModel
from accelerate_awq.engine.sequence import Sequence
from accelerate_awq.engine.spec_decode.proposer import DraftToken, Proposer

_MAX_ROWS = 16  # of a step with drafts. More no longer come cheap, and a CPU's head would round them differently
_MIN_NEW_TOKENS = 4  # a shorter answer does not pay for reading its prompt
_MIN_GAIN = 1.03
_WAIT_COST = 0.25  # in steps: after a draft, a device that could have run ahead waits for the host
_EXPERTS_WEIGHT = 3  # each row reads experts of its own

Drafts = dict[Sequence, tuple[int, ...]]


class Speculator:
    """Costs are in units of a step with one row."""

    def __init__(self, model: PagedModel, proposer: Proposer, write_cost: float) -> None:
        """`write_cost` is what the cache adds to each draft token."""
        self.proposer = proposer
        self.is_enabled = False
        decoder = model.decoder
        device = device_for(decoder.device)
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

    def drafts(self, seqs: Collection[Sequence], max_tokens: int = _MAX_ROWS) -> Drafts:
        """For a step in which all `seqs` decode: the drafts that promise the most tokens for its cost."""
        num_rows = len(seqs)
        if not self.is_enabled or not 0 < num_rows < self._max_rows:
            return {}
        weight = self._row_weight + max(len(seq.token_ids) for seq in seqs) / self._long_text
        cost = self._row_cost.of(num_rows, weight)
        expected_tokens = float(num_rows)
        best_rate = _MIN_GAIN * expected_tokens / cost
        best_count = 0
        taken: list[tuple[Sequence, int]] = []
        for seq, token in islice(self._likeliest_first(seqs), min(self._max_rows - num_rows, max_tokens)):
            count = len(taken) + 1
            next_cost = self._row_cost.of(num_rows + count, weight) + count * self._write_cost
            if token.probability < best_rate * (next_cost - cost):  # it does not pay, nor will any later one
                break
            taken.append((seq, token.id))
            cost = next_cost
            expected_tokens += token.probability
            rate = expected_tokens / (cost + self._wait_cost)
            if rate > best_rate:
                best_rate = rate
                best_count = count
        drafts: Drafts = {}
        for seq, token_id in taken[:best_count]:
            drafts[seq] = (*drafts.get(seq, ()), token_id)
        return drafts

    def _likeliest_first(self, seqs: Collection[Sequence]) -> Iterator[tuple[Sequence, DraftToken]]:
        """A draft token is never likelier than the one before it, so each sequence's stay in order."""
        seqs = [seq for seq in seqs if _takes_drafts(seq)]
        proposals = list(map(_within_rules, seqs, self.proposer.propose(seqs)))
        if len(proposals) == 1:
            return proposals[0]
        return iter(heapq.merge(*proposals, key=lambda pair: -pair[1].probability))


def _takes_drafts(seq: Sequence) -> bool:
    request = seq.request
    if request.sampling.processors:  # which may keep a state
        return False
    return request.speculate and request.stop.max_new_tokens >= _MIN_NEW_TOKENS


def _within_rules(seq: Sequence, proposal: Iterator[DraftToken]) -> Iterator[tuple[Sequence, DraftToken]]:
    """What a grammar forces goes before any proposal, and no draft reaches past the answer's limit."""
    forced = []
    if seq.request.grammar is not None:
        with contextlib.suppress(Exception):  # a grammar that has failed ends its sequence when its mask is asked for
            forced = seq.request.grammar.forced()
    if forced:
        proposal = (DraftToken(token_id, 1.0) for token_id in forced)
    room = max(seq.max_len - len(seq.token_ids) - 1, 0)
    for token in islice(proposal, room):
        yield seq, token
