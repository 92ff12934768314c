"""One engine's requests. A request with many choices has one in the queue like any other, and the rest as guests."""

from collections import deque
from dataclasses import dataclass, field

from accelerate_awq.engine.sequence import Output, Sequence
from accelerate_awq.engine.session import Session


@dataclass
class _Request:
    held: deque[Sequence]  # that the engine does not have
    started: list[Sequence] = field(default_factory=list)
    is_paused: bool = False


class Lane:
    def __init__(self, session: Session) -> None:
        self._session, self.engine = session, session.engine
        self._requests: list[_Request] = []
        self._num_held = 0

    @property
    def has_work(self) -> bool:
        return self.engine.scheduler.has_work or any(not request.is_paused for request in self._requests)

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

    def abort(self, seqs: list[Sequence]) -> None:
        self.engine.abort(seqs)
        self._forget_finished()

    def pause(self, seqs: list[Sequence], is_paused: bool) -> None:
        """Take a request's choices out of the engine, where they would hold blocks, or let them start again."""
        own = set(seqs)
        request = next((each for each in self._requests if not own.isdisjoint([*each.held, *each.started])), None)
        if request is None:
            request = _Request(deque(), seqs)
            self._requests.append(request)
        request.is_paused = is_paused
        if is_paused:
            with self.engine.turn():
                for seq in request.started:
                    self.engine.scheduler.withdraw(seq)
            request.held.extendleft(reversed(request.started))
            request.started = []
        self._forget_finished()

    def step(self) -> list[Output]:
        if self._requests:
            self._start_choices()
            if self.engine.scheduler.waiting:
                with self.engine.turn():
                    self._make_guests_give_way()
        return self.engine.step()

    def _forget_finished(self) -> None:
        for request in self._requests:
            request.held = deque(seq for seq in request.held if seq.finish_reason is None)
            request.started = [seq for seq in request.started if seq.finish_reason is None]
        self._requests = [request for request in self._requests if request.held or request.started]
        self._num_held = sum(len(request.held) for request in self._requests)

    def _start_choices(self) -> None:
        """Guests leave a quarter of the batch free, and the request that has the fewest gets the next."""
        self._forget_finished()
        scheduler, starting = self.engine.scheduler, list[Sequence]()
        room = scheduler.max_num_seqs - scheduler.max_num_seqs // 4 - len(scheduler.running) - len(scheduler.waiting)
        while holding := [request for request in self._requests if request.held and not request.is_paused]:
            request = min(holding, key=lambda each: len(each.started))
            if request.started and len(starting) >= room:
                break
            request.started.append(request.held.popleft())
            starting.append(request.started[-1])
        if starting:
            self._session.add(starting)
        self._num_held -= len(starting)

    def _make_guests_give_way(self) -> None:
        """The scheduler admits from the front, and takes blocks from the back. Running guests leave to let one in."""
        scheduler = self.engine.scheduler
        guests = dict.fromkeys(seq for request in self._requests for seq in request.started[1:])
        for seq in guests:
            for queue in (scheduler.waiting, scheduler.running):
                if seq in queue:
                    queue[seq] = queue.pop(seq)
        first = next(iter(scheduler.waiting))
        if first in guests:
            return
        running = [seq for seq in guests if seq in scheduler.running]
        while running and not scheduler.has_room_for(first):
            scheduler.preempt(running[-1])
            scheduler.waiting.move_to_end(running.pop())
