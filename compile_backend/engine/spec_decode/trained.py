"""Rounds of drafting with a draft model or a head, for all sequences of a batch together.

Where the host has each token at once, as on a CPU, a draft ends by the drafter's confidence. An asynchronous device
gets a round of a planned depth right behind the target's step, and drafts while the host deals with that step's tokens.
The next step then takes the draft from the device.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from accelerate_awq.engine.execution.inputs import placeholder
from accelerate_awq.engine.sequence import Sequence
from accelerate_awq.engine.spec_decode.confidence import Calibration
from accelerate_awq.engine.spec_decode.draft_runner import Lane, in_flight_tokens, token_row
from accelerate_awq.engine.spec_decode.drafter import expects_rare_tokens
from accelerate_awq.engine.spec_decode.policy import DraftPolicy, Plan
from accelerate_awq.engine.spec_decode.prepared_drafter import PreparedDrafter
from accelerate_awq.engine.spec_decode.proposer import MAX_ROWS, DraftToken, StepCost
from accelerate_awq.engine.step import Scheduled

_LONG_MATCH = 8  # tokens. After a match in the text that was this long, another is likely to come


@dataclass
class _Draft:
    lane: int
    start: int = 0  # the length of the text that it follows
    ids: list[int] = field(default_factory=list)
    confidences: list[float] = field(default_factory=list)
    depth: int = 0
    fetch: Callable[[], list[list[int]]] | None = None  # if it was made on an asynchronous device

    def token_ids(self) -> list[int]:
        return self.ids if self.fetch is None else self.fetch()[self.lane][: self.depth]


@dataclass
class _Record:
    """What is known of the drafter's use to one sequence."""

    calibration: Calibration = field(default_factory=Calibration)
    last_draft: _Draft | None = None  # until it has been compared with the text
    length: int = 0  # of the text, when a draft was last considered
    steps_missed: int = 0  # in which a draft would have paid, had the drafter read the text


class _InFlight(NamedTuple):
    """A sequence's share of a step whose tokens the host does not have yet."""

    draft: tuple[int, ...] = ()
    chosen: tuple[int, ...] = ()


class TrainedProposer:
    def __init__(self, drafter: PreparedDrafter) -> None:
        self.name = drafter.name
        self._drafter = drafter
        self._cache = drafter.cache
        self._runner = drafter.runner
        self._policy = DraftPolicy(drafter.relative_cost)
        self._records: dict[Sequence, _Record] = {}
        self._ahead: dict[Sequence, _Draft] = {}  # what was drafted behind the latest step

    @property
    def drafts_ahead(self) -> bool:
        return self._runner.is_asynchronous and self._cache.can_go_back

    def would_draft(self, seqs: Collection[Sequence], cost: StepCost) -> bool:
        """Whether the host should wait for a pending step, so that a round can follow it."""
        return not self.drafts_ahead and bool(self._policy.plan(self._chances(seqs), cost).seqs)

    def discard_ahead(self) -> None:
        self._ahead = {}

    def draft_ahead(self, batch: list[Scheduled], seqs: Collection[Sequence], cost: StepCost) -> bool:
        """Launch a round for some of `seqs` behind the step of `batch`. False if none would pay."""
        in_flight = {}
        first_row = 0
        for item in batch:
            in_flight[item.seq] = _InFlight(item.draft, in_flight_tokens(first_row, item))
            first_row += item.num_logits
        self._ahead = self._round(seqs, in_flight, cost)
        return bool(self._ahead)

    def propose(self, seqs: Collection[Sequence], cost: StepCost) -> list[Iterator[DraftToken]]:
        for seq in seqs:
            self._learn(seq)
        drafts = self._ahead or self._round(seqs, {}, cost)  # a second round would overwrite the first one's tokens
        proposals = []
        for seq in seqs:
            draft = drafts.get(seq)
            if draft is not None:
                draft.start = len(seq.token_ids)
                self._records[seq].last_draft = draft
            proposals.append(iter(() if draft is None else self._tokens(seq, draft)))
        return proposals

    def token_ids(self, seq: Sequence) -> list[int]:
        """What the placeholders in its latest proposal stand for."""
        draft = self._records[seq].last_draft if seq in self._records else None
        return [] if draft is None else draft.token_ids()

    def note_accepted(self, seq: Sequence, count: int) -> None:
        """Of any proposer's draft, in the latest step."""
        if seq in self._ahead:
            self._cache.keep(seq, count)

    def forget(self, seq: Sequence) -> None:
        self._records.pop(seq, None)
        self._ahead.pop(seq, None)
        self._cache.forget(seq)

    def _learn(self, seq: Sequence) -> None:
        """Compare the last draft with what the target has chosen since, up to the first token that differs."""
        record = self._records.get(seq)
        if record is None or record.last_draft is None:
            return
        draft = record.last_draft
        record.last_draft = None
        num_right = 0
        for token_id, right_id in zip(draft.token_ids(), seq.token_ids[draft.start :][:MAX_ROWS], strict=False):
            record.calibration.note(draft.confidences[num_right] if draft.confidences else 1.0, token_id == right_id)
            if token_id != right_id:
                break
            num_right += 1
        if draft.fetch is None and not self._drafter.is_head:  # a head's entries must be made from the true states
            self._cache.keep(seq, min(num_right, draft.depth - 1))

    def _chances(self, seqs: Collection[Sequence]) -> dict[Sequence, float]:
        """Of those that can have a draft."""
        chances = {}
        for seq in seqs:
            fits = len(seq.token_ids) + 2 * MAX_ROWS < self._drafter.context_length
            if fits and _room(seq) > 0 and _is_plain_text(seq):
                if seq not in self._records:
                    self._records[seq] = _Record()
                chances[seq] = self._records[seq].calibration.overall
        return chances

    def _plan(self, seqs: Collection[Sequence], cost: StepCost) -> Plan:
        chances = self._chances(seqs)
        plan = self._policy.plan(chances, cost)
        for seq in chances:
            record = self._records[seq]
            growth = len(seq.token_ids) - record.length
            record.length = len(seq.token_ids)
            if growth:
                record.calibration.age()
            if growth >= _LONG_MATCH:
                record.steps_missed //= 2
        ready = []
        for seq in plan.seqs:
            record = self._records[seq]
            unread = self._cache.num_unread(seq)
            if self._policy.repays_reading(unread, plan.gain, record.steps_missed, _room(seq), cost):
                ready.append(seq)
            else:
                record.steps_missed += 1
        return plan._replace(seqs=ready)

    def _round(
        self, seqs: Collection[Sequence], in_flight: Mapping[Sequence, _InFlight], cost: StepCost
    ) -> dict[Sequence, _Draft]:
        plan = self._plan(seqs, cost)
        lanes = self._first_lanes(plan.seqs, in_flight)
        if not lanes:
            return {}
        steps = [in_flight.get(lane.target) or _InFlight((), (lane.target.token_ids[-1],)) for lane in lanes]
        self._runner.accept([step.draft for step in steps], [step.chosen for step in steps])
        drafts = {lane.target: _Draft(lane.number) for lane in lanes}
        try:
            if self._runner.is_asynchronous:
                self._draft_to_depth(lanes, drafts, plan.depth)
            else:
                self._draft_while_confident(lanes, drafts, cost)
        finally:
            self._cache.end_round()
        return drafts

    def _first_lanes(self, seqs: list[Sequence], in_flight: Mapping[Sequence, _InFlight]) -> list[Lane]:
        lanes: list[Lane] = []
        for seq in seqs:
            chosen = in_flight.get(seq, _InFlight()).chosen
            for chunk in self._cache.catch_up(seq, is_in_flight=bool(chosen)):
                self._runner.read(seq, chunk)
            item = self._cache.first_pass(seq, chosen, token_row(0, len(lanes)))
            if item is not None:
                lanes.append(Lane(len(lanes), seq, item, len(seq.token_ids) + len(chosen)))
        return lanes

    def _later_lanes(self, lanes: list[Lane], drafts: Mapping[Sequence, _Draft]) -> list[Lane]:
        later = []
        for lane in lanes:
            draft = drafts[lane.target]
            item = self._cache.later_pass(lane.target, lane.item, token_row(draft.depth, lane.number))
            if item is not None:
                later.append(Lane(lane.number, lane.target, item, lane.position + 1, tuple(draft.ids)))
        return later

    def _draft_to_depth(self, lanes: list[Lane], drafts: Mapping[Sequence, _Draft], max_depth: int) -> None:
        expects_rare = any(expects_rare_tokens(seq.token_ids) for seq in drafts)
        depth = 0
        while lanes:
            depth += 1
            self._runner.draft(lanes, depth, expects_rare)
            for lane in lanes:
                drafts[lane.target].depth = depth
            lanes = self._later_lanes(lanes, drafts) if depth < max_depth else []
        fetch = self._runner.fetch()
        for draft in drafts.values():
            draft.fetch = fetch

    def _draft_while_confident(self, lanes: list[Lane], drafts: Mapping[Sequence, _Draft], cost: StepCost) -> None:
        expects_rare = any(expects_rare_tokens(seq.token_ids) for seq in drafts)
        drafted: list[DraftToken] = []
        drafting_cost = 0.0
        depth = 0
        while lanes:
            depth += 1
            drafting_cost += self._policy.pass_cost(len(lanes), cost)
            tokens = self._runner.draft(lanes, depth, expects_rare)
            chances = {}
            for lane, (token_id, confidence) in zip(lanes, tokens, strict=True):
                seq = lane.target
                draft = drafts[seq]
                draft.ids.append(token_id)
                draft.confidences.append(confidence)
                draft.depth = depth
                drafted.append(self._tokens(seq, draft)[-1])
                if depth < _room(seq):
                    chances[seq] = drafted[-1].probability * self._records[seq].calibration.overall
            growing = self._policy.worth_another_token(chances, drafted, drafting_cost, cost)
            lanes = self._later_lanes([lane for lane in lanes if lane.target in growing], drafts)

    def _tokens(self, seq: Sequence, draft: _Draft) -> list[DraftToken]:
        calibration = self._records[seq].calibration
        if draft.fetch is None or seq.request.needs_tokens_on_host:
            token_ids = draft.token_ids()
        else:
            token_ids = [placeholder(token_row(depth, draft.lane)) for depth in range(1, draft.depth + 1)]
        chances = [calibration.of(confidence) for confidence in draft.confidences] or [calibration.overall] * MAX_ROWS
        tokens = []
        probability = 1.0
        for token_id, chance in zip(token_ids, chances, strict=False):
            probability *= chance
            tokens.append(DraftToken(token_id, probability))
        return tokens


def _room(seq: Sequence) -> int:
    """The most draft tokens that its answer could take."""
    return seq.max_len - 1 - len(seq.token_ids)


def _is_plain_text(seq: Sequence) -> bool:
    """Embeddings, such as an image's, mean nothing to a drafter."""
    request = seq.request
    return request.prompt_embeds is None and request.images is None and not request.position_offset
