"""What the stages of a step hand to one another."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from torch import Tensor

from accelerate_awq.engine.request import OutputKind
from accelerate_awq.engine.sequence import Sequence, Token


class Scheduled(NamedTuple):
    """A step's share of a sequence: its tokens from `start` to `stop`, of which the last `num_logits` need logits.

    Usually those are all in `seq.token_ids`. In two cases they reach past its end: with a `draft`, and with a
    `pending_row`. The two never come together. A draft that is still on the device consists of placeholders.
    """

    seq: Sequence
    start: int
    stop: int
    num_logits: int
    output: OutputKind = OutputKind.TOKENS
    draft: tuple[int, ...] = ()  # tokens that may follow the newest. Each is computed and gets logits, as that one does
    pending_row: int | None = None  # the one token is still on the device: the pending step chooses it, in this row
    bitmask: np.ndarray | None = None  # from the grammar, with a row for each of the logits

    @property
    def num_tokens(self) -> int:
        return self.stop - self.start

    @property
    def has_embeds(self) -> bool:
        """The caller's, or an image's. Text before an image counts too, since its positions have no offset yet."""
        request = self.seq.request
        if request.images is not None:
            return self.start < request.images.stop
        return request.prompt_embeds is not None and self.start < self.seq.prompt_len

    def with_draft(self, draft: tuple[int, ...]) -> "Scheduled":
        """The same share, with this draft in the place of its own."""
        change = len(draft) - len(self.draft)
        return self._replace(stop=self.stop + change, num_logits=self.num_logits + change, draft=draft)


@dataclass
class SchedulerOutput:
    batch: list[Scheduled] = field(default_factory=list)
    failed: list[Sequence] = field(default_factory=list)  # which the scheduler had to end, as for want of memory
    dropped: set[Sequence] = field(default_factory=set)  # that ended while the step was pending, and were extended


@dataclass
class ModelOutput:
    """Each sequence that has logits in the step is in the field for its `OutputKind`."""

    tokens: dict[Sequence, list[Token]] = field(default_factory=dict)  # one for each of its logits
    logits: dict[Sequence, Tensor] = field(default_factory=dict)
    prompt_logprobs: dict[Sequence, list[Token]] = field(default_factory=dict)
    is_screened: bool = False  # whether the tokens come from the screened head
