"""The server's use of its engines. Every rank runs the same steps, from the news that the first rank shares."""

from accelerate_awq.engine.sequence import Output, Sequence
from accelerate_awq.engine.session import Session
from accelerate_awq.model_patches.parallel import ranks
from accelerate_awq.serving.commands import News
from accelerate_awq.serving.lane import Lane
from accelerate_awq.serving.processing.request_processor import RequestProcessor


class Worker:
    """The model and each of its adapters have an engine. Those that have work take a step in turn."""

    def __init__(self, sessions: dict[str, Session], served: RequestProcessor) -> None:
        self.lanes = {name: Lane(session) for name, session in sessions.items()}
        self._is_split = any(lane.engine.runner.is_split for lane in self.lanes.values())
        self._served = served
        self._seqs: dict[int, tuple[Lane, Sequence]] = {}

    @property
    def has_work(self) -> bool:
        return any(lane.has_work for lane in self.lanes.values())

    def step(self, news: News | None) -> list[Output] | None:
        """None, from the first rank, ends the work of all."""
        if self._is_split:
            news = self._shared(news)
        if news is None:
            return None
        for admitted in news.arrivals:
            lane = self.lanes[admitted.model]
            self._seqs |= {seq.id: (lane, seq) for seq in admitted.seqs}
            lane.add(admitted.seqs)
        for ids, is_paused in news.pauses:
            if known := [self._seqs[key] for key in ids if key in self._seqs]:
                known[0][0].pause([seq for _, seq in known], is_paused)
        gone = [self._seqs.pop(key) for key in news.departures if key in self._seqs]
        for lane in self.lanes.values() if gone else ():
            lane.abort([seq for own, seq in gone if own is lane])
        return [output for lane in self.lanes.values() if lane.has_work for output in lane.step()]

    def _shared(self, news: News | None) -> News | None:
        """The first rank's."""
        data = ranks.first_ones(None if news is None else news.as_data())
        if news is not None or data is None:
            return news
        return News.of(data, self._served)
