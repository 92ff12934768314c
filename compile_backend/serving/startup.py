"""Sizing an engine's batch and cache for a server, and warming it up."""

from collections.abc import Callable
from dataclasses import replace

import torch

from accelerate_awq.custom_ops.runtime.notices import long_step
from accelerate_awq.custom_ops.tuning.tuner import tuning_ahead
from accelerate_awq.custom_ops.weights.packing import ceil_div
from accelerate_awq.engine.batch import MAX_PADDED_TOKENS, BatchShape, bucket
from accelerate_awq.engine.lm_head import MAX_ROWS, MIN_NEW_TOKENS
from accelerate_awq.engine.sampler import NonFiniteLogits
from accelerate_awq.engine.sequence import SamplingParams, Sequence, StopRules
from accelerate_awq.engine.session import Session
from accelerate_awq.model_patches.paged.kv_cache import BLOCK_SIZE
from accelerate_awq.model_patches.parallel import ranks

_CPU_CACHE_TOKENS = 32768
_CPU_SHARE, _ACCELERATOR_SHARE = 0.25, 0.8  # of the free memory
_SAMPLED = SamplingParams(temperature=1.0, top_k=2, top_p=0.5, presence_penalty=1.0)


def prepare(sessions: list[Session], max_batch: int | None, cache_tokens: int | None, max_model_len: int | None) -> int:
    """Each gets an equal part of the cache. Returns the most tokens that a sequence may have."""
    contexts, own_tokens = [], cache_tokens and ceil_div(cache_tokens, len(sessions))
    for index, session in enumerate(sessions):
        session.engines.screen = sessions[0].engines.screen  # one copy of the head
        contexts.append(_prepare(session, max_batch, own_tokens, max_model_len, len(sessions) - index))
    return min(contexts)


def _prepare(
    session: Session, max_batch: int | None, cache_tokens: int | None, max_model_len: int | None, num_engines: int
) -> int:
    """`num_engines`, this one among them, still need a cache."""
    engine, is_cpu = session.engine, session.model.device.type == "cpu"
    scheduler, cache, context = engine.scheduler, engine.runner.cache, engine.runner.decoder.context_length
    if max_model_len is not None and max_model_len > context:
        raise ValueError(f"--max-model-len is {max_model_len}, but the model's context is {context}. Lower it.")
    scheduler.max_num_seqs, context = max_batch or scheduler.max_num_seqs, max_model_len or context
    with tuning_ahead(scheduler.token_budget + scheduler.max_num_seqs, scheduler.max_num_seqs):
        _complete(session, [Sequence([0, 0], stop=StopRules(MIN_NEW_TOKENS))])  # which makes the head's screen
    working = _working_bytes(session)
    if engine.runner.replays is not None:
        engine.runner.replays.clear()  # the cache is about to move, and the pool must begin with the largest step
    free = (available := engine.limits.available_bytes()) - working
    if cache_tokens is None:
        wanted = scheduler.max_num_seqs * context
        wanted = min(wanted, max(_CPU_CACHE_TOKENS, max_model_len or 0)) if is_cpu else wanted
        part = min(_CPU_SHARE if is_cpu else _ACCELERATOR_SHARE, free / available) / num_engines
        share = engine.limits.for_serving(part, scheduler.max_num_seqs)
        num_blocks = max(min(ceil_div(wanted, BLOCK_SIZE), share), 1)
    else:
        num_blocks = ceil_div(cache_tokens, BLOCK_SIZE)
    if max_model_len is not None and max_model_len > num_blocks * BLOCK_SIZE:
        problem = f"--max-model-len is {max_model_len}, but the cache holds {num_blocks * BLOCK_SIZE} tokens."
        raise ValueError(f"{problem} Lower it, or raise --cache-tokens.")
    if (needed := cache.bytes_for(num_blocks, 1)) > free:
        raise torch.OutOfMemoryError(
            f"A cache of {cache_tokens or BLOCK_SIZE} tokens needs {needed / 1e9:.1f} GB, and {cache.device} has "
            f"{max(free, 0) / 1e9:.1f} GB free. Ask for fewer tokens, or a smaller batch."
        )
    engine.fix_cache(num_blocks)
    with long_step("Warming up"):
        _warm_up(session, context := min(context, num_blocks * BLOCK_SIZE))
    return context


def _working_bytes(session: Session) -> int:
    """What the largest step takes beside the cache, once as it runs and once more in the recordings' own pool."""
    engine, device = session.engine, session.model.device
    if engine.runner.replays is None:
        return 0
    rows, tokens = engine.scheduler.max_num_seqs, engine.scheduler.token_budget
    seqs = _full_batch(rows, tokens, engine.runner.decoder.context_length, replace(_SAMPLED, top_logprobs=20))
    taken = peak_bytes(device, lambda: _complete(session, seqs))
    return 2 * (max(ranks.from_all(taken)) if engine.runner.is_split else taken)


def peak_bytes(device: torch.device, work: Callable[[], object]) -> int:
    """The most that tensors take during `work`, beyond what they take after it."""
    if device.type == "cpu":
        return 0
    torch.accelerator.reset_peak_memory_stats(device)
    work()
    return torch.accelerator.max_memory_allocated(device) - torch.accelerator.memory_allocated(device)


def _warm_up(session: Session, context: int) -> None:
    """Tune and record the step for every size of batch that differs, and for each range of prompt lengths.

    Large steps come first. A small graph can use the memory that a large one has left in the pool, but not the reverse.
    """
    engine, most = session.engine, session.engine.scheduler.max_num_seqs
    budget, stop = engine.scheduler.token_budget, StopRules(MIN_NEW_TOKENS)
    if engine.runner.replays is not None:
        _complete(session, _full_batch(most, min(budget, MAX_PADDED_TOKENS), context, _SAMPLED))
    if session.model.device.type != "cpu":
        shapes = (BatchShape(length, 1, 1, 1) for length in range(2, min(context // 2, budget)))
        lengths = sorted({shape.padded(reads_whole_table=False).tokens for shape in shapes}, reverse=True)
        for length in lengths * 2:  # a graph is checked in its second step
            _complete(session, [Sequence([0] * min(length, context - MIN_NEW_TOKENS), stop=stop)])
    sizes = (1, 2, MAX_ROWS + 1) if engine.runner.replays is None else map(bucket, range(1, most + 1))
    for rows in sorted({min(size, most) for size in sizes}, reverse=True):
        _complete(session, [Sequence([0], stop=stop) for _ in range(rows)])


def _full_batch(rows: int, tokens: int, context: int, sampling: SamplingParams) -> list[Sequence]:
    """Sequences whose prompts have up to `tokens` in all."""
    prompt = [0] * max(min(tokens // rows, context - 2), 1)
    return [Sequence(prompt, sampling, StopRules(2)) for _ in range(rows)]


def _complete(session: Session, seqs: list[Sequence]) -> None:
    session.add(seqs)
    for seq in seqs:
        seq.salt = None  # a prompt that is shared or found in the cache would make a smaller step
    session.engine.complete(seqs)
    for seq in seqs:
        if seq.error is not None and not isinstance(seq.error, NonFiniteLogits):
            raise seq.error
