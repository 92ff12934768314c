"""Which frequencies of a `LongRope` each token gets: those that it would get in a `generate` of its text alone."""

import numpy as np

from accelerate_awq.engine.request import FOREVER, OutputKind
from accelerate_awq.engine.sequence import Sequence
from accelerate_awq.engine.step import Scheduled
from accelerate_awq.model_patches.paged.long_rope import LongRope


def plan_frequencies(seq: Sequence, rope: LongRope) -> None:
    """For a sequence that has no blocks yet. Of those that keep their blocks, the caller decides what is computed."""
    seq.restart_len = FOREVER
    if seq.request.output is OutputKind.LOGITS:
        return
    longest_short = rope.limit - seq.request.position_offset
    seq.is_long = (len(seq.token_ids) if rope.recomputes else seq.prompt_len) > longest_short
    if rope.recomputes and not (seq.is_long or seq.request.keeps_blocks):
        seq.restart_len = longest_short + 1


def rope_length(batch: list[Scheduled]) -> int:
    """The positions that transformers' rotary would see at once: whole prompts, and all rows of one `forward`."""
    seqs = (item.seq for item in batch)
    return max(max(len(seq.token_ids) + seq.request.position_offset, seq.request.longest_row) for seq in seqs)


def mark_long_tokens(batch: list[Scheduled], rope: LongRope, positions: np.ndarray, marks: np.ndarray) -> None:
    if batch[0].output is OutputKind.LOGITS:  # these are the rows of one `forward`, in which the longest decides
        marks[:] = rope_length(batch) > rope.limit
        return
    marks[:] = positions >= rope.limit
    first_token = 0
    for item in batch:
        if item.seq.is_long:
            marks[first_token : first_token + item.num_tokens] = True
        first_token += item.num_tokens
