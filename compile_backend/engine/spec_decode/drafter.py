"""What the engine needs of a trained drafter. The package `drafters` has the kinds."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from torch import Tensor, nn
from transformers import PreTrainedModel

MAX_PASS_TOKENS = 256  # that a drafter reads at once
# A tokenizer numbers its tokens roughly from the commonest on. Of a larger vocabulary, a head may read only this many.
NUM_COMMON_TOKENS = 49152
_RECENT_TOKENS = 64
_MAX_RARE_SHARE = 0.125

Kind = TypeVar("Kind", bound="Drafter")


class UnusableDrafter(ValueError):
    """The option `draft` names something that cannot draft for this model."""


@dataclass(frozen=True)
class StateInput:
    """How a head gets a hidden state with each token: the target's where that has one, and else its own."""

    buffer: Tensor  # [MAX_PASS_TOKENS, width], of which the model reads a row for each token
    from_target: Callable[[list[Tensor]], Tensor]  # from the tapped states
    from_output: Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class DraftNetwork:
    """A drafter, joined to one target."""

    model: PreTrainedModel  # on token ids. What it gives as logits is its *output*, which may be hidden states
    # From outputs to logits over the target's vocabulary. The flag says whether rare tokens are likely to come.
    logits: Callable[[Tensor, bool], Tensor]
    relative_cost: float  # of a pass with one row, in the target's steps
    states: StateInput | None = None


class Drafter(ABC):
    """A draft model or a head, once it has been loaded. What it gets wrong costs only speed."""

    name: str  # for `explain`, the metrics and errors
    weights: nn.Module  # all that is its own. It follows the target to another device
    tapped_layers: tuple[int, ...] = ()  # it reads the target's residual stream after these numbers of layers
    reads_target_cache = False  # and has none of its own
    is_required = True  # otherwise, if it cannot be used, the model runs without it and warns

    @abstractmethod
    def network(self, target: PreTrainedModel) -> DraftNetwork:
        """It must not refer to `weights` itself, but may share its parts."""

    def optional(self: Kind) -> Kind:
        twin = copy.copy(self)
        twin.is_required = False
        return twin

    def __deepcopy__(self, memo: object) -> "Drafter":
        """Copies of a target share their drafter."""
        return self


def expects_rare_tokens(token_ids: Sequence[int]) -> bool:
    """Whether a text has lately had many, as one in another language than English has."""
    recent = token_ids[-_RECENT_TOKENS:]
    return sum(token_id >= NUM_COMMON_TOKENS for token_id in recent) > _MAX_RARE_SHARE * len(recent)
