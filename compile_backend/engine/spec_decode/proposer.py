"""Where draft tokens come from."""

from collections.abc import Collection, Iterator
from typing import NamedTuple, Protocol

from accelerate_awq.engine.sequence import Sequence


class DraftToken(NamedTuple):
    id: int
    probability: float  # that it and all before it are accepted


class Proposer(Protocol):
    """A wrong draft changes no answer, and only wastes rows of a step."""

    description: str  # for `explain`

    def propose(self, seqs: Collection[Sequence]) -> list[Iterator[DraftToken]]:
        """For each sequence, the tokens that may follow its text. The caller takes as many as pay."""

    def forget(self, seq: Sequence) -> None:
        """Drop whatever is kept for a sequence that has ended."""
