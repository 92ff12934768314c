"""Masks of the tokens that a grammar allows, from llguidance, in the form that the engine asks for."""

import subprocess
import sys
from collections.abc import Collection
from functools import lru_cache

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from llguidance.hf import from_tokenizer
from llguidance.numpy import fill_next_token_bitmask, get_bitmask_shape
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerBase, PreTrainedTokenizerFast

from accelerate_awq.serving.structured_output import trial

MAX_FORCED_BYTES = 8 << 10  # llguidance tokenises them all anew for each mask
MAX_COMPILE_SECONDS = 5

_HARMLESS_BYTES = 4 << 10  # a shorter grammar cannot go deep enough to crash
_LIMITS = LLParserLimits(verbose_errors=False)


class GrammarError(ValueError):
    """The fault of the request, and not of the server."""


class Grammars:
    """The model's vocabulary, as llguidance needs it."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, vocab_size: int, end_ids: Collection[int]) -> None:
        self.vocab_size, self.end_ids = vocab_size, frozenset(end_ids)
        self._tokenizer: LLTokenizer | str  # or why there is none
        try:
            if not isinstance(tokenizer, PreTrainedTokenizerFast) or not end_ids:
                raise ValueError("it is written in Python" if end_ids else "it has no end token")
            self._tokenizer = from_tokenizer(tokenizer, max(vocab_size, len(tokenizer)), sorted(end_ids))
        except ValueError as error:
            self._tokenizer = f"this model's tokenizer allows no grammar ({str(error)[:100]})"

    def compile(self, source: str) -> "Matcher":
        if len(source) > _HARMLESS_BYTES or source.startswith("{"):  # a list of grammars has one of the client's
            _try_apart(source)
        matcher = Matcher(source, self)
        matcher.bitmask([])  # some faults show only now
        return matcher

    def start(self, source: str) -> tuple[LLMatcher, int]:
        """A matcher, and the number of tokens in its masks."""
        if isinstance(self._tokenizer, str):
            raise GrammarError(self._tokenizer)
        return LLMatcher(self._tokenizer, source, log_level=0, limits=_LIMITS), self._tokenizer.vocab_size


class Matcher:
    """One sequence's place in a grammar."""

    def __init__(self, source: str, grammars: Grammars) -> None:
        self.source = source
        self._matcher, size = grammars.start(source)
        self._words, self._end_ids = get_bitmask_shape(1, size)[1], grammars.end_ids
        self._model_words = get_bitmask_shape(1, grammars.vocab_size)[1]
        self._check()

    def copy(self) -> "Matcher":
        twin = object.__new__(Matcher)
        vars(twin).update(vars(self), _matcher=self._matcher.deep_copy())
        return twin

    def bitmask(self, draft: list[int]) -> NDArray[np.int32]:
        masks, matcher = np.empty((len(draft) + 1, self._words), np.int32), self._matcher
        for row, token_id in enumerate([*draft, -1]):
            if len(matcher.compute_ff_bytes()) > MAX_FORCED_BYTES:
                raise GrammarError(f"it dictates over {MAX_FORCED_BYTES >> 10} KB in a row")
            fill_next_token_bitmask(matcher, masks, row)
            self._check()
            if token_id < 0 or token_id in self._end_ids or not masks[row, token_id >> 5] >> (token_id & 31) & 1:
                break
            matcher.consume_token(token_id)
        if row:
            matcher.rollback(row)
            self._check()
        return masks[: row + 1, : self._model_words]

    def accept(self, token_id: int) -> None:
        if token_id not in self._end_ids:
            self._matcher.consume_token(token_id)
            self._check()

    def forced(self) -> list[int]:
        return self._matcher.compute_ff_tokens()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise _grammar_error(self._matcher.get_error())


def _grammar_error(report: str) -> GrammarError:
    problem = report.partition("\n")[0].rpartition("failed to compile JSON schema: ")[2][:300]
    return GrammarError("no text satisfies it" if problem.startswith("NoExtension") else problem)


@lru_cache(256)
def _try_apart(source: str) -> None:
    command = [sys.executable, trial.__file__]
    try:
        done = subprocess.run(
            command, input=source.encode(), capture_output=True, timeout=MAX_COMPILE_SECONDS, check=True
        )
    except subprocess.TimeoutExpired:
        raise GrammarError(f"it takes over {MAX_COMPILE_SECONDS} seconds") from None
    except subprocess.CalledProcessError:
        raise GrammarError("its references go too deep") from None
    if done.stdout:
        raise _grammar_error(done.stdout.decode())
