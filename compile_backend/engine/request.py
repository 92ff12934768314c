"""What a caller wants of one sequence."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import NamedTuple, Protocol

import numpy as np
from torch import Tensor
from transformers import StoppingCriteria

from accelerate_awq.model_patches.images.prompt import PromptImages

FOREVER = sys.maxsize // 2


class Bias(NamedTuple):
    token_id: int
    value: float
    new_tokens: int = FOREVER  # it applies to this many at the start of the answer


@dataclass(frozen=True)
class SamplingParams:
    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    biases: tuple[Bias, ...] = ()
    processors: tuple[Callable[[Tensor, Tensor], Tensor], ...] = ()  # after the penalties; see `Request`
    top_logprobs: int | None = None  # how many to report beside each token's log-probability, if that is wanted

    @property
    def has_penalties(self) -> bool:
        return bool(self.repetition_penalty != 1 or self.presence_penalty or self.frequency_penalty)

    @property
    def num_deciding_logits(self) -> int:
        """How many of the largest logits can be chosen, leaving aside tokens that a penalty or a bias lowers."""
        rewards_repeats = self.repetition_penalty < 1 or min(self.presence_penalty, self.frequency_penalty) < 0
        raises_logits = rewards_repeats or any(bias.value > 0 for bias in self.biases)
        if raises_logits or self.processors or self.top_logprobs is not None:
            return FOREVER
        if not self.temperature:
            return 1
        return self.top_k or FOREVER


@dataclass(frozen=True)
class StopRules:
    max_new_tokens: int = FOREVER
    eos_token_ids: frozenset[int] = frozenset()
    criteria: tuple[StoppingCriteria, ...] = ()  # transformers', such as for stop strings


class Grammar(Protocol):
    """It ends an answer by allowing only end tokens."""

    def bitmask(self, draft: list[int]) -> np.ndarray:
        """int32 `[rows, vocabulary / 32]`: what may come now, and after each token of `draft` that is allowed."""

    def accept(self, token_id: int) -> None: ...

    def forced(self) -> list[int]:
        """Tokens that spell what must come next."""


class OutputKind(Enum):
    """What becomes of the logits that a step computes for a sequence."""

    TOKENS = auto()  # the sampler chooses from them
    LOGITS = auto()  # they go to a caller who chooses the tokens
    PROMPT_LOGPROBS = auto()  # they score the prompt's own tokens. Once all are scored, the sequence gets TOKENS


@dataclass(frozen=True, eq=False)
class Request:
    """Processors and criteria run under the engine's lock, so they must be transformers' own, and not the caller's."""

    sampling: SamplingParams = SamplingParams()
    stop: StopRules = StopRules()
    seed: int = 0
    grammar: Grammar | None = None

    output: OutputKind = OutputKind.TOKENS
    num_logits: int = 1  # for LOGITS: how many of the last tokens need them
    caller: object = None  # for LOGITS: one pass through the model has only one caller's rows
    longest_row: int = 0  # for LOGITS: the positions of the longest of those, which may be in another step
    records_timestamps: bool = False

    prompt_embeds: Tensor | None = None  # [prompt tokens, features], which the model reads in the place of their ids
    images: PromptImages | None = None  # from `Engine.accept_images`; see `with_images`
    position_offset: int = 0  # of a token's position from its index, as after an image
    adapter: str | None = None  # the name of one of the model's LoRA adapters, or `BASE`. None takes the active one

    speculate: bool = True
    prediction: tuple[int, ...] = ()  # what the caller expects the answer to be
    prefix_cache: bool = True
    cache_scope: str = ""  # whose text this is; only sequences with the same share blocks

    # For a caller who waits for all its rows and may read their cache. Such a sequence goes first, is never pre-empted,
    # and has its blocks until it is aborted. Once it has ended, it can be truncated, forked, extended and added again.
    keeps_blocks: bool = False
    keeps_windows: bool = False  # also those that a sliding window has left behind

    def __post_init__(self) -> None:
        if self.output is OutputKind.LOGITS and not self.keeps_blocks:
            raise ValueError("A request for logits must keep its blocks.")

    def with_images(self, images: PromptImages | None) -> "Request":
        return self if images is None else replace(self, images=images, position_offset=images.position_offset)

    @property
    def needs_tokens_on_host(self) -> bool:
        """Whether the host must have read a token before it can prepare the choice of the next."""
        return self.grammar is not None or bool(self.sampling.processors)
