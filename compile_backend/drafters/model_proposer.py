"""Drafting with a small model, for all sequences of a batch together and only as deep as pays."""

import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field, replace

from accelerate_awq.drafters.confidence import Calibration
from accelerate_awq.engine import DraftToken, Engine, Request, Sequence, StepCost, StopRules, Token

_MIN_GAIN = 1.03  # that a first draft step must promise


@dataclass(eq=False)
class _Text:
    """One of the target's sequences, in the drafter's engine."""

    request: Request  # for one token
    # It holds only tokens that the target has chosen. Drafts go on in a fork, so that no cache has to go back.
    base: Sequence
    calibration: Calibration = field(default_factory=Calibration)
    last_draft: list[Token] = field(default_factory=list)  # which followed `base`
    has_failed: bool = False  # as when the drafter's cache could not grow


@dataclass(eq=False)
class _Draft:
    text: _Text
    seq: Sequence  # the base, and from the second token on its fork
    room: int  # the most tokens that it may get
    tokens: list[DraftToken] = field(default_factory=list)

    @property
    def next_probability(self) -> float:
        return (self.tokens[-1].probability if self.tokens else 1.0) * self.text.calibration.overall


class ModelProposer:
    def __init__(
        self, name: str, engine: Engine, relative_cost: float, vocab_size: int, release: Callable[[], None]
    ) -> None:
        """`relative_cost` is that of a step of `engine`, in the target's steps. `vocab_size` is the target's."""
        self.name = name
        self._engine = engine
        self._relative_cost = relative_cost
        self._vocab_size = vocab_size
        self._release = release
        self._texts: dict[Sequence, _Text] = {}

    def would_draft(self, seqs: Collection[Sequence], cost: StepCost) -> bool:
        drafts = self._start(seqs)
        return bool(self._worth_another_token(list(drafts.values()), [], 0, cost))

    def propose(self, seqs: Collection[Sequence], cost: StepCost) -> list[Iterator[DraftToken]]:
        drafts = self._start(seqs)
        for seq, draft in drafts.items():
            _learn(draft.text, seq)
        growing = list(drafts.values())
        drafting_cost = 0.0
        try:
            while True:
                growing = self._worth_another_token(growing, drafts.values(), drafting_cost, cost)
                if not growing:
                    break
                for seq, draft in drafts.items():
                    if draft in growing:
                        self._prepare(draft, seq)
                drafting_cost += self._step_cost(len(growing), cost)
                growing = self._draft_one_token(growing)
        finally:
            self._engine.abort([draft.seq for draft in drafts.values() if draft.seq is not draft.text.base])
        return [iter(drafts[seq].tokens if seq in drafts else ()) for seq in seqs]

    def forget(self, seq: Sequence) -> None:
        text = self._texts.pop(seq, None)
        if text is not None:
            self._engine.abort([text.base])

    def close(self) -> None:
        for seq in list(self._texts):
            self.forget(seq)
        self._release()

    def _start(self, seqs: Collection[Sequence]) -> dict[Sequence, _Draft]:
        drafts = {}
        for seq in seqs:
            if seq.request.prompt_embeds is not None or seq.request.images is not None:  # unknown to another model
                continue
            if seq not in self._texts:
                request = _draft_request(seq.request)
                self._texts[seq] = _Text(request, Sequence([], request))
            text = self._texts[seq]
            room = min(seq.max_len - 1, self._engine.decoder.context_length) - len(seq.token_ids)
            has_grown = len(seq.token_ids) > len(text.base.token_ids)  # unless the last step was interrupted
            if has_grown and not text.has_failed:
                drafts[seq] = _Draft(text, text.base, room)
        return drafts

    def _worth_another_token(
        self, growing: list[_Draft], all_drafts: Collection[_Draft], drafting_cost: float, cost: StepCost
    ) -> list[_Draft]:
        """Those that should take one more step together. None, unless that raises the tokens for the whole cost."""
        count = sum(len(draft.tokens) for draft in all_drafts)
        num_accepted = sum(token.probability for draft in all_drafts for token in draft.tokens)
        best_rate = cost.rate(count, num_accepted, drafting_cost) if count else _MIN_GAIN * cost.rate(0, 0)
        best: list[_Draft] = []
        candidates = [draft for draft in growing if len(draft.tokens) < draft.room]
        candidates.sort(key=lambda draft: -draft.next_probability)
        for taken, draft in enumerate(candidates[: max(cost.max_draft_tokens - count, 0)], 1):
            num_accepted += draft.next_probability
            rate = cost.rate(count + taken, num_accepted, drafting_cost + self._step_cost(taken, cost))
            if rate > best_rate:
                best_rate = rate
                best = candidates[:taken]
        return best

    def _step_cost(self, num_rows: int, cost: StepCost) -> float:
        """The host waits for each, since it reads the confidence."""
        return self._relative_cost * cost.row_cost.of(num_rows, 1) + cost.wait_cost

    def _prepare(self, draft: _Draft, target: Sequence) -> None:
        text = draft.text
        if draft.tokens:
            if draft.seq is text.base:
                [draft.seq] = self._engine.dynamic_caches.fork([text.base])
            draft.seq.extend([draft.tokens[-1].id], text.request)
            return
        vocab_size = self._engine.vocab_size
        new_ids = target.token_ids[len(text.base.token_ids) :]
        text.base.extend([token_id if token_id < vocab_size else 0 for token_id in new_ids], text.request)

    def _draft_one_token(self, drafts: list[_Draft]) -> list[_Draft]:
        """Returns those that have got one."""
        seqs = [draft.seq for draft in drafts]
        chosen: dict[Sequence, Token | None] = {}
        self._engine.add(seqs)
        while any(seq.finish_reason is None for seq in seqs):
            chosen |= {output.seq: output.token for output in self._engine.step()}
        grown = []
        for draft in drafts:
            token = chosen.get(draft.seq)
            if draft.seq.error is not None:
                draft.text.has_failed = True
                self._engine.abort([draft.text.base])
                continue
            draft.seq.truncate(draft.seq.prompt_len)  # the token is only a draft
            if token is not None and token.id < self._vocab_size:
                before = draft.tokens[-1].probability if draft.tokens else 1.0
                draft.tokens.append(DraftToken(token.id, before * draft.text.calibration.of(_confidence(token))))
                draft.text.last_draft.append(token)
                grown.append(draft)
        return grown


def _draft_request(target: Request) -> Request:
    """With the target's seed, the drafter draws the same random number at each position, and so agrees more often."""
    sampling = replace(target.sampling, presence_penalty=0.0, frequency_penalty=0.0, biases=(), top_logprobs=0)
    return Request(
        sampling,
        StopRules(1),
        target.seed,
        prefix_cache=target.prefix_cache,
        cache_scope=target.cache_scope,
        keeps_blocks=True,
    )


def _learn(text: _Text, target: Sequence) -> None:
    """Compare the last draft with what the target has chosen since, up to the first that differs."""
    text.calibration.age()
    start = len(text.base.token_ids)
    for token, right_id in zip(text.last_draft, target.token_ids[start : start + len(text.last_draft)], strict=False):
        text.calibration.note(_confidence(token), token.id == right_id)
        if token.id != right_id:
            break
    text.last_draft = []


def _confidence(token: Token) -> float:
    return math.exp(token.logprob or 0.0)
