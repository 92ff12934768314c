"""The thread that runs the engine, and the queues between it and the event loop."""

import asyncio
import contextlib
import logging
import queue
import threading
from collections.abc import Collection, Iterator

from accelerate_awq.custom_ops.cpu.threads import sole_team
from accelerate_awq.engine.sequence import Output, Sequence
from accelerate_awq.engine.session import Session
from accelerate_awq.serving.protocol import Refusal
from accelerate_awq.serving.worker import News, Worker

Inbox = asyncio.Queue[Output]

_HEARTBEAT_SECONDS = 2  # so that the other ranks do not time out


class Service:
    """All but `_work` belongs to the event loop's thread."""

    def __init__(self, session: Session, max_queue: int) -> None:
        self.engine, self._worker = session.engine, Worker(session)
        self.room = self.engine.scheduler.max_num_seqs + max_queue
        self.failure: Exception | None = None  # after which nothing more can be answered
        self._inboxes: dict[Sequence, Inbox] = {}
        self._news: queue.SimpleQueue[News | None] = queue.SimpleQueue()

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
            self._news.put(None)
            worker.join()

    def check_room(self, count: int) -> None:
        if self.failure is not None:
            raise Refusal(503, "The model has failed, and the server is stopping.")
        if count > self.room:
            raise Refusal(400, f"This server takes {self.room} answers at a time. Ask for fewer.", "n")
        if self.load + count > self.room:
            raise Refusal(429, "The queue is full. Try again in a moment.", code="rate_limit_exceeded")

    @contextlib.contextmanager
    def answering(self, seqs: Collection[Sequence]) -> Iterator[Inbox]:
        """The sequences' outputs. Leaving the block, for whatever reason, frees all that they hold."""
        self.check_room(len(seqs))
        inbox = Inbox()
        self._inboxes |= dict.fromkeys(seqs, inbox)
        self._news.put(News([list(seqs)], []))
        try:
            yield inbox
        finally:
            self.abort(seqs)
            for seq in seqs:
                del self._inboxes[seq]

    def abort(self, seqs: Collection[Sequence]) -> None:
        self._news.put(News([], [seq.id for seq in seqs]))

    def _deliver(self, outputs: list[Output]) -> None:
        for output in outputs:
            if (inbox := self._inboxes.get(output.seq)) is not None:
                inbox.put_nowait(output)

    def _fail(self, error: Exception) -> None:
        self.failure = error
        self._deliver([Output(seq, None, "error") for seq in self._inboxes])

    def _work(self, loop: asyncio.AbstractEventLoop) -> None:
        try:
            with sole_team():
                while (outputs := self._worker.step(self._take_news())) is not None:
                    loop.call_soon_threadsafe(self._deliver, outputs)
                    for error in {output.seq.error for output in outputs if output.token is None}:
                        logging.getLogger(__name__).error("A request failed", exc_info=error)
        except Exception as error:
            loop.call_soon_threadsafe(self._fail, error)

    def _take_news(self) -> News | None:
        """All that has come, after a wait if there is no work. None once the server stops."""
        gathered, waits = News([], []), not self.engine.scheduler.has_work
        while waits or not self._news.empty():
            try:
                if (news := self._news.get(timeout=_HEARTBEAT_SECONDS)) is None:
                    return None
            except queue.Empty:
                break
            gathered, waits = News(gathered.arrivals + news.arrivals, gathered.departures + news.departures), False
        return gathered
