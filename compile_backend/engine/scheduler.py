"""The first stage of a step: which tokens of which sequences it computes."""

import time
from collections import deque
from dataclasses import dataclass, field

import torch

from accelerate_awq.config import EngineConfig
from accelerate_awq.custom_ops.weights.packing import ceil_div
from accelerate_awq.engine.kv_cache.coordinator import CacheCoordinator
from accelerate_awq.engine.request import OutputKind
from accelerate_awq.engine.sequence import Sequence
from accelerate_awq.engine.spec_decode.speculator import Speculator
from accelerate_awq.engine.step import Scheduled, SchedulerOutput
from accelerate_awq.engine.waiting_queue import WaitingQueue, rank
from accelerate_awq.model_patches.paged.cache_specs import BLOCK_SIZE

_MAX_SCORED_TOKENS = 64  # of a prompt in one step, since each needs its logits


@dataclass
class _Round:
    """One call of `schedule`."""

    prefill_budget: int  # prompt tokens that the step can still take
    output: SchedulerOutput = field(default_factory=SchedulerOutput)
    pending: set[Sequence] = field(default_factory=set)  # those in the pending step
    pending_rows: dict[Sequence, int] = field(default_factory=dict)  # where it chooses a token for one, the row

    @property
    def is_idle(self) -> bool:
        """Whether no step is under way. A sequence at its `wait_at` does not count: its caller may be waiting too."""
        return not self.output.batch and not self.pending

    def spend(self, item: Scheduled) -> None:
        """An image whose tokens see each other is one chunk, which may be over the budget."""
        self.prefill_budget = max(self.prefill_budget - item.num_tokens, 0)


class Scheduler:
    """Every running answer gets a token in each step. Prompts share a budget, which bounds the answers' pauses.

    When blocks run out, a sequence is pre-empted: it gives up its blocks, keeps its tokens and waits again. Once it is
    admitted, all its text is prefilled, apart from what the prefix cache still has.

    Sequences in the background leave a quarter of the batch free, and are also pre-empted to let any other in.
    """

    def __init__(self, cache: CacheCoordinator, speculator: Speculator) -> None:
        self.max_batch = 1
        self.max_prefill_tokens = 1
        self.waiting = WaitingQueue()
        self.running: dict[Sequence, None] = {}  # in the order of admission
        self.num_preemptions = 0
        self._cache = cache
        self._speculator = speculator

    def configure(self, config: EngineConfig, device: torch.device) -> None:
        """A CPU is bound by arithmetic much sooner than an accelerator."""
        is_cpu = device.type == "cpu"
        self.max_batch = config.max_batch or (32 if is_cpu else 256)
        self.max_prefill_tokens = config.max_prefill_tokens or (256 if is_cpu else 2048)

    def add(self, seq: Sequence) -> None:
        if seq.finish_reason is not None:  # while it was withdrawn
            return
        if seq.num_computed:  # it has kept its blocks
            self.running[seq] = None
        else:
            self.waiting.add(seq)

    def finish(self, seq: Sequence, reason: str, error: Exception | None = None) -> None:
        seq.finish_reason = reason
        seq.error = error
        seq.stats.finished = time.perf_counter()
        self._remove(seq)
        if not seq.request.keeps_blocks:
            self._cache.free(seq)

    def abort_all(self) -> None:
        for seq in list(self.running):
            self.finish(seq, "abort")
        while self.waiting:
            self.finish(self.waiting.first(), "abort")

    def withdraw(self, seq: Sequence) -> None:
        """Take `seq` out and free its blocks. If it is added again, it is computed again."""
        self._remove(seq)
        self._cache.free(seq)

    def restart(self, seq: Sequence) -> None:
        """Compute a text again that has reached its `restart_len`."""
        if seq in self.running:
            self.withdraw(seq)
            self.waiting.add(seq, at_front=True)
        seq.become_long()

    def set_priority(self, seq: Sequence, priority: int) -> None:
        was_waiting = self.waiting.remove(seq)
        seq.priority = priority
        if was_waiting:
            self.waiting.add(seq)

    def schedule(self, pending: SchedulerOutput | None) -> SchedulerOutput:
        """Plan a step, and allocate what it writes. `pending` is the step before, if its tokens are not read yet."""
        this = _Round(self.max_prefill_tokens)
        if pending is not None:
            self._commit_pending(this, pending)
        self._preempt_background_for_waiting()
        self._schedule_running(this)
        self._schedule_waiting(this)
        if pending is None:  # a draft follows the newest token, so the host must have it
            self._add_drafts(this.output)
        self._add_bitmasks(this.output)
        return this.output

    def _commit_pending(self, this: _Round, pending: SchedulerOutput) -> None:
        """The device runs steps in order, so the next may count on all that the pending one writes."""
        first_row = 0
        for item in pending.batch:
            if item.seq not in pending.dropped:
                this.pending.add(item.seq)
                if item.seq in self.running:
                    self._cache.commit(item.seq, item.stop)
                if item.num_logits:
                    this.pending_rows[item.seq] = first_row
            first_row += item.num_logits

    def _schedule_running(self, this: _Round) -> None:
        """By rank and then by age. Those that come last are the first to be pre-empted."""
        queue = deque(sorted(self.running, key=rank))
        while queue:
            seq = queue.popleft()
            if seq in this.pending_rows:
                self._schedule_pending_token(this, seq, this.pending_rows[seq])
                continue
            is_decoding = seq.num_computed == len(seq.token_ids) - 1
            if len(seq.token_ids) >= seq.wait_at or not (is_decoding or this.prefill_budget):
                continue
            item = self._next_chunk(seq, max(this.prefill_budget, 1))
            if self._allocate_or_preempt(this, item, victims=queue):
                this.output.batch.append(item)
                if not is_decoding:
                    this.spend(item)

    def _schedule_pending_token(self, this: _Round, seq: Sequence, row: int) -> None:
        """That token may turn out to end the answer. So nobody is pre-empted for it: without room it skips a step."""
        index = len(seq.token_ids)
        if index + 1 >= min(seq.wait_at, seq.max_len, seq.restart_len):
            return
        item = Scheduled(seq, index, index + 1, 1, pending_row=row)
        if self._cache.allocate(item):
            this.output.batch.append(item)

    def _allocate_or_preempt(self, this: _Round, item: Scheduled, victims: deque[Sequence]) -> bool:
        """Take blocks from the last `victims` until there are enough. False if the sequence itself had to give way."""
        seq = item.seq
        while not self._cache.allocate(item):
            if victims and not victims[-1].request.keeps_blocks:
                self._preempt(victims.pop())
                continue
            if seq.request.keeps_blocks or len(self.running) == 1:  # alone, it would only come to this place again
                self._fail(this.output, seq, self._cache.out_of_memory(len(seq.token_ids)))
            else:
                self._preempt(seq)
            return False
        return True

    def _schedule_waiting(self, this: _Round) -> None:
        while self.waiting and this.prefill_budget:
            item = self._admit(this, self.waiting.first())
            if item is None:
                return
            this.output.batch.append(item)
            this.spend(item)

    def _admit(self, this: _Round, seq: Sequence) -> Scheduled | None:
        """Its first chunk, or None if it cannot start now."""
        if seq in this.pending:  # it was pre-empted, and its newest token is still to be read
            return None
        if not (self._has_place_for(seq) or this.is_idle):
            return None
        prefix = self._cache.find_prefix(seq)
        if _is_being_filled(seq, prefix.num_seen, this.output.batch):
            return None
        spare_blocks = 0 if seq.request.keeps_blocks else len(this.output.batch)  # for the others to grow by
        if self._cache.has_room_for(seq, prefix, spare_blocks):
            self._cache.attach(seq, prefix)
            item = self._next_chunk(seq, this.prefill_budget)
            if self._cache.allocate(item):
                self._start(seq)
                return item
            self._cache.free(seq)
        if seq.request.keeps_blocks or this.is_idle:  # it cannot wait for room, or would wait in vain
            self._fail(this.output, seq, self._cache.out_of_memory(len(seq.token_ids)))
        return None

    def _start(self, seq: Sequence) -> None:
        self.waiting.remove(seq)
        self.running[seq] = None
        if not seq.stats.started:
            seq.stats.started = time.perf_counter()
            seq.stats.num_cached = seq.num_computed

    def _has_place_for(self, seq: Sequence) -> bool:
        if seq.request.keeps_blocks:
            return True
        reserved = self.max_batch // 4 if seq.priority > 0 else 0
        return len(self.running) < self.max_batch - reserved

    def _next_chunk(self, seq: Sequence, max_tokens: int) -> Scheduled:
        start = seq.num_computed
        length = len(seq.token_ids)
        output = seq.next_output
        if output is OutputKind.PROMPT_LOGPROBS:  # each token scores the one after it, so the last is left out
            stop = min(length - 1, start + min(max_tokens, _MAX_SCORED_TOKENS))
            return Scheduled(seq, start, stop, stop - start, output)
        stop = min(length, start + max_tokens)
        if start < seq.chunk_boundary < stop:
            stop = seq.chunk_boundary
        if seq.request.images is not None:  # other answers wait for the tower, so it gets one image in a step
            stop = seq.request.images.chunk_stop(start, stop, has_one_image=not seq.request.keeps_blocks)
        first_with_logits = max(start, length - seq.request.num_logits)
        return Scheduled(seq, start, stop, max(stop - first_with_logits, 0), output)

    def _add_drafts(self, output: SchedulerOutput) -> None:
        """Only to a step that does nothing but decode, since further rows come cheap only there."""
        for item in output.batch:
            if item.start < item.seq.prompt_len or item.num_tokens > 1 or not item.num_logits:
                return
        drafts = self._speculator.drafts([item.seq for item in output.batch], self._cache.max_draft_tokens())
        for index, item in enumerate(output.batch):
            if item.seq in drafts:
                drafted = item.with_draft(drafts[item.seq][: item.seq.restart_len - item.stop - 1])
                if self._cache.allocate(drafted):
                    output.batch[index] = drafted

    def _add_bitmasks(self, output: SchedulerOutput) -> None:
        """A draft is cut before the first token that the grammar forbids."""
        batch = []
        for item in output.batch:
            grammar = item.seq.request.grammar
            if grammar is not None and item.num_logits and item.output is OutputKind.TOKENS:
                try:
                    bitmask = grammar.bitmask(list(item.draft))
                except Exception as error:
                    self._fail(output, item.seq, error)
                    continue
                item = item.with_draft(item.draft[: len(bitmask) - 1])._replace(bitmask=bitmask)
            batch.append(item)
        output.batch = batch

    def _preempt_background_for_waiting(self) -> None:
        if not self.waiting or rank(self.waiting.first()) > 0:
            return
        first = self.waiting.first()
        background = sorted((seq for seq in self.running if rank(seq) > 0), key=rank)
        while background:
            needed = ceil_div(len(first.token_ids), BLOCK_SIZE) + 2 * len(self.running)  # two for each to grow by
            if self._has_place_for(first) and needed <= self._cache.text_pool.num_free:
                return
            self._preempt(background.pop())

    def _preempt(self, seq: Sequence) -> None:
        self.withdraw(seq)
        self.waiting.add(seq, at_front=True)
        self.num_preemptions += 1

    def _fail(self, output: SchedulerOutput, seq: Sequence, error: Exception) -> None:
        self.finish(seq, "error", error)
        output.failed.append(seq)

    def _remove(self, seq: Sequence) -> None:
        self.running.pop(seq, None)
        self.waiting.remove(seq)
        self._speculator.forget(seq)


def _is_being_filled(seq: Sequence, index: int, batch: list[Scheduled]) -> bool:
    """Whether this step fills a block like block `index` of `seq`, which then waits a step and shares it."""
    hashes = seq.block_hashes
    if hashes is None or index >= hashes.count(len(seq.token_ids) - seq.request.num_logits):
        return False
    end = (index + 1) * BLOCK_SIZE
    for item in batch:
        other = item.seq.block_hashes
        if other is None or not item.start < end <= min(item.stop, item.seq.prompt_len):
            continue
        if other.of(item.seq.token_ids, index) == hashes.of(seq.token_ids, index):
            return True
    return False
