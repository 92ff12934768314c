"""The thread that runs the engine, and the queues between it and the event loop."""

import asyncio
import contextlib
import logging
import queue
import threading
import time
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from accelerate_awq.engine import EngineStats, Output, Sequence
from accelerate_awq.serving.commands import Commands
from accelerate_awq.serving.errors import APIError
from accelerate_awq.serving.metrics import Metrics
from accelerate_awq.serving.output_queue import OutputQueue
from accelerate_awq.serving.processing.response_builder import ResponseBuilder
from accelerate_awq.serving.structured_output.grammar import GrammarError
from accelerate_awq.serving.worker import Worker

_HEARTBEAT_SECONDS = 2  # so that the other ranks do not time out


@dataclass
class _Open:
    """A sequence whose answer is being sent."""

    outputs: OutputQueue
    model: str
    arrived: float
    last_token: float | None = None


class AsyncEngine:
    """All but `_work` belongs to the event loop's thread."""

    def __init__(self, worker: Worker, max_queue: int) -> None:
        self._worker = worker
        self.metrics = Metrics(worker.engine, list(worker.adapters))
        self.room = worker.engine.max_batch + max_queue
        self.failure: Exception | None = None  # after which nothing more can be answered
        self._open: dict[Sequence, _Open] = {}
        self._commands: queue.SimpleQueue[Commands | None] = queue.SimpleQueue()

    @property
    def load(self) -> int:
        return len(self._open)

    def stats(self) -> EngineStats:
        return self._worker.engine.stats()

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        worker = threading.Thread(target=self._work, args=(asyncio.get_running_loop(),), name="accelerate_awq serve")
        worker.start()
        try:
            yield
        finally:
            self._commands.put(None)
            worker.join()

    def check_room(self, count: int) -> None:
        if self.failure is not None:
            raise APIError(503, "The model has failed, and the server is stopping.")
        if count > self.room:
            raise APIError(400, f"This server takes {self.room} answers at a time. Ask for fewer.", "n")
        if self.load + count > self.room:
            raise APIError(429, "The queue is full. Try again in a moment.", code="rate_limit_exceeded")

    @contextlib.contextmanager
    def answering(self, answer: ResponseBuilder) -> Iterator[OutputQueue]:
        """Its sequences' outputs. Leaving the block, for whatever reason, frees all that they hold."""
        seqs = list(answer.choices)
        self.check_room(len(seqs))
        now = time.perf_counter()

        def pause(is_paused: bool) -> None:
            self._commands.put(Commands(pauses=[([seq.id for seq in seqs], is_paused)]))

        outputs = OutputQueue(answer.request.alternatives or 0, pause)
        self._open |= {seq: _Open(outputs, answer.model, now) for seq in seqs}
        self._commands.put(Commands(additions=[answer.engine_request]))
        try:
            yield outputs
        finally:
            self.abort(seqs)
            for seq, choice in answer.choices.items():
                entry, metrics = self._open.pop(seq), self.metrics
                metrics.finished.labels(entry.model, choice.finish or "abort").inc()
                if entry.last_token is not None:
                    metrics.latency.labels(entry.model).observe(entry.last_token - entry.arrived)
                    metrics.prompt_lengths.labels(entry.model).observe(seq.prompt_len)
                    metrics.answer_lengths.labels(entry.model).observe(choice.num_tokens)

    def abort(self, seqs: Collection[Sequence]) -> None:
        self._commands.put(Commands(aborts=[seq.id for seq in seqs]))

    def _deliver(self, outputs: list[Output]) -> None:
        now = time.perf_counter()
        for output in outputs:
            if (entry := self._open.get(output.seq)) is not None:
                entry.outputs.put(output)
                if output.token is not None:
                    self._count_token(output.seq, entry, now)

    def _count_token(self, seq: Sequence, entry: _Open, now: float) -> None:
        metrics, name = self.metrics, entry.model
        metrics.new_tokens.labels(name).inc()
        if entry.last_token is None:
            metrics.first_token.labels(name).observe(now - entry.arrived)
            metrics.prompt_tokens.labels(name).inc(seq.prompt_len)
            metrics.cache_queries.labels(name).inc(seq.prompt_len)
            metrics.cache_hits.labels(name).inc(seq.stats.num_cached)
        else:
            metrics.between_tokens.labels(name).observe(now - entry.last_token)
        entry.last_token = now

    def _fail(self, error: Exception) -> None:
        self.failure = error
        self._deliver([Output(seq, None, "error") for seq in self._open])

    def _work(self, loop: asyncio.AbstractEventLoop) -> None:
        try:
            while (outputs := self._worker.step(self._take_commands())) is not None:
                if outputs:
                    loop.call_soon_threadsafe(self._deliver, outputs)
                for error in {output.seq.error for output in outputs if output.token is None}:
                    if not isinstance(error, GrammarError):
                        logging.getLogger(__name__).error("A request failed", exc_info=error)
        except Exception as error:
            loop.call_soon_threadsafe(self._fail, error)

    def _take_commands(self) -> Commands | None:
        """All that has come, after a wait if there is no work. None once the server stops."""
        gathered = Commands()
        waits = not self._worker.engine.has_work
        while waits or not self._commands.empty():
            try:
                commands = self._commands.get(timeout=_HEARTBEAT_SECONDS)
            except queue.Empty:
                break
            if commands is None:
                return None
            gathered.extend(commands)
            waits = False
        return gathered
