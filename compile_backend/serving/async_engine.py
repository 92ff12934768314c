"""The thread that runs the engines, and the queues between it and the event loop."""

import asyncio
import contextlib
import logging
import queue
import threading
import time
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from accelerate_awq.custom_ops.cpu.threads import sole_thread_pool
from accelerate_awq.engine.sequence import Output, Sequence
from accelerate_awq.serving.commands import News
from accelerate_awq.serving.errors import APIError
from accelerate_awq.serving.metrics import Metrics
from accelerate_awq.serving.output_queue import Inbox
from accelerate_awq.serving.processing.response_builder import ResponseBuilder
from accelerate_awq.serving.structured_output.grammar import GrammarError
from accelerate_awq.serving.worker import Worker

_HEARTBEAT_SECONDS = 2  # so that the other ranks do not time out


@dataclass
class _Place:
    inbox: Inbox
    model: str
    arrived: float
    last_token: float | None = None


class Service:
    """All but `_work` belongs to the event loop's thread."""

    def __init__(self, worker: Worker, max_queue: int) -> None:
        self._worker, self.lanes, self.metrics = worker, worker.lanes, Metrics(worker.lanes)
        self.room = max(lane.engine.scheduler.max_num_seqs for lane in self.lanes.values()) + max_queue
        self.failure: Exception | None = None  # after which nothing more can be answered
        self.preemptions = dict.fromkeys(self.lanes, 0)
        self._places: dict[Sequence, _Place] = {}
        self._news: queue.SimpleQueue[News | None] = queue.SimpleQueue()

    @property
    def load(self) -> int:
        return len(self._places)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        worker = threading.Thread(target=self._work, args=(asyncio.get_running_loop(),), name="accelerate_awq serve")
        worker.start()
        try:
            yield
        finally:
            self._news.put(None)
            worker.join()

    def check_room(self, count: int) -> None:
        if self.failure is not None:
            raise APIError(503, "The model has failed, and the server is stopping.")
        if count > self.room:
            raise APIError(400, f"This server takes {self.room} answers at a time. Ask for fewer.", "n")
        if self.load + count > self.room:
            raise APIError(429, "The queue is full. Try again in a moment.", code="rate_limit_exceeded")

    @contextlib.contextmanager
    def answering(self, answer: ResponseBuilder) -> Iterator[Inbox]:
        """Its sequences' outputs. Leaving the block, for whatever reason, frees all that they hold."""
        self.check_room(len(seqs := list(answer.choices)))
        ids, now = [seq.id for seq in seqs], time.perf_counter()
        inbox = Inbox(answer.request.alternatives or 0, lambda waits: self._news.put(News(pauses=[(ids, waits)])))
        self._places |= {seq: _Place(inbox, answer.model, now) for seq in seqs}
        self._news.put(News(arrivals=[answer.engine_request]))
        try:
            yield inbox
        finally:
            self.abort(seqs)
            for seq, choice in answer.choices.items():
                place, metrics = self._places.pop(seq), self.metrics
                metrics.finished.labels(place.model, choice.finish or "abort").inc()
                if place.last_token is not None:
                    metrics.latency.labels(place.model).observe(place.last_token - place.arrived)
                    metrics.prompt_lengths.labels(place.model).observe(seq.prompt_len)
                    metrics.answer_lengths.labels(place.model).observe(choice.num_tokens)

    def abort(self, seqs: Collection[Sequence]) -> None:
        self._news.put(News(departures=[seq.id for seq in seqs]))

    def _deliver(self, outputs: list[Output]) -> None:
        now = time.perf_counter()
        for output in outputs:
            if (place := self._places.get(output.seq)) is not None:
                place.inbox.put(output)
                if output.token is not None:
                    self._count_token(output.seq, place, now)
        for name, lane in self.lanes.items():
            if new := lane.engine.scheduler.num_preemptions - self.preemptions[name]:
                self.metrics.preemptions.labels(name).inc(new)
                self.preemptions[name] += new

    def _count_token(self, seq: Sequence, place: _Place, now: float) -> None:
        metrics, name = self.metrics, place.model
        metrics.new_tokens.labels(name).inc()
        if place.last_token is None:
            metrics.first_token.labels(name).observe(now - place.arrived)
            metrics.prompt_tokens.labels(name).inc(seq.prompt_len)
            metrics.cache_queries.labels(name).inc(seq.prompt_len)
            metrics.cache_hits.labels(name).inc(seq.num_cached)
        else:
            metrics.between_tokens.labels(name).observe(now - place.last_token)
        place.last_token = now

    def _fail(self, error: Exception) -> None:
        self.failure = error
        self._deliver([Output(seq, None, "error") for seq in self._places])

    def _work(self, loop: asyncio.AbstractEventLoop) -> None:
        try:
            with sole_thread_pool():
                while (outputs := self._worker.step(self._take_news())) is not None:
                    if outputs:
                        loop.call_soon_threadsafe(self._deliver, outputs)
                    for error in {output.seq.error for output in outputs if output.token is None}:
                        if not isinstance(error, GrammarError):
                            logging.getLogger(__name__).error("A request failed", exc_info=error)
        except Exception as error:
            loop.call_soon_threadsafe(self._fail, error)

    def _take_news(self) -> News | None:
        """All that has come, after a wait if there is no work. None once the server stops."""
        gathered, waits = News(), not self._worker.has_work
        while waits or not self._news.empty():
            try:
                if (news := self._news.get(timeout=_HEARTBEAT_SECONDS)) is None:
                    return None
            except queue.Empty:
                break
            gathered.extend(news)
            waits = False
        return gathered
