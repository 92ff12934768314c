"""One engine's requests. A request with many choices has one in the queue like any other, and the rest as guests."""

from collections import deque
from dataclasses import dataclass, field

from accelerate_awq.engine.sequence import Output, Sequence
from accelerate_awq.engine.session import Session


@dataclass
class _Request:
    held: deque[Sequence]  # that the engine has not seen
    started: list[Sequence] = field(default_factory=list)


class Lane:
    def __init__(self, session: Session) -> None:
        self._session, self.engine = session, session.engine
        self._requests: list[_Request] = []
        self._num_held = 0

    @property
    def has_work(self) -> bool:
        return bool(self._requests) or self.engine.scheduler.has_work

    def num_running(self) -> int:
        return len(self.engine.scheduler.running)

    def num_waiting(self) -> int:
        return len(self.engine.scheduler.waiting) + self._num_held

    def cache_used(self) -> float:
        return 1 - self.engine.blocks.num_free / self.engine.blocks.num_blocks

    def add(self, seqs: list[Sequence]) -> None:
        if len(seqs) == 1:
            self._session.add(seqs)
        else:
            self._requests.append(_Request(deque(seqs)))

    def step(self) -> list[Output]:
        if self._requests:
            self._start_choices()
            self._put_guests_last()
        return self.engine.step()

    def _start_choices(self) -> None:
        """Guests leave a quarter of the batch free, and the request that has the fewest gets the next."""
        for request in self._requests:
            request.held = deque(seq for seq in request.held if seq.finish_reason is None)
            request.started = [seq for seq in request.started if seq.finish_reason is None]
        self._requests = [request for request in self._requests if request.held or request.started]
        scheduler, starting = self.engine.scheduler, list[Sequence]()
        room = scheduler.max_num_seqs - scheduler.max_num_seqs // 4 - len(scheduler.running) - len(scheduler.waiting)
        while holding := [request for request in self._requests if request.held]:
            request = min(holding, key=lambda each: len(each.started))
            if request.started and len(starting) >= room:
                break
            request.started.append(request.held.popleft())
            starting.append(request.started[-1])
        if starting:
            self._session.add(starting)
        self._num_held = sum(len(request.held) for request in self._requests)

    def _put_guests_last(self) -> None:
        """The scheduler admits from the front, and takes blocks from the back."""
        if not (scheduler := self.engine.scheduler).waiting:
            return
        with self.engine.turn():
            for seq in (seq for request in self._requests for seq in request.started[1:]):
                for queue in (scheduler.waiting, scheduler.running):
                    if seq in queue:
                        queue[seq] = queue.pop(seq)
