"""Whose cached blocks a new sequence may take.

A call that runs alone must give the same answer each time. With batch-invariant kernels any block will do, since its
bits do not depend on the step that computed it. With others, a repeated call must take the very blocks that the first
one used, and compute the rest in a step of the same shape.
"""

import hashlib
import uuid
from collections.abc import Collection
from enum import Enum, auto

from accelerate_awq.engine.block_hashes import BlockHashes
from accelerate_awq.engine.execution.paged_model import PagedModel
from accelerate_awq.engine.long_texts import plan_frequencies
from accelerate_awq.engine.request import FOREVER, OutputKind
from accelerate_awq.engine.sequence import Sequence
from accelerate_awq.engine.snapshot import ModelSnapshot
from accelerate_awq.engine.weights_check import WeightsCheck
from accelerate_awq.model_patches.paged.cache_specs import BLOCK_SIZE

_MAX_INVARIANT_SEQS = 16  # a CPU's head rounds more rows differently
_MIN_SPLIT_PROMPT = 128  # tokens. A shorter prompt would lose more by a further step than a cache could save


class _Sharing(Enum):
    ANY_BLOCKS = auto()
    SPLIT_PROMPT = auto()  # any blocks too, but what follows the prompt's last full block is a step of its own
    WITHIN_BATCH = auto()  # only among the sequences that were added together


def plan_prefix_reuse(
    seqs: Collection[Sequence], model: PagedModel, snapshot: ModelSnapshot, check: WeightsCheck, is_busy: bool
) -> None:
    """Set `block_hashes` and `chunk_boundary` of sequences that have no blocks yet, and were added together."""
    sharing = _sharing(len(seqs), model, is_busy)
    min_length = _MIN_SPLIT_PROMPT if sharing is _Sharing.SPLIT_PROMPT else BLOCK_SIZE
    for seq in seqs:
        if model.decoder.long_rope is not None:
            plan_frequencies(seq, model.decoder.long_rope)
        seq.block_hashes = None
        seq.chunk_boundary = 0 if seq.request.prompt_embeds is None else seq.prompt_len
    sharers = [seq for seq in seqs if len(seq.token_ids) > min_length and _is_known_by_its_tokens(seq, model)]
    if not sharers or snapshot.no_prefix_cache_reason is not None:
        return
    if sharing is _Sharing.WITHIN_BATCH:
        stamps = [uuid.uuid4().bytes] * len(sharers)
    else:
        stamps = check.stamps({seq: _block_hashes(seq, b"", model).of(seq.token_ids, 0) for seq in sharers}, snapshot)
    for seq, stamp in zip(sharers, stamps, strict=True):
        seq.block_hashes = _block_hashes(seq, stamp, model)
        if seq.is_long:
            seq.block_hashes = seq.block_hashes.of_long_text()
        if sharing is _Sharing.SPLIT_PROMPT:
            seq.chunk_boundary = (len(seq.token_ids) - seq.request.num_logits) // BLOCK_SIZE * BLOCK_SIZE


def _block_hashes(seq: Sequence, weights_stamp: bytes, model: PagedModel) -> BlockHashes:
    images = seq.request.images
    first_offset = seq.request.position_offset if images is None else 0
    adapter = None if seq.adapter is None else seq.adapter.digest
    identity = weights_stamp, adapter, seq.request.cache_scope, first_offset
    # Where a model computes a prompt in another way than an answer, an answer cannot serve as a later prompt.
    max_tokens = seq.prefill_len if model.cache.prefill_differs else FOREVER
    return BlockHashes(hashlib.sha256(repr(identity).encode()).digest(), max_tokens, images)


def _sharing(num_seqs: int, model: PagedModel, is_busy: bool) -> _Sharing:
    is_invariant = model.summary is not None and model.summary.is_batch_invariant and num_seqs <= _MAX_INVARIANT_SEQS
    if is_invariant or is_busy:  # beside other requests the steps differ from run to run anyway
        return _Sharing.ANY_BLOCKS
    return _Sharing.SPLIT_PROMPT if num_seqs == 1 else _Sharing.WITHIN_BATCH


def _is_known_by_its_tokens(seq: Sequence, model: PagedModel) -> bool:
    """Whether a block of the same tokens is all that `seq` needs of that part of its text."""
    request = seq.request
    if not request.prefix_cache or request.prompt_embeds is not None:
        return False
    if seq.next_output is OutputKind.PROMPT_LOGPROBS:
        return False
    # Such a caller may go on to where a RoPE changes its frequencies.
    return not (request.output is OutputKind.LOGITS and model.decoder.rope_limit is not None)
