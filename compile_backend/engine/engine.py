"""The loop: schedule, run, sample, stop. Whichever thread takes a step advances the sequences of all."""

import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from accelerate_awq.compiled.replays import CURE
from accelerate_awq.custom_ops.tuning.faults import raise_if_broken
from accelerate_awq.engine.blocks import BlockManager
from accelerate_awq.engine.memory import CacheLimits
from accelerate_awq.engine.runner import Runner
from accelerate_awq.engine.sampler import NonFiniteLogits, Sampler
from accelerate_awq.engine.scheduler import Scheduler
from accelerate_awq.engine.sequence import FOREVER, Output, Scheduled, Sequence, Token
from accelerate_awq.model_patches.parallel import ranks

# Sequences in a step, prompt tokens in a step, and tokens in a piece. A CPU is bound by arithmetic much sooner.
_CPU_SIZES, _ACCELERATOR_SIZES = (32, 256, 128), (256, 2048, 512)


class Engine:
    def __init__(self, runner: Runner) -> None:
        self.runner, self.limits = runner, CacheLimits(runner.cache, runner.is_split)
        runner.cache.resize(self.limits.initial + 1, kept=[])
        self.blocks = BlockManager(runner.cache, self.limits.busy)
        self.scheduler = Scheduler(
            self.blocks, *(_CPU_SIZES if runner.cache.device.type == "cpu" else _ACCELERATOR_SIZES)
        )
        self.num_sessions = 0
        self._sampler: Sampler | None = None
        self._lock, self._turnstile = threading.Lock(), threading.Lock()

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Python's locks are not fair: without the turnstile, a thread that steps would keep the others out."""
        with self._turnstile:
            self._lock.acquire()
        try:
            with torch.inference_mode(False), torch.no_grad():
                yield
        finally:
            self._lock.release()

    def add(self, seqs: Iterable[Sequence]) -> None:
        with self.turn():
            for seq in seqs:
                self.scheduler.add(seq)

    def abort(self, seqs: Iterable[Sequence]) -> None:
        """End those that have not ended, and free the blocks of all."""
        with self.turn():
            for seq in seqs:
                if seq.finish_reason is None:
                    self.scheduler.finish(seq, "abort")
                self.blocks.truncate(seq, 0)

    def fix_cache(self, num_blocks: int) -> None:
        """From now on the cache neither grows nor shrinks."""
        self.limits.fixed = num_blocks
        self.blocks.settle(num_blocks)
        self.blocks.make_room(num_blocks)

    def settle(self, max_blocks: int) -> None:
        """Once the last session has closed."""
        self.runner.bind({})
        self.blocks.settle(max_blocks)
        self._sampler = None

    def complete(self, seqs: Iterable[Sequence]) -> None:
        """Step until each has ended, or has reached its `target_len`."""
        for seq in seqs:
            while seq.finish_reason is None and len(seq.token_ids) < seq.target_len:
                self.step()

    def step(self) -> list[Output]:
        with self.turn():
            batch = self.scheduler.schedule()
            failed = [Output(seq, None, "error") for seq in self.scheduler.failed]
            return failed + self._execute(batch) if batch else failed

    def logits(self, seqs: list[Sequence]) -> Tensor:
        """For a caller who chooses the tokens: compute what is new, and return `[seqs, num_logits, vocab]`."""
        scheduler = Scheduler(self.blocks, FOREVER, self.scheduler.token_budget, self.scheduler.piece)
        parts: dict[Sequence, list[Tensor]] = {seq: [] for seq in seqs}
        with self.turn():
            for seq in seqs:
                seq.target_len = len(seq.token_ids) + 1
                scheduler.add(seq)
            while scheduler.has_work:
                batch = scheduler.schedule()
                if scheduler.failed:
                    raise scheduler.failed[0].error or RuntimeError
                logits = self.runner.run(batch).clone()
                for item, part in zip(batch, logits.split([item.num_logits for item in batch]), strict=True):
                    scheduler.advance(item, is_alone=len(batch) == 1)
                    parts[item.seq] += [part] if item.num_logits else []
                    if item.stop == len(item.seq.token_ids):
                        del scheduler.running[item.seq]
            return torch.cat([part for own in parts.values() for part in own]).unflatten(0, (len(seqs), -1))

    def _execute(self, batch: list[Scheduled]) -> list[Output]:
        """If the step fails, each sequence is tried alone, so that one cannot end the others."""
        try:
            tokens, is_screened = self._next_tokens(batch)
        except Exception as error:
            self._sampler = None
            raise_if_broken(self.runner.cache.device, "a step", CURE)
            if self.runner.is_split:  # the other ranks may not have failed
                raise
            if len(batch) == 1:
                return [self._fail(batch[0].seq, error)]
        else:
            for item in batch:
                self.scheduler.advance(item, is_alone=len(batch) == 1)
            seqs = (item.seq for item in batch if item.num_logits)
            return [self._append(seq, token, is_screened) for seq, token in zip(seqs, tokens, strict=True)]
        return [output for item in batch for output in self._execute([item])]

    def _next_tokens(self, batch: list[Scheduled]) -> tuple[list[Token], bool]:
        runner = self.runner
        if not (seqs := [item.seq for item in batch if item.num_logits]):
            runner.run(batch)
            return [], False
        if (sampler := self._sampler) is None or not sampler.serves(seqs):
            sampler = self._sampler = Sampler(seqs, runner.cache.device)
        head = sampler.head if len(seqs) == len(batch) and runner.has_open_head else None
        logits = runner.run(batch, head)
        logprobs = sampler.logprobs(logits)
        token_ids = sampler.choose(logits)
        if runner.is_split:  # ranks whose arithmetic differs in the last bit must still agree
            token_ids = ranks.first_ones_tensor(token_ids)
        sampler.advance(token_ids)
        return sampler.read(token_ids, logprobs), head is not None

    def _append(self, seq: Sequence, token: Token, is_screened: bool) -> Output:
        if token.id < 0:
            return self._fail(seq, NonFiniteLogits())
        seq.screened_steps += is_screened and len(seq.token_ids) > seq.prompt_len
        seq.token_ids.append(token.id)
        if seq.timestamps is not None:
            seq.timestamps.append(time.perf_counter())
        if reason := seq.stop.finish_reason(seq):
            self.scheduler.finish(seq, reason)
        return Output(seq, token, reason)

    def _fail(self, seq: Sequence, error: Exception) -> Output:
        self.scheduler.finish(seq, "error", error)
        return Output(seq, None, "error")
