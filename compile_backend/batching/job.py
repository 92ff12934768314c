"""One answer in the making."""

import random
import time
from array import array
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: tuple[tuple[int, float], ...] = ()
    alternatives: int | None = None  # how many to report beside each token's log-probability, if that is wanted

    @property
    def needs_all_logits(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty or self.logit_bias) or self.alternatives is not None


class Token(NamedTuple):
    id: int
    logprob: float | None = None  # the model's own, before any penalty or temperature
    alternatives: Sequence[tuple[int, float]] = ()


class Job:
    def __init__(
        self, prompt: Sequence[int], max_new_tokens: int, sampling: Sampling, ends: Collection[int], seed: int | None
    ) -> None:
        self.tokens = array("q", prompt)  # the answer is appended
        self.prompt_length, self.max_length = len(prompt), len(prompt) + max_new_tokens
        self.sampling, self.ends = sampling, ends
        self.luck = random.Random(None if seed is None else str(seed))  # an integer would lose its sign
        self.pages: list[int] = []
        self.keys: list[bytes] = []  # of its full pages
        self.cached = 0  # tokens whose keys and values are in the pages
        self.reused = 0  # prompt tokens that another request had already cached
        self.started = time.perf_counter()
        self.is_cancelled = False  # any thread may set this


class Event(NamedTuple):
    job: Job
    token: Token | None
    finish: str | None = None  # "stop" or "length"
    error: Exception | None = None
