"""Whether a trained drafter pays, for which sequences and how deep. Costs come from sizes, never from a clock."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from accelerate_awq.engine.sequence import Sequence
from accelerate_awq.engine.spec_decode.proposer import DraftToken, StepCost

_MIN_GAIN = 1.03
_COST_MARGIN = 1.4  # a round must pay even if a pass takes this much longer than its size suggests
_MAX_PLANNED_DEPTH = 8
# A drafter reads what it has missed once half of the gain that it has missed, in these steps more, would have paid.
_STEPS_IN_ADVANCE = 2
_MISSED_SHARE = 0.5


class Plan(NamedTuple):
    seqs: list[Sequence]
    depth: int  # for a device that cannot stop by the drafter's confidence
    gain: float  # what a round saves for each of `seqs`, in steps


class DraftPolicy:
    def __init__(self, relative_cost: float) -> None:
        self._relative_cost = relative_cost

    def pass_cost(self, num_rows: int, cost: StepCost) -> float:
        return self._relative_cost * cost.row_cost.of(num_rows, 1)

    def plan(self, chances: Mapping[Sequence, float], cost: StepCost) -> Plan:
        """The round that promises most, before any token is drafted. `chances` are those of a token being accepted."""
        ranked = sorted(chances, key=lambda seq: -chances[seq])
        base_rate = max(cost.rate(0, 0), cost.rate_to_beat)
        best_rate = _MIN_GAIN * base_rate
        best = Plan([], 0, 0.0)
        for depth in range(1, _MAX_PLANNED_DEPTH + 1):
            num_accepted = 0.0
            for count, seq in enumerate(ranked[: cost.max_draft_tokens // depth], 1):
                num_accepted += sum(chances[seq] ** power for power in range(1, depth + 1))
                rate = cost.rate(count * depth, num_accepted, _COST_MARGIN * depth * self.pass_cost(count, cost))
                if rate > best_rate:
                    best_rate = rate
                    best = Plan(ranked[:count], depth, (rate / base_rate - 1) * cost.of_rows(count * depth) / count)
            if best.depth < depth:
                break
        return best

    def repays_reading(self, num_tokens: int, gain: float, steps_missed: int, room: int, cost: StepCost) -> bool:
        """Whether the drafter should read the tokens that it is behind by, such as a prompt.

        Nobody knows for how long it will be wanted. The longer that has been so, the longer it is taken to last.
        """
        reading = self.pass_cost(num_tokens, cost) - self.pass_cost(1, cost)
        return reading <= gain * min(_MISSED_SHARE * (steps_missed + _STEPS_IN_ADVANCE), room)

    def worth_another_token(
        self, chances: Mapping[Sequence, float], drafted: Collection[DraftToken], drafting_cost: float, cost: StepCost
    ) -> list[Sequence]:
        """Those that should take one more pass together. None, unless that raises the tokens for the whole cost.

        `chances` are those of each one's next token being accepted, with all before it.
        """
        count = len(drafted)
        num_accepted = sum(token.probability for token in drafted)
        best_rate = cost.rate(count, num_accepted, drafting_cost)
        ranked = sorted(chances, key=lambda seq: -chances[seq])
        best: list[Sequence] = []
        for taken, seq in enumerate(ranked[: max(cost.max_draft_tokens - count, 0)], 1):
            num_accepted += chances[seq]
            rate = cost.rate(count + taken, num_accepted, drafting_cost + self.pass_cost(taken, cost))
            if rate > best_rate:
                best_rate = rate
                best = ranked[:taken]
        return best
