"""The thread that runs the scheduler, and the queues between it and the event loop."""

import asyncio
import contextlib
import logging
import queue
import threading
from collections.abc import Iterator, Sequence

from accelerate_awq.batching.job import Event, Job, Sampling
from accelerate_awq.batching.scheduler import Scheduler
from accelerate_awq.custom_ops.cpu.threads import sole_team
from accelerate_awq.custom_ops.tuning.faults import raise_if_broken
from accelerate_awq.decoding.head import MAX_ROWS
from accelerate_awq.decoding.self_check import CURE
from accelerate_awq.model_patches.cache import batch_bucket
from accelerate_awq.serving.protocol import Refusal

Inbox = asyncio.Queue[Event]

_HEARTBEAT_SECONDS = 2
_WARM_UP_STEPS = 4  # a graph is recorded in its third call


def warm_up(scheduler: Scheduler) -> None:
    """Compile the step, and tune and record it for every size of batch that differs."""
    most, runner = scheduler.max_batch, scheduler.runner
    sizes = map(batch_bucket, range(1, most + 1)) if runner.engine.replays_graphs else (1, 2, MAX_ROWS + 1)
    rounds = [[[0, 0]] * rows for rows in sorted({min(size, most) for size in sizes})]
    if runner.model.device.type != "cpu":  # each range of prompt lengths is tuned by itself
        rounds += [[[power] * ((1 << power) + 1)] for power in range(2, 12) if 2 << power < runner.context]
    for prompts in rounds:
        for prompt in prompts:
            scheduler.add(Job(prompt, _WARM_UP_STEPS, Sampling(), (), None))
        while scheduler.is_busy:
            if errors := [event.error for event in scheduler.step() if event.error]:
                raise errors[0]


class Service:
    """All but `_work` belongs to the event loop's thread."""

    def __init__(self, scheduler: Scheduler, max_queue: int) -> None:
        self.scheduler, self.room = scheduler, scheduler.max_batch + max_queue
        self.failure: Exception | None = None  # after which nothing more can be answered
        self._inboxes: dict[Job, Inbox] = {}
        self._arrivals: queue.SimpleQueue[Sequence[Job] | None] = queue.SimpleQueue()

    @property
    def load(self) -> int:
        return len(self._inboxes)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        worker = threading.Thread(target=self._work, args=(asyncio.get_running_loop(),), name="accelerate_awq serve")
        worker.start()
        try:
            yield
        finally:
            self._arrivals.put(None)
            worker.join()

    def check_room(self, count: int) -> None:
        if self.failure is not None:
            raise Refusal(503, "The model has failed, and the server is stopping.")
        if count > self.room:
            raise Refusal(400, f"This server takes {self.room} answers at a time. Ask for fewer.", "n")
        if self.load + count > self.room:
            raise Refusal(429, "The queue is full. Try again in a moment.", code="rate_limit_exceeded")

    @contextlib.contextmanager
    def answering(self, jobs: Sequence[Job]) -> Iterator[Inbox]:
        """The jobs' events. Leaving the block, for whatever reason, frees all that they hold."""
        self.check_room(len(jobs))
        inbox = Inbox()
        self._inboxes |= dict.fromkeys(jobs, inbox)
        self._arrivals.put(jobs)
        try:
            yield inbox
        finally:
            for job in jobs:
                job.is_cancelled = True
                del self._inboxes[job]

    def _deliver(self, events: list[Event]) -> None:
        for event in events:
            if (inbox := self._inboxes.get(event.job)) is not None:
                inbox.put_nowait(event)

    def _fail(self, error: Exception) -> None:
        self.failure = error
        self._deliver([Event(job, None, error=error) for job in self._inboxes])

    def _work(self, loop: asyncio.AbstractEventLoop) -> None:
        try:
            with sole_team():
                while self._take_arrivals():
                    events = self.scheduler.step()
                    loop.call_soon_threadsafe(self._deliver, events)
                    for error in {event.error for event in events if event.error}:
                        logging.getLogger(__name__).error("A step failed, and its requests with it", exc_info=error)
                        raise_if_broken(self.scheduler.runner.model.device, "a step", CURE)
            self.scheduler.runner.tell("stop", None)
        except Exception as error:
            loop.call_soon_threadsafe(self._fail, error)

    def _take_arrivals(self) -> bool:
        """Wait until there is work. False once the server stops."""
        while not (self.scheduler.is_busy and self._arrivals.empty()):
            try:
                if (jobs := self._arrivals.get(timeout=_HEARTBEAT_SECONDS)) is None:
                    return False
            except queue.Empty:
                self.scheduler.runner.tell("wait")
                continue
            for job in jobs:
                self.scheduler.add(job)
        return True
