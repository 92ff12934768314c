"""The sizes of a step, and the buckets to which they are padded so that a few CUDA graphs serve all steps."""

from typing import NamedTuple

from accelerate_awq.custom_ops.weights.packing import ceil_div, round_up
from accelerate_awq.engine.step import Scheduled
from accelerate_awq.model_patches.paged.cache_specs import BLOCK_SIZE

MAX_PADDED_TOKENS = 1024  # of several sequences in a captured step; with more, padding costs what a replay saves
# A lone prompt has few shapes, so it can afford more and finer buckets.
_MAX_LONE_TOKENS = 2048
_LONE_STEP = 256
_DRAFT_TOKENS = (8, 16)  # up to 8 rows take the launches of one
_MIN_PREFILL_TOKENS = 32
_SPARE_SEQS = 2  # for prompts that a step does not finish, which have no logits
_MIN_WIDTH = 2  # Dynamo may take a size of 1 for a constant


def bucket(count: int) -> int:
    """1, 2, 3, 4, 6, 8, 12, 16, 24, ...: few distinct sizes, and at most a third of each idle."""
    return round_up(count, 1 << max(count.bit_length() - 2, 0))


def coarse_bucket(count: int, least: int) -> int:
    """For sizes that cost next to nothing when they are too large."""
    return least if count <= least else coarse_bucket(count, 4 * least)


class BatchShape(NamedTuple):
    tokens: int
    seqs: int
    logits: int
    width: int  # of the block table
    has_embeds: bool = False

    @staticmethod
    def of(batch: list[Scheduled]) -> "BatchShape":
        tokens = logits = longest = 0
        for item in batch:
            tokens += item.stop - item.start
            logits += item.num_logits
            longest = max(longest, item.stop)
        width = max(ceil_div(longest, BLOCK_SIZE), _MIN_WIDTH)
        return BatchShape(tokens, len(batch), logits, width, batch[0].has_embeds)

    @property
    def is_decode(self) -> bool:
        return self.tokens == self.seqs

    @property
    def is_worth_capturing(self) -> bool:
        return not self.has_embeds and self.tokens <= (_MAX_LONE_TOKENS if self.seqs == 1 else MAX_PADDED_TOKENS)

    def padded(self, reads_whole_table: bool) -> "BatchShape":
        """The bucket whose graph serves this shape.

        From 32 tokens on, it has at most 1.5 times the tokens and the logits. An empty sequence costs next to nothing,
        so the number of sequences follows from that of logits, and adds no graphs.
        """
        width = bucket(max(self.width, 16)) if reads_whole_table else coarse_bucket(self.width, 64)
        if self.is_decode:
            rows = bucket(self.seqs)
            return BatchShape(rows, rows, rows, width)
        tokens = _token_bucket(self.tokens)
        logits = bucket(max(self.logits, 1))
        if tokens in _DRAFT_TOKENS and logits > 1:  # so few rows cost the head what one does
            logits = tokens
        # One more takes the tokens that pad. The sum is never a bucket of tokens, which would mean a decode step.
        seqs = bucket(max(logits, self.seqs - _SPARE_SEQS)) + _SPARE_SEQS + 1
        return BatchShape(tokens, seqs, logits, width)


def _token_bucket(count: int) -> int:
    """For a step with prefill or drafts."""
    for tokens in _DRAFT_TOKENS:
        if count <= tokens:
            return tokens
    if count > MAX_PADDED_TOKENS:
        return round_up(count, _LONE_STEP)
    return bucket(max(count, _MIN_PREFILL_TOKENS))
