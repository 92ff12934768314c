"""One answer in the making, with its own rules for sampling and for stopping."""

import sys
from array import array
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor
from transformers import MaxTimeCriteria, StoppingCriteria

from accelerate_awq.custom_ops.weights.screen import Screen
from accelerate_awq.engine.drafter import Drafter

FOREVER = sys.maxsize // 2

_ids = count()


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
    processors: tuple[Callable[[Tensor, Tensor], Tensor], ...] = ()  # transformers', after the penalties
    top_logprobs: int | None = None  # how many to report beside each token's log-probability, if that is wanted

    @property
    def has_penalties(self) -> bool:
        return bool(self.repetition_penalty != 1 or self.presence_penalty or self.frequency_penalty)

    @property
    def num_deciding_logits(self) -> int:
        """How many of the largest logits can be chosen, leaving aside tokens that a penalty or a bias lowers."""
        raises = self.repetition_penalty < 1 or min(self.presence_penalty, self.frequency_penalty) < 0
        if raises or any(bias.value > 0 for bias in self.biases) or self.processors or self.top_logprobs is not None:
            return FOREVER
        return (self.top_k or FOREVER) if self.temperature else 1


@dataclass(frozen=True)
class StopRules:
    max_new_tokens: int = FOREVER
    eos_token_ids: frozenset[int] = frozenset()
    criteria: tuple[StoppingCriteria, ...] = ()  # transformers', such as for stop strings

    def finish_reason(self, seq: "Sequence") -> str | None:
        if seq.token_ids[-1] in self.eos_token_ids:
            return "stop"
        for criterion in self.criteria:
            if criterion(seq.as_tensor(), None):
                return "length" if isinstance(criterion, MaxTimeCriteria) else "stop"
        return "length" if len(seq.token_ids) - seq.prompt_len >= self.max_new_tokens else None


class Grammar(Protocol):
    """It ends an answer by allowing only end tokens."""

    def bitmask(self, draft: list[int]) -> np.ndarray:
        """int32 `[rows, vocabulary / 32]`: what may come now, and after each token of `draft` that is allowed."""

    def accept(self, token_id: int) -> None: ...

    def forced(self) -> list[int]:
        """Tokens that spell what must come next."""


class Token(NamedTuple):
    id: int
    logprob: float | None = None  # the model's own, before any penalty or temperature
    top_logprobs: tuple[tuple[int, float], ...] = ()


class Sequence:
    def __init__(
        self,
        prompt: Iterable[int],
        sampling: SamplingParams = SamplingParams(),
        stop: StopRules = StopRules(),
        seed: int = 0,
    ) -> None:
        self.id = next(_ids)
        self.token_ids = array("q", prompt)  # the answer is appended
        self.prompt_len, self.sampling, self.stop, self.seed = len(self.token_ids), sampling, stop, seed
        self.position_offset = 0  # of a token's position from its index, as after an image
        self.num_logits = 1  # how many of its last tokens need logits
        self.target_len = FOREVER  # at which it pauses, for a caller who must see each token before the next step
        self.keeps_blocks = False  # its caller frees them and waits for all its rows, so it is never pre-empted
        self.screen: Screen | None = None
        self.grammar: Grammar | None = None
        self.prompt_logprobs: list[Token] | None = None  # a list gets the prompt's tokens from the second on
        self.prediction: list[int] = []  # what the caller expects the answer to be
        self.drafter: Drafter | None = None
        self.lookahead: list[int] = []  # further tokens for this step: a draft, or `~row` for one still being chosen

        self.block_table: list[int] = []
        self.window_table: list[int] = []  # the same for layers with a window; blocks left behind are the null block
        self.state_slots = (0, 0)  # of its recurrent state: the one that the next step reads, and that it writes
        self.keeps_windows = False  # whether its caller may go back further than a draft
        self.num_computed = 0  # tokens whose keys and values are in the blocks
        self.num_cached = 0  # prompt tokens that were found there
        self.salt: bytes | None = None  # sequences with the same may share blocks
        self.cache_scope = ""  # whose text this is; only sequences with the same share blocks
        self.block_hashes: list[bytes] = []
        self.num_exact: int | None = None  # tokens that were computed in whole pieces and alone, if it is cut so

        self.finish_reason: str | None = None  # "stop", "length", "abort" or "error"
        self.error: Exception | None = None
        self.started = self.finished = 0.0
        self.timestamps: list[float] | None = None  # of each new token, if wanted
        self.num_steps = self.screened_steps = 0  # after its prompt

    @property
    def max_len(self) -> int:
        return self.prompt_len + self.stop.max_new_tokens

    @property
    def scores_prompt(self) -> bool:
        return self.prompt_logprobs is not None and len(self.prompt_logprobs) < self.prompt_len - 1

    @property
    def output_ids(self) -> list[int]:
        return self.token_ids[self.prompt_len :].tolist()

    def as_tensor(self) -> Tensor:
        return torch.from_numpy(np.array(self.token_ids[:]))[None]  # an array that NumPy is reading cannot grow


class Scheduled(NamedTuple):
    """A step's share of a sequence: its tokens from `start` to `stop`, of which the last `num_logits` need logits."""

    seq: Sequence
    start: int
    stop: int
    num_logits: int


class Row(NamedTuple):
    """The place of a token that is to be chosen: after `seq`, and after this much of its draft."""

    seq: Sequence
    draft: list[int]


class Output(NamedTuple):
    seq: Sequence
    token: Token | None  # None after an error
    finish_reason: str | None
