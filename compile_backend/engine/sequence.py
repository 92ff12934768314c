"""One text in the engine: its tokens, how far they are computed, and what came of it."""

import copy
from array import array
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from accelerate_awq.engine.block_hashes import BlockHashes
from accelerate_awq.engine.request import FOREVER, OutputKind, Request

_ids = count()


class Token(NamedTuple):
    id: int
    logprob: float | None = None  # the model's own, before any penalty or temperature
    top_logprobs: tuple[tuple[int, float], ...] = ()


@dataclass(frozen=True)
class AdapterSlot:
    """A slot keeps its adapter for as long as anything refers to this."""

    number: int  # in the step's stacks
    digest: bytes  # stands for the adapter's values


@dataclass
class SequenceStats:
    started: float = 0.0
    finished: float = 0.0
    timestamps: list[float] = field(default_factory=list)  # of each new token, if the request records them
    num_cached: int = 0  # prompt tokens that the prefix cache had
    num_steps: int = 0  # after the one that gave the first token
    num_screened_steps: int = 0  # of those


class Sequence:
    def __init__(self, prompt: Iterable[int], request: Request = Request(), priority: int = 0) -> None:  # noqa: B008
        """A lower `priority` goes first. Above 0 a sequence runs in the background: see `Scheduler`."""
        self.id = next(_ids)
        self.request = request
        self.priority = priority
        self.adapter: AdapterSlot | None = None  # from when it is added, if the step has stacks of adapters
        self.token_ids = array("q", prompt)  # the answer is appended
        self.prompt_len = len(self.token_ids)
        self.prefill_len = self.prompt_len  # the tokens that transformers would not have decoded one by one
        # With `keeps_blocks`, a caller who must see each token before the next step moves this length along.
        self.wait_at = FOREVER

        # The cache holds the first `num_computed` tokens. While decoding, those are all but the newest.
        self.num_computed = 0
        self.block_hashes: BlockHashes | None = None  # None if it stays out of the prefix cache
        self.chunk_boundary = 0  # a length at which a prefill chunk must end
        self.is_long = False  # whether all its tokens get the long frequencies of a `LongRope`
        self.restart_len = FOREVER  # a length at which it becomes long, and all of it is computed again

        self.finish_reason: str | None = None  # "stop", "length", "abort" or "error"
        self.error: Exception | None = None
        self.logits: list[Tensor] = []  # for LOGITS, in parts
        self.prompt_logprobs: list[Token] = []  # for PROMPT_LOGPROBS: the prompt's tokens from the second on
        # What its logits processors have made of the next token's logits. They may keep a state, so they run only once.
        self.processed_logits: Tensor | None = None
        self.stats = SequenceStats()

    @property
    def max_len(self) -> int:
        return self.prompt_len + self.request.stop.max_new_tokens

    @property
    def next_output(self) -> OutputKind:
        kind = self.request.output
        if kind is OutputKind.PROMPT_LOGPROBS and len(self.prompt_logprobs) == self.prompt_len - 1:
            return OutputKind.TOKENS
        return kind

    @property
    def output_ids(self) -> list[int]:
        return self.token_ids[self.prompt_len :].tolist()

    def as_tensor(self) -> Tensor:
        return torch.from_numpy(np.array(self.token_ids[:]))[None]  # an array that NumPy is reading cannot grow

    def extend(self, token_ids: list[int], request: Request) -> None:
        """Go on with a sequence that has ended and kept its blocks. It must then be added again."""
        old = self.request
        is_same_text = (request.position_offset, request.cache_scope) == (old.position_offset, old.cache_scope)
        if not (is_same_text and request.prefix_cache and request.prompt_embeds is None):
            self.block_hashes = None
        is_decoding = len(token_ids) == 1 and self.num_computed > 0
        self.token_ids.extend(token_ids)
        self.prompt_len = len(self.token_ids)
        if not is_decoding:
            self.prefill_len = self.prompt_len
        self.request = request
        self.finish_reason = None
        self.logits = []

    def truncate(self, length: int) -> None:
        del self.token_ids[length:]
        if self.block_hashes is not None:
            self.block_hashes = self.block_hashes.truncated(length)

    def become_long(self) -> None:
        """From now on it shares blocks only with other long texts. Any that it holds must be given up."""
        self.is_long = True
        self.restart_len = FOREVER
        if self.block_hashes is not None:
            self.block_hashes = self.block_hashes.of_long_text()

    def fork(self) -> "Sequence":
        child = copy.copy(self)
        child.id = next(_ids)
        child.token_ids = self.token_ids[:]
        child.stats = copy.copy(self.stats)
        if self.block_hashes is not None:
            child.block_hashes = self.block_hashes.truncated(len(self.token_ids))
        return child


class Output(NamedTuple):
    """A sequence's next token, or its failure."""

    seq: Sequence
    token: Token | None  # None after an error
    finish_reason: str | None
