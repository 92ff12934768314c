"""Where draft tokens come from. A wrong draft changes no answer, and only wastes rows of a step."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from accelerate_awq.custom_ops.device_registry import RowCost
from accelerate_awq.engine.sequence import Sequence

MAX_ROWS = 16  # of a step with drafts. More no longer come cheap, and a CPU's head would round them differently


class DraftToken(NamedTuple):
    id: int  # or a placeholder, which is negative, if the token is still on the device
    probability: float  # that it and all before it are accepted


@dataclass(frozen=True)
class StepCost:
    """What the next step would cost with drafts, in units of a step with one row."""

    num_rows: int  # without them
    max_draft_tokens: int
    row_cost: RowCost
    row_weight: float
    write_cost: float  # what the cache adds to each draft token
    wait_cost: float  # of a device that waits for the host, and could have run ahead
    rate_to_beat: float = 0.0  # what the step would yield with drafts that cost nothing to make

    def of_rows(self, num_draft_tokens: int) -> float:
        rows = self.row_cost.of(self.num_rows + num_draft_tokens, self.row_weight)
        return rows + num_draft_tokens * self.write_cost

    def rate(self, num_draft_tokens: int, num_accepted: float, drafting_cost: float = 0) -> float:
        """Tokens for each unit of cost. A device that is drafting does not wait."""
        waiting = self.wait_cost if num_draft_tokens else 0
        return (self.num_rows + num_accepted) / (self.of_rows(num_draft_tokens) + max(waiting, drafting_cost))


class Proposer(Protocol):
    name: str  # for `explain` and the metrics

    def propose(self, seqs: Collection[Sequence], cost: StepCost) -> list[Iterator[DraftToken]]:
        """For each sequence, the tokens that may follow its text. The caller takes as many as pay for their rows."""

    def forget(self, seq: Sequence) -> None:
        """Drop whatever is kept for a sequence that has ended, or has lost its blocks."""
