"""The server's use of its engines. Every rank runs the same steps, from the news that the first rank shares."""

from typing import NamedTuple

from accelerate_awq.engine.sequence import Output, Sequence
from accelerate_awq.engine.session import Session
from accelerate_awq.model_patches.parallel import ranks
from accelerate_awq.serving.grammar import Grammars, Matcher
from accelerate_awq.serving.lane import Lane


class News(NamedTuple):
    arrivals: list[tuple[str, list[Sequence]]]  # each request's model and choices
    departures: list[int]  # ids of sequences


class Worker:
    """The model and each of its adapters have an engine. Those that have work take a step in turn."""

    def __init__(self, sessions: dict[str, Session], grammars: Grammars) -> None:
        self.lanes = {name: Lane(session) for name, session in sessions.items()}
        self._is_split = any(lane.engine.runner.is_split for lane in self.lanes.values())
        self._grammars, self._seqs = grammars, dict[int, tuple[Lane, Sequence]]()

    @property
    def has_work(self) -> bool:
        return any(lane.has_work for lane in self.lanes.values())

    def step(self, news: News | None) -> list[Output] | None:
        """None, from the first rank, ends the work of all."""
        follows = news is None
        if (news := ranks.first_ones(news) if self._is_split else news) is None:
            return None
        for name, seqs in news.arrivals:
            for seq in seqs:
                self._seqs[seq.id] = self.lanes[name], seq
                if follows and isinstance(seq.grammar, Matcher):
                    seq.grammar.start(self._grammars)
            self.lanes[name].add(seqs)
        gone = [self._seqs.pop(key) for key in news.departures if key in self._seqs]
        for lane in self.lanes.values() if gone else ():
            lane.engine.abort([seq for own, seq in gone if own is lane])
        return [output for lane in self.lanes.values() if lane.has_work for output in lane.step()]
