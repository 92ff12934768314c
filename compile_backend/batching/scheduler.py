"""What each step does: cache a slice of the prompts that are waiting, then decode one token of every running answer."""

import time
from collections import deque

from accelerate_awq.batching.job import Event, Job
from accelerate_awq.batching.pages import PAGE, Pages
from accelerate_awq.batching.runner import Runner
from accelerate_awq.batching.sampling import choose, screened_head
from accelerate_awq.model_patches.parallel import ranks

_CPU_BUDGET, _ACCELERATOR_BUDGET = 256, 2048  # prompt tokens between two steps, which bounds an answer's pauses


class Scheduler:
    """First come, first served. When pages run out, the newest answer gives its up and is cached again later."""

    def __init__(self, runner: Runner, max_batch: int) -> None:
        self.runner, self.max_batch, self.pages = runner, max_batch, Pages(runner.pages)
        self.waiting: deque[Job] = deque()
        self.running: list[Job] = []
        self.preemptions = 0
        self._budget = _CPU_BUDGET if runner.model.device.type == "cpu" else _ACCELERATOR_BUDGET
        self._last_rows: list[Job] = []

    @property
    def is_busy(self) -> bool:
        return bool(self.waiting or self.running)

    def add(self, job: Job) -> None:
        """Its `max_length` must be within the runner's `context`."""
        self.waiting.append(job)

    def step(self) -> list[Event]:
        for job in [job for job in (*self.running, *self.waiting) if job.is_cancelled]:
            self._remove(job)
        events = self._prefill()
        self._make_room()
        if rows := [job for job in self.running if job.cached == len(job.tokens) - 1]:
            try:
                events += self._decode(rows)
            except Exception as error:
                events += self._fail(rows, error)
        return events

    def _prefill(self) -> list[Event]:
        """All but a prompt's last token, which goes through the decode step and so needs no head or sampling here."""
        budget, events = self._budget, []
        while budget > 0 and (job := self._unfinished() or self._admit()):
            stop = min(len(job.tokens) - 1, job.cached + budget)
            budget -= stop - job.cached
            try:
                if stop > job.cached:
                    self.runner.prefill(job.tokens[job.cached : stop].tolist(), job.cached, job.pages)
                self.pages.advance(job, stop)
            except Exception as error:
                events += self._fail([job], error)
        return events

    def _unfinished(self) -> Job | None:
        return next((job for job in self.running[-1:] if job.cached < len(job.tokens) - 1), None)

    def _admit(self) -> Job | None:
        if not self.waiting or len(self.running) >= self.max_batch:
            return None
        if not self.pages.admit(job := self.waiting[0], spare=len(self.running)):
            return None
        if len(job.tokens) == job.prompt_length:
            job.reused, job.started = job.cached, time.perf_counter()
        self.running.append(self.waiting.popleft())
        return job

    def _make_room(self) -> None:
        for job in list(self.running):
            while job.pages and not self.pages.grow(job):
                self._remove(newest := self.running[-1])
                self.waiting.appendleft(newest)
                self.preemptions += 1

    def _decode(self, rows: list[Job]) -> list[Event]:
        columns = [(job.tokens[-1], job.cached, job.pages[-1] * PAGE + job.cached % PAGE) for job in rows]
        pages = None if rows == self._last_rows and self.runner.can_go_on else [job.pages for job in rows]
        logits = self.runner.decode(columns, pages, screened_head(rows, self.runner.screen))
        self._last_rows, events = rows, []
        for job, token in zip(rows, choose(rows, logits), strict=True):
            self.pages.advance(job, len(job.tokens))
            job.tokens.append(token.id)
            finish = "stop" if token.id in job.ends else "length" if len(job.tokens) >= job.max_length else None
            events.append(Event(job, token, finish))
            if finish:
                self._remove(job)
        return events

    def _fail(self, jobs: list[Job], error: Exception) -> list[Event]:
        if ranks.is_split(self.runner.model):  # the ranks are out of step for good
            raise error
        for job in jobs:
            self._remove(job)
        return [Event(job, None, error=error) for job in jobs]

    def _remove(self, job: Job) -> None:
        self.pages.release(job)
        for queue in (self.running, self.waiting):
            if job in queue:
                queue.remove(job)
        self._last_rows = []
