"""Running made-up sequences, so that no real one waits for a kernel, a CUDA graph or a larger cache."""

from collections.abc import Callable
from dataclasses import replace

import torch

from accelerate_awq.custom_ops.runtime.notices import long_step
from accelerate_awq.custom_ops.tuning.tuner import tuning_ahead
from accelerate_awq.custom_ops.weights.packing import ceil_div
from accelerate_awq.engine.errors import NonFiniteLogits
from accelerate_awq.engine.execution.lm_head import MIN_NEW_TOKENS
from accelerate_awq.engine.execution.model_runner import ModelRunner
from accelerate_awq.engine.execution.shapes import MAX_PADDED_TOKENS, BatchShape, bucket
from accelerate_awq.engine.kv_cache.sizing import CacheSizer
from accelerate_awq.engine.lock import EngineLock
from accelerate_awq.engine.request import Request, SamplingParams, StopRules
from accelerate_awq.engine.scheduler import Scheduler
from accelerate_awq.engine.sequence import Sequence
from accelerate_awq.engine.spec_decode.speculator import Speculator
from accelerate_awq.model_patches.paged.cache_specs import BLOCK_SIZE
from accelerate_awq.model_patches.parallel import ranks

_CPU_CACHE_TOKENS = 32768
_CPU_BATCHES = (1, 2, 17)  # the sizes whose graphs may differ
# Of the free memory, for a server's caches:
_CPU_SHARE = 0.25
_ACCELERATOR_SHARE = 0.8

# A prompt that is shared or found in the cache would make a smaller step.
_GREEDY = Request(stop=StopRules(MIN_NEW_TOKENS), prefix_cache=False)
_SAMPLED = SamplingParams(temperature=1.0, top_k=2, top_p=0.5, presence_penalty=1.0)


class WarmUp:
    def __init__(
        self,
        complete: Callable[[list[Sequence]], None],
        scheduler: Scheduler,
        runner: ModelRunner,
        sizer: CacheSizer,
        speculator: Speculator,
        lock: EngineLock,
    ) -> None:
        self._complete = complete
        self._scheduler = scheduler
        self._runner = runner
        self._sizer = sizer
        self._speculator = speculator
        self._lock = lock
        self._decoder = runner.model.decoder

    def decode_a_few_tokens(self, prompt_len: int = 1) -> None:
        """Enough of them that the head gets its screen."""
        self._run([Sequence([0] * prompt_len, _GREEDY)])

    def for_serving(self, cache_tokens: int | None, max_model_len: int | None) -> int:
        context = self._decoder.context_length
        if max_model_len is not None and max_model_len > context:
            problem = f"--max-model-len is {max_model_len}, but the model's context is {context}."
            change = self._decoder.how_to_reach(max_model_len)
            raise ValueError(f"{problem} Lower it." if change is None else f"{problem} Lower it, or {change}.")
        context = max_model_len or context
        max_batch = self._scheduler.max_batch
        with tuning_ahead(self._scheduler.max_prefill_tokens + max_batch, max_batch):
            self.decode_a_few_tokens(prompt_len=2)

        reserved = self._working_bytes(min(context, cache_tokens or context))
        if self._runner.cuda_graphs is not None:
            # The cache is about to move, and their memory pool must begin with the largest step.
            self._runner.cuda_graphs.clear()
        budget = None
        drafter_bytes = self._speculator.drafter_bytes_for
        if cache_tokens is None:
            budget = self._cache_budget(reserved)
            wanted_blocks = ceil_div(self._wanted_tokens(context, max_model_len), BLOCK_SIZE)
            text_blocks = min(wanted_blocks, self._sizer.text_blocks_within(budget, max_batch, drafter_bytes))
            budget -= drafter_bytes(text_blocks)
        else:
            text_blocks = ceil_div(cache_tokens, BLOCK_SIZE)
        if max_model_len is not None and max_model_len > text_blocks * BLOCK_SIZE:
            problem = f"--max-model-len is {max_model_len}, but the cache holds {text_blocks * BLOCK_SIZE} tokens."
            raise ValueError(f"{problem} Lower it, or raise --cache-tokens.")
        with self._lock.held():
            self._sizer.fix(text_blocks, max_batch, budget, reserved + drafter_bytes(text_blocks))
            self._speculator.size_drafter_cache()

        context = min(context, text_blocks * BLOCK_SIZE)
        with long_step("Warming up"):
            self._run_every_size(context)
        return context

    def _cache_budget(self, reserved: int) -> int:
        available = self._sizer.limit.available_bytes()
        share = _CPU_SHARE if self._decoder.device.type == "cpu" else _ACCELERATOR_SHARE
        return min(int(share * available), available - reserved)

    def _wanted_tokens(self, context: int, max_model_len: int | None) -> int:
        full_batch = self._scheduler.max_batch * context
        if self._decoder.device.type == "cpu":
            return min(full_batch, max(_CPU_CACHE_TOKENS, max_model_len or 0))
        return full_batch

    def _working_bytes(self, context: int) -> int:
        """What the largest step takes beside the cache, once as it runs and once more in the CUDA graphs' own pool."""
        if self._runner.cuda_graphs is None:
            return 0
        seqs = self._full_batch(self._scheduler.max_prefill_tokens, context, replace(_SAMPLED, top_logprobs=20))
        taken = peak_bytes(self._decoder.device, lambda: self._run(seqs))
        return 2 * (max(ranks.all_gather(taken)) if self._runner.model.is_tensor_parallel else taken)

    def _run_every_size(self, context: int) -> None:
        """Tune and capture the step for every size of batch that differs, and for each range of prompt lengths.

        Large steps come first. A small graph can use the memory that a large one has left in the pool, but not the
        reverse.
        """
        max_batch = self._scheduler.max_batch
        max_prefill = self._scheduler.max_prefill_tokens
        captures = self._runner.cuda_graphs is not None
        if captures:
            self._run(self._full_batch(min(max_prefill, MAX_PADDED_TOKENS), context, _SAMPLED))
        if self._decoder.device.type != "cpu":
            shapes = (BatchShape(length, 1, 1, 1) for length in range(2, min(context // 2, max_prefill)))
            lengths = sorted({shape.padded(reads_whole_table=False).tokens for shape in shapes}, reverse=True)
            for length in lengths * 2:  # a graph is checked in its second step
                self.decode_a_few_tokens(min(length, context - MIN_NEW_TOKENS))
        sizes = map(bucket, range(1, max_batch + 1)) if captures else _CPU_BATCHES
        for rows in sorted({min(size, max_batch) for size in sizes}, reverse=True):
            self._run([Sequence([0], _GREEDY) for _ in range(rows)])

    def _full_batch(self, num_tokens: int, context: int, sampling: SamplingParams) -> list[Sequence]:
        """Sequences whose prompts have up to `num_tokens` in all."""
        rows = self._scheduler.max_batch
        prompt = [0] * max(min(num_tokens // rows, context - 2), 1)
        request = replace(_GREEDY, sampling=sampling, stop=StopRules(2))
        return [Sequence(prompt, request) for _ in range(rows)]

    def _run(self, seqs: list[Sequence]) -> None:
        self._complete(seqs)
        for seq in seqs:
            if seq.error is not None and not isinstance(seq.error, NonFiniteLogits):  # token 0 may be untrained
                raise seq.error


def peak_bytes(device: torch.device, work: Callable[[], object]) -> int:
    """The most that tensors take during `work`, beyond what they take after it."""
    if device.type == "cpu":
        return 0
    torch.accelerator.reset_peak_memory_stats(device)
    work()
    return torch.accelerator.max_memory_allocated(device) - torch.accelerator.memory_allocated(device)
