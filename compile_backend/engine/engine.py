"""The loop: schedule, run, sample, stop. Whichever thread takes a step advances the sequences of all."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from accelerate_awq.custom_ops.devices import device_for
from accelerate_awq.custom_ops.runtime import interrupts
from accelerate_awq.custom_ops.runtime.streams import StreamOrder, made_current
from accelerate_awq.custom_ops.tuning.faults import raise_if_broken
from accelerate_awq.engine.blocks import BlockManager
from accelerate_awq.engine.cuda_graphs import CURE
from accelerate_awq.engine.memory import CacheLimits
from accelerate_awq.engine.runner import Runner
from accelerate_awq.engine.sampler import MAX_FED_ROWS, NonFiniteLogits, Sampler, score
from accelerate_awq.engine.scheduler import Scheduler
from accelerate_awq.engine.sequence import FOREVER, Output, Scheduled, Sequence, Token
from accelerate_awq.engine.speculation import Speculator

# Sequences in a step, prompt tokens in a step, and tokens in a piece. A CPU is bound by arithmetic much sooner.
_CPU_SIZES, _ACCELERATOR_SIZES = (32, 256, 128), (256, 2048, 2048)


class _Launch(NamedTuple):
    """A step whose tokens the host has not read yet."""

    batch: list[Scheduled]
    read: Callable[[], list[Token]]
    is_screened: bool


class Engine:
    """On a device that runs asynchronously, a step is launched before the tokens of the one before are read."""

    def __init__(self, runner: Runner) -> None:
        self.runner, self.limits = runner, CacheLimits(runner.cache, runner.is_split)
        runner.cache.resize(self.limits.initial + 1, kept=[])
        self.blocks = BlockManager(runner.cache, self.limits.busy)
        self.scheduler = Scheduler(
            self.blocks, *(_CPU_SIZES if runner.cache.device.type == "cpu" else _ACCELERATOR_SIZES)
        )
        self.num_sessions = 0
        self.overlaps = device_for(runner.cache.device).transfers is not None and runner.mixes_prompts
        self._sampler, self.speculator = Sampler(runner.cache.device, runner.is_split), Speculator(runner)
        self._unread: _Launch | None = None
        self._ahead: dict[Sequence, int] = {}  # its rows, for as long as their tokens are on the device
        self._lock, self._turnstile = threading.Lock(), threading.Lock()
        self._order = StreamOrder(runner.cache.device, lambda: chain.from_iterable(runner.cache.layers))

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Sole use of the engine, with its device current, and on a stream that has waited for the last turn's.

        Ctrl-C waits for the turn's end, so that it spoils neither the lock nor the blocks of other sequences.
        """
        with interrupts.deferred():
            # Python's locks are not fair: without the turnstile, a thread that steps would keep the others out.
            with self._turnstile:
                self._lock.acquire()
            try:
                with made_current(self.runner.cache.device):
                    self._order.follow()
                    if torch.is_grad_enabled() or torch.is_inference_mode_enabled():
                        with torch.inference_mode(False), torch.no_grad():
                            yield
                    else:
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
        with self.turn():
            self.limits.fixed = num_blocks
            self.blocks.settle(num_blocks)
            self.blocks.make_room(num_blocks)

    def settle(self, max_blocks: int) -> None:
        """Once the last session has closed."""
        with self.turn():
            self.runner.bind({})
            self.blocks.settle(max_blocks)
            self._sampler.forget()
            self._unread, self._ahead = None, {}

    def complete(self, seqs: Iterable[Sequence], new_tokens: int = FOREVER) -> None:
        """Step until each has ended, or has an answer this long."""
        for seq in seqs:
            while seq.finish_reason is None and len(seq.token_ids) - seq.prompt_len < new_tokens:
                self.step()

    def step(self) -> list[Output]:
        """A sequence may get several tokens, or none yet."""
        with self.turn():
            ahead, self._ahead = self._ahead, {}
            wants_drafts = not ahead or self.speculator.drafts([seq for seq in ahead if seq.finish_reason is None])
            outputs, ahead = (self._read(), {}) if wants_drafts else ([], ahead)
            batch = self.scheduler.schedule(ahead)
            outputs += [Output(seq, None, "error") for seq in self.scheduler.failed]
            if wants_drafts and all(item.start >= item.seq.prompt_len and item.num_logits for item in batch):
                batch = self._with_drafts(batch)
            parts = self.runner.parts(batch)
            for part in parts:
                outputs += self._execute(part, may_overlap=self.overlaps and len(parts) == 1)
            return outputs if parts else outputs + self._read()

    def logits(self, seqs: list[Sequence]) -> Tensor:
        """For a caller who chooses the tokens: compute what is new, and return `[seqs, num_logits, vocab]`."""
        scheduler = Scheduler(self.blocks, FOREVER, self.scheduler.token_budget, self.scheduler.piece)
        parts: dict[Sequence, list[Tensor]] = {seq: [] for seq in seqs}
        for seq in seqs:
            seq.target_len = len(seq.token_ids) + 1
            scheduler.add(seq)
        while scheduler.has_work:
            with self.turn():
                batch = scheduler.schedule({})
                if scheduler.failed:
                    raise scheduler.failed[0].error or RuntimeError
                logits = self.runner.run(batch).clone()
                for item, part in zip(batch, logits.split([item.num_logits for item in batch]), strict=True):
                    scheduler.advance(item, is_alone=len(batch) == 1)
                    parts[item.seq] += [part] if item.num_logits else []
                    if item.stop == len(item.seq.token_ids):
                        del scheduler.running[item.seq]
        return torch.cat([part for own in parts.values() for part in own]).unflatten(0, (len(seqs), -1))

    def _with_drafts(self, batch: list[Scheduled]) -> list[Scheduled]:
        if not batch or any(item.stop - item.start > 1 for item in batch):
            return batch
        drafts = self.speculator.drafts([item.seq for item in batch])
        return [self.scheduler.with_draft(item, drafts[item.seq]) if item.seq in drafts else item for item in batch]

    def _execute(self, batch: list[Scheduled], may_overlap: bool) -> list[Output]:
        """If the step fails, each sequence is tried alone, so that one cannot end the others."""
        try:
            launch = self._launch(batch)
        except Exception as error:
            self._sampler.forget()
            raise_if_broken(self.runner.cache.device, "a step", CURE)
            if self.runner.is_split:  # the other ranks may not have failed
                raise
            if len(batch) == 1 and not batch[0].seq.lookahead:
                return [*self._read(), self._fail(batch[0].seq, error)]
            outputs = self._read()
            for seq, start, stop, num_logits in batch:
                if seq.finish_reason is None:
                    draft, seq.lookahead = max(stop - len(seq.token_ids), 0), []
                    outputs += self._execute([Scheduled(seq, start, stop - draft, num_logits - draft)], False)
            return outputs
        outputs = self._read()
        for item in launch.batch:
            if item.seq.finish_reason is None and item.stop <= len(item.seq.token_ids):  # a draft is not known yet
                self.scheduler.advance(item, is_alone=len(batch) == 1)
        self._unread, rows = launch, self._sampler.rows if launch.batch else []
        if may_overlap and 0 < len(rows) <= MAX_FED_ROWS and not self._sampler.needs_tokens:
            self._ahead = {row.seq: index for index, row in enumerate(rows)}
            return outputs
        return outputs + self._read()

    def _launch(self, batch: list[Scheduled]) -> _Launch:
        runner, sampler, masks = self.runner, self._sampler, dict[Sequence, np.ndarray]()
        if (item := batch[0]).seq.scores_prompt and item.seq.prompt_logprobs is not None:
            item.seq.prompt_logprobs[item.start :] = score(item.seq, item.start, runner.run(batch))
            self.scheduler.advance(item, is_alone=False)
            return _Launch([], list, False)
        for index, (seq, start, _, num_logits) in enumerate(batch):
            if seq.grammar is not None and num_logits:
                masks[seq] = seq.grammar.bitmask(seq.lookahead)
                if (rows := len(masks[seq])) < num_logits:
                    seq.lookahead, batch[index] = seq.lookahead[: rows - 1], Scheduled(seq, start, start + rows, rows)
        sampler.begin(batch, masks)
        is_screened = runner.step(batch, sampler)
        return _Launch(batch, sampler.fetch(), is_screened)

    def _read(self) -> list[Output]:
        """What was computed for a sequence that has ended meanwhile is dropped."""
        if (launch := self._unread) is None:
            return []
        try:
            tokens, outputs, row = launch.read(), [], 0
        except RuntimeError:
            raise_if_broken(self.runner.cache.device, "a step", CURE)
            raise
        self._unread = None
        for seq, _, _, count in launch.batch:
            if count and seq.finish_reason is None:
                is_decoding = len(seq.token_ids) > seq.prompt_len
                seq.num_steps += is_decoding
                seq.screened_steps += is_decoding and launch.is_screened
                outputs += self._accept(seq, tokens[row : row + count])
            row += count
        return outputs

    def _accept(self, seq: Sequence, tokens: list[Token]) -> list[Output]:
        """Each token was chosen as without a draft. It counts if all before it equal the draft."""
        outputs: list[Output] = []
        for index, token in enumerate(tokens):
            if index and seq.lookahead[index - 1] != seq.token_ids[-1]:
                break
            try:
                if token.id < 0:
                    raise NonFiniteLogits
                if seq.grammar is not None:
                    seq.grammar.accept(token.id)
            except Exception as error:
                return [*outputs, self._fail(seq, error)]
            if len(tokens) > 1:
                self.blocks.advance(seq, len(seq.token_ids))
            seq.token_ids.append(token.id)
            if seq.timestamps is not None:
                seq.timestamps.append(time.perf_counter())
            outputs.append(Output(seq, token, reason := seq.stop.finish_reason(seq)))
            if reason:
                self.scheduler.finish(seq, reason)
                break
        return outputs

    def _fail(self, seq: Sequence, error: Exception) -> Output:
        self.scheduler.finish(seq, "error", error)
        return Output(seq, None, "error")
