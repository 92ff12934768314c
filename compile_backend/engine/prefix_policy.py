"""Whose cached blocks a new sequence may take.

A call that runs alone must give the same answer each time. With batch-invariant kernels any block will do, since its
bits do not depend on the step that computed it. With others, a repeated call must take the very blocks that the first
one used, and compute the rest in a step of the same shape.
"""

import hashlib
import uuid
from collections.abc import Collection

from accelerate_awq.engine.block_hashes import BlockHashes
from accelerate_awq.engine.execution.paged_model import PagedModel
from accelerate_awq.engine.request import FOREVER, OutputKind
from accelerate_awq.engine.sequence import Sequence
from accelerate_awq.engine.snapshot import ModelSnapshot
from accelerate_awq.model_patches.paged.cache_specs import BLOCK_SIZE

_MAX_INVARIANT_SEQS = 16  # a CPU's head rounds more rows differently
_MIN_SPLIT_PROMPT = 128  # tokens. A shorter prompt would lose more by a further step than a cache could save


def plan_prefix_reuse(seqs: Collection[Sequence], model: PagedModel, snapshot: ModelSnapshot, is_busy: bool) -> None:
    """Set `block_hashes` and `chunk_boundary` of sequences that have no blocks yet, and were added together."""
    is_invariant = model.summary is not None and model.summary.is_batch_invariant and len(seqs) <= _MAX_INVARIANT_SEQS
    shares_freely = is_invariant or is_busy  # beside other requests the steps differ from run to run anyway
    splits_prompt = not shares_freely and len(seqs) == 1
    private_salt = None if shares_freely or splits_prompt else uuid.uuid4().bytes  # a batch shares only within itself
    prefill_differs = model.cache.prefill_differs
    for seq in seqs:
        seq.block_hashes = None
        seq.chunk_boundary = 0 if seq.request.prompt_embeds is None else seq.prompt_len
        is_long = len(seq.token_ids) > (_MIN_SPLIT_PROMPT if splits_prompt else BLOCK_SIZE)
        if not is_long or not _is_known_by_its_tokens(seq, model) or snapshot.no_prefix_cache_reason is not None:
            continue
        identity = private_salt or snapshot.weights_hash, seq.request.cache_scope, seq.request.position_offset
        root = hashlib.sha256(repr(identity).encode()).digest()
        seq.block_hashes = BlockHashes(root, seq.prefill_len if prefill_differs else FOREVER)
        if splits_prompt:  # where a repeated call's prefix will end
            seq.chunk_boundary = (len(seq.token_ids) - seq.request.num_logits) // BLOCK_SIZE * BLOCK_SIZE


def _is_known_by_its_tokens(seq: Sequence, model: PagedModel) -> bool:
    """Whether a block of the same tokens is all that `seq` needs of that part of its text."""
    request = seq.request
    if not request.prefix_cache or request.prompt_embeds is not None:
        return False
    if seq.next_output is OutputKind.PROMPT_LOGPROBS:
        return False
    # Such a caller may go on to where a dynamic RoPE changes its frequencies.
    return not (request.output is OutputKind.LOGITS and model.decoder.dynamic_ropes)
