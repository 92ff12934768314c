"""How many tokens each sequence gets in a step: one for every running answer, and a budget for the prompts."""

import time
from collections import OrderedDict
from collections.abc import Mapping

import torch

from accelerate_awq.custom_ops.weights.packing import ceil_div
from accelerate_awq.engine.blocks import BlockManager, block_hash
from accelerate_awq.engine.sequence import Scheduled, Sequence
from accelerate_awq.model_patches.paged.kv_cache import BLOCK_SIZE

_SCORED_TOKENS = 64  # of a prompt in one step, if each needs its logits


class Scheduler:
    """First come, first served. When blocks run out, the newest sequence gives its up and is computed again later."""

    def __init__(self, blocks: BlockManager, max_num_seqs: int, token_budget: int, piece: int) -> None:
        """`token_budget` bounds an answer's pauses. A sequence with `num_exact` is cut at multiples of `piece`."""
        self.blocks, self.max_num_seqs, self.token_budget, self.piece = blocks, max_num_seqs, token_budget, piece
        self.waiting: OrderedDict[Sequence, None] = OrderedDict()
        self.running: dict[Sequence, None] = {}
        self.failed: list[Sequence] = []  # in the last `schedule`, for want of memory
        self.num_preemptions = 0

    @property
    def has_work(self) -> bool:
        return bool(self.waiting or self.running)

    def add(self, seq: Sequence) -> None:
        (self.running if seq.block_table else self.waiting)[seq] = None
        if seq in self.waiting and seq.keeps_blocks:  # a caller of `generate` does not queue behind a batch job
            self.waiting.move_to_end(seq, last=False)

    def finish(self, seq: Sequence, reason: str, error: Exception | None = None) -> None:
        seq.finish_reason, seq.error, seq.finished = reason, error, time.perf_counter()
        self.running.pop(seq, None)
        self.waiting.pop(seq, None)
        if not seq.keeps_blocks:
            self.blocks.truncate(seq, 0)

    def withdraw(self, seq: Sequence) -> None:
        """Take `seq` out and free its blocks. If it is added again, it is computed again."""
        self.running.pop(seq, None)
        self.waiting.pop(seq, None)
        self.blocks.truncate(seq, 0)

    def preempt(self, seq: Sequence) -> None:
        """Send a running sequence back to the front of the queue."""
        self.withdraw(seq)
        self.waiting[seq] = None
        self.waiting.move_to_end(seq, last=False)
        self.num_preemptions += 1

    def has_room_for(self, seq: Sequence) -> bool:
        """Whether a waiting sequence fits the batch and the free blocks, leaving two for each that runs to grow by."""
        needed = ceil_div(len(seq.token_ids), BLOCK_SIZE) + 2 * len(self.running)
        return len(self.running) < self.max_num_seqs and needed <= self.blocks.num_free

    def schedule(self, ahead: Mapping[Sequence, int]) -> list[Scheduled]:
        """`ahead` has the sequences whose next token is still being chosen, each with its row in that step."""
        self.failed, batch, budget = [], [], self.token_budget
        for seq in list(self.running):
            length, seq.lookahead = len(seq.token_ids), [~ahead[seq]] if seq in ahead else []
            if seq.lookahead:  # it may turn out to have ended, so nothing is pre-empted for it
                if length + 1 < min(seq.target_len, seq.max_len) and seq in self.running and self.blocks.allocate(seq):
                    batch.append(Scheduled(seq, length, length + 1, 1))
                continue
            is_decoding = seq.num_computed == length - 1
            if length < seq.target_len and (is_decoding or budget > 0) and self._make_room(seq):
                batch.append(item := self._slice(seq, max(budget, 1)))
                budget -= 0 if is_decoding else item.stop - item.start
        while budget > 0 and self.waiting and (admitted := self._admit(batch, ahead)):
            batch.append(item := self._slice(admitted, budget))
            budget -= item.stop - item.start
        return batch

    def with_draft(self, item: Scheduled, draft: list[int]) -> Scheduled:
        """If there are blocks for it."""
        item.seq.lookahead = draft
        if self.blocks.allocate(item.seq):
            return Scheduled(item.seq, item.start, item.stop + len(draft), 1 + len(draft))
        item.seq.lookahead = []
        return item

    def advance(self, item: Scheduled, is_alone: bool) -> None:
        seq = item.seq
        if is_alone and seq.num_exact == item.start and item.stop == item.start + self.piece:
            seq.num_exact = item.stop
        self.blocks.advance(seq, item.stop)

    def out_of_memory(self, tokens: int) -> torch.OutOfMemoryError:
        cache = self.blocks.cache
        size = f"{self.blocks.num_blocks * BLOCK_SIZE} tokens ({cache.nbytes / 1e9:.1f} GB)"
        problem = f"The KV cache holds {size} and cannot grow on {cache.device}, so a text of {tokens} does not fit."
        return torch.OutOfMemoryError(f"{problem} Use a smaller batch, a shorter prompt or fewer new tokens.")

    def _slice(self, seq: Sequence, budget: int) -> Scheduled:
        start, length = seq.num_computed, len(seq.token_ids)
        if seq.scores_prompt:
            return Scheduled(seq, start, stop := min(length - 1, start + min(budget, _SCORED_TOKENS)), stop - start)
        stop = min(length, start + (min(budget, self.piece) if seq.num_exact == start else budget))
        return Scheduled(seq, start, stop, max(stop - max(start, length - seq.num_logits), 0))

    def _make_room(self, seq: Sequence) -> bool:
        while seq in self.running:
            if self.blocks.allocate(seq, self.token_budget):
                return True
            if (newest := next(reversed(self.running))).keeps_blocks:
                self._fail(newest)
            else:
                self.preempt(newest)
        return False

    def _admit(self, batch: list[Scheduled], ahead: Mapping[Sequence, int]) -> Sequence | None:
        seq = next(iter(self.waiting))
        seq.lookahead, is_paced = [], seq.keeps_blocks
        if seq in ahead or (len(self.running) >= self.max_num_seqs and (batch or ahead) and not is_paced):
            return None
        prefix = self.blocks.cached_prefix(seq, self.piece)
        if _is_being_computed(seq, len(prefix), batch):
            return None
        if not self.blocks.admit(seq, prefix, 0 if is_paced else len(batch), self.token_budget):
            if is_paced or not (batch or ahead):
                self._fail(seq)
            return None
        if not seq.started:
            seq.num_cached, seq.started = seq.num_computed, time.perf_counter()
        self.running[seq] = self.waiting.pop(seq)
        return seq

    def _fail(self, seq: Sequence) -> None:
        self.finish(seq, "error", self.out_of_memory(len(seq.token_ids)))
        self.failed.append(seq)


def _is_being_computed(seq: Sequence, index: int, batch: list[Scheduled]) -> bool:
    """Whether this step fills a block like that one of `seq`, which then waits a step and shares it."""
    end = (index + 1) * BLOCK_SIZE
    if seq.salt is None or end > len(seq.token_ids) - seq.num_logits:
        return False
    others = (item.seq for item in batch if item.start < end <= item.stop and item.seq.salt == seq.salt)
    return any(block_hash(other, index) == block_hash(seq, index) for other in others)
