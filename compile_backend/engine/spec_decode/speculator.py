"""Which draft tokens are worth a row of the next step. Nothing here reads a clock, so a call repeats its steps."""

import contextlib
import heapq
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import islice
from typing import NamedTuple, cast
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from accelerate_awq.config import EngineConfig
from accelerate_awq.custom_ops.devices import device_for
from accelerate_awq.custom_ops.runtime import fallback_log
from accelerate_awq.custom_ops.runtime.notices import first_line
from accelerate_awq.custom_ops.tuning.faults import raise_if_broken
from accelerate_awq.engine.errors import DEVICE_FAULT_HINT, Unsupported
from accelerate_awq.engine.execution.model_runner import ModelRunner
from accelerate_awq.engine.kv_cache.coordinator import CacheCoordinator
from accelerate_awq.engine.sequence import Sequence
from accelerate_awq.engine.spec_decode.drafter import Drafter, UnusableDrafter
from accelerate_awq.engine.spec_decode.ngram import NgramProposer
from accelerate_awq.engine.spec_decode.prepared_drafter import PreparedDrafter
from accelerate_awq.engine.spec_decode.proposer import MAX_ROWS, DraftToken, StepCost
from accelerate_awq.engine.spec_decode.trained import TrainedProposer
from accelerate_awq.engine.stats import Acceptance
from accelerate_awq.engine.step import Scheduled
from accelerate_awq.model_patches.paged.cache_specs import BLOCK_SIZE

_MIN_NEW_TOKENS = 4  # a shorter answer does not pay for reading its prompt
_MIN_GAIN = 1.03
_WAIT_COST = 0.25  # in steps: after a draft, a device that could have run ahead waits for the host
_EXPERTS_WEIGHT = 3  # each row reads experts of its own
_GOOD_MATCH = 0.75  # a match in the text whose first token is this likely goes before a trained proposer
_GRAMMAR = "a grammar"

Drafts = dict[Sequence, tuple[int, ...]]
_Proposals = dict[Sequence, Iterator[DraftToken]]


class _Choice(NamedTuple):
    drafts: Drafts
    rate: float


class Speculator:
    def __init__(self, runner: ModelRunner, cache: CacheCoordinator, write_cost: float) -> None:
        """`write_cost` is what the cache adds to each draft token, as a share of a step."""
        self.is_enabled = False
        self.ngram = NgramProposer()
        self.trained: TrainedProposer | None = None
        self.acceptance: defaultdict[str, Acceptance] = defaultdict(Acceptance)  # by the proposer's name
        self._drafter: Drafter | None = None
        self._in_use: PreparedDrafter | None = None
        self._prepared: WeakKeyDictionary[nn.Module, PreparedDrafter | str] = WeakKeyDictionary()  # or why it failed
        self._keeps_prefixes = False
        self._proposer_of: dict[Sequence, str] = {}  # of its latest draft

        model = runner.model
        decoder = model.decoder
        device = device_for(decoder.device)
        self._runner = runner
        self._cache = cache
        self._row_cost = device.kernels.row_cost
        self._write_cost = write_cost
        self._wait_cost = 0 if device.transfers is None else _WAIT_COST
        self._row_weight = 2 if decoder.dtype == torch.float32 else 1
        if model.summary is not None and "expert_matmul" in model.summary.ops:
            self._row_weight *= _EXPERTS_WEIGHT
        # At about this length a row's attention costs as much as its matmuls.
        self._long_text = 4 * cast(Tensor, decoder.model.get_input_embeddings().weight).shape[-1]

        self._max_rows = MAX_ROWS
        must_keep_bits = decoder.device.type == "cpu" and not device.uses_inductor
        if must_keep_bits and model.summary is not None:
            self._max_rows = min(model.summary.invariant_rows, MAX_ROWS)

        self.fallback_reason: str | None = None  # why this model can have no drafts
        if model.summary is None:
            self.fallback_reason = "the step is eager"
        elif not model.mixes_prefill:
            self.fallback_reason = "attention has no kernel for several tokens"
        elif self._max_rows < 2:
            self.fallback_reason = "a step with more rows would round differently"

    def configure(self, config: EngineConfig) -> None:
        """Raises `UnusableDrafter` if the user has asked for one that cannot serve."""
        self.is_enabled = config.speculate and self.fallback_reason is None
        self._keeps_prefixes = config.prefix_cache
        is_eager = self._runner.model.eager_reason is not None  # which has its own warning, and may pass
        drafter = config.draft if config.speculate and not is_eager else None
        if drafter is self._drafter:
            return
        self.close()
        if drafter is not None:
            self._open(drafter)
        self._drafter = drafter
        self.size_drafter_cache()

    def drafter_bytes_for(self, num_blocks: int) -> int:
        """By how much the drafter's cache grows if the target's gets this many blocks."""
        return 0 if self._in_use is None else self._in_use.cache.bytes_missing_for(num_blocks)

    def size_drafter_cache(self) -> None:
        """It is fixed if the target's is, for as many tokens. No sequence may have had a draft."""
        blocks = self._cache.sizer.limit.fixed_text_blocks
        if self._in_use is not None:
            with self._giving_up_on_failure():
                self._in_use.cache.open(None if blocks is None else blocks * BLOCK_SIZE)

    def close(self) -> None:
        if self._in_use is not None:
            self._in_use.close(self._keeps_prefixes)
        self._in_use = None
        self.trained = None
        self._drafter = None

    def release_memory(self, keep: PreparedDrafter | None = None) -> None:
        """Of the drafters, which must be closed."""
        for prepared in self._prepared.values():
            if isinstance(prepared, PreparedDrafter) and prepared is not keep:
                prepared.release_memory()

    @property
    def fallbacks(self) -> list[str]:
        if self._drafter is None:
            return []
        return fallback_log.reasons(self._drafter.weights) + ([] if self._in_use is None else self._in_use.fallbacks)

    def forget(self, seq: Sequence) -> None:
        self._proposer_of.pop(seq, None)
        self.ngram.forget(seq)
        if self.trained is not None:
            self.trained.forget(seq)

    def token_ids(self, item: Scheduled) -> tuple[int, ...]:
        """Its draft without placeholders. Should their tokens be lost, they stay, and so count as rejected."""
        if item.draft[0] >= 0 or self.trained is None:
            return item.draft
        return tuple(self.trained.token_ids(item.seq)[: len(item.draft)]) or item.draft

    def note_result(self, seq: Sequence, num_drafted: int, num_accepted: int) -> None:
        if seq not in self._proposer_of:  # it was withdrawn meanwhile
            return
        acceptance = self.acceptance[self._proposer_of[seq]]
        acceptance.num_drafted += num_drafted
        acceptance.num_accepted += num_accepted
        if self.trained is not None:
            self.trained.note_accepted(seq, num_accepted)

    def drafts(self, seqs: Collection[Sequence], max_tokens: int = MAX_ROWS) -> Drafts:
        """For a step in which all `seqs` decode: the drafts that promise the most tokens for its cost."""
        cost = self._cost_of(seqs, max_tokens)
        if cost is None:
            return {}
        proposals = self._free_proposals(seqs, cost)
        if self.trained is not None and self._replace_weak(proposals, self.trained, cost):
            cost = replace(cost, wait_cost=0)  # drafting has filled that time
        return _most_paying(proposals, cost).drafts

    def draft_ahead(self, batch: list[Scheduled], has_tokens_on_device: bool) -> bool:
        """After every launch. True if the device goes on to draft, so that the host can read the step's tokens."""
        trained = self.trained
        if trained is None or not trained.drafts_ahead:
            return False
        trained.discard_ahead()
        if not has_tokens_on_device or not all(item.num_logits for item in batch):
            return False
        going_on = [item for item in batch if _is_at_newest_token(item)]
        cost = self._cost_of([item.seq for item in going_on], self._cache.max_draft_tokens())
        if cost is None:
            return False
        # A match in the text is likely to go on, and only the host can follow it.
        seqs = [item.seq for item in going_on if not item.draft or self._proposer_of.get(item.seq) == trained.name]
        with self._giving_up_on_failure():
            return trained.draft_ahead(batch, list(filter(_takes_drafts, seqs)), cost)
        return False

    def expects_drafts(self, seqs: Collection[Sequence]) -> bool:
        """Whether the texts so far suggest that the next step will have any. No model is run for this."""
        cost = self._cost_of(seqs, MAX_ROWS)
        if cost is None:
            return False
        proposals = self._free_proposals(seqs, cost)
        if self.trained is not None and self.trained.would_draft(proposals, cost):
            return True
        return bool(_most_paying(proposals, cost).drafts)

    def _open(self, drafter: Drafter) -> None:
        if drafter.weights not in self._prepared:
            self._prepared[drafter.weights] = self._prepare(drafter)
        prepared = self._prepared[drafter.weights]
        if isinstance(prepared, PreparedDrafter):
            self.release_memory(keep=prepared)
            prepared.open(drafter)
            self._in_use = prepared
            self.trained = TrainedProposer(prepared)
        elif drafter.is_required:
            raise UnusableDrafter(f"The drafter {drafter.name} cannot be used, because {prepared}. Leave `draft` out.")
        else:
            reason = f"{drafter.name} is not used, because {prepared}"
            fallback_log.record(drafter.weights, reason, warns=self.fallback_reason is None)

    def _prepare(self, drafter: Drafter) -> PreparedDrafter | str:
        if self.fallback_reason is not None:
            return f"the model can check no drafts: {self.fallback_reason}"
        try:
            return PreparedDrafter(drafter, self._runner, self._cache)
        except Unsupported as error:
            return str(error)
        except Exception as error:  # such as no memory, where the model alone has enough
            if drafter.is_required:
                raise
            raise_if_broken(self._runner.model.decoder.device, "preparing a drafter", DEVICE_FAULT_HINT)
            return f"preparing it failed with {first_line(error)}"

    @contextlib.contextmanager
    def _giving_up_on_failure(self) -> Iterator[None]:
        """No answer ends because its drafter fails. It is tried again once the engine has been idle."""
        try:
            yield
        except Exception as error:
            raise_if_broken(self._runner.model.decoder.device, "drafting", DEVICE_FAULT_HINT)
            assert self._drafter is not None
            self.trained = None
            reason = f"{self._drafter.name} stopped drafting, because it failed with {first_line(error)}"
            fallback_log.record(self._drafter.weights, reason)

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

    def _replace_weak(self, proposals: _Proposals, trained: TrainedProposer, cost: StepCost) -> bool:
        """Ask the drafter where the text has no good match. True if it has answered."""
        weak = {}
        for seq, proposal in proposals.items():
            tokens = list(islice(proposal, cost.max_draft_tokens))
            proposals[seq] = iter(tokens)
            if not tokens or tokens[0].probability < _GOOD_MATCH:
                weak[seq] = iter(tokens)
        if not weak:
            return False
        cost = replace(cost, rate_to_beat=_most_paying(weak, cost).rate)
        has_answered = False
        with self._giving_up_on_failure():
            for seq, proposal in zip(weak, trained.propose(weak, cost), strict=True):
                tokens = list(proposal)
                if tokens:
                    proposals[seq] = iter(tokens)
                    self._proposer_of[seq] = trained.name
                    has_answered = True
        return has_answered


def _most_paying(proposals: _Proposals, cost: StepCost) -> _Choice:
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
    return _Choice(drafts, best_rate if best_count else 0.0)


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


def _is_at_newest_token(item: Scheduled) -> bool:
    """Whether its sequence goes on, and the host has all tokens but those that this step chooses."""
    return item.seq.finish_reason is None and len(item.seq.token_ids) == item.stop - len(item.draft)
