"""The server's use of its engine. Every rank runs the same steps, from the commands that the first rank shares."""

from dataclasses import dataclass, replace

from accelerate_awq.engine import Engine, Output, Sequence
from accelerate_awq.model_patches.parallel import ranks
from accelerate_awq.serving.commands import Commands
from accelerate_awq.serving.processing.request_processor import EngineRequest, RequestProcessor


@dataclass(eq=False)
class _Choices:
    """The sequences of one request. The first that has not ended has the usual priority, and the others less."""

    seqs: list[Sequence]
    is_paused: bool = False

    @property
    def unfinished(self) -> list[Sequence]:
        return [seq for seq in self.seqs if seq.finish_reason is None]


class Worker:
    def __init__(self, engine: Engine, processor: RequestProcessor, adapters: dict[str, str | None]) -> None:
        """`adapters` has `Request.adapter` for each name that clients may ask for. The model's own is the first."""
        self.engine = engine
        self.adapters = adapters
        self._processor = processor
        self._by_id: dict[int, tuple[Sequence, _Choices]] = {}

    def step(self, commands: Commands | None) -> list[Output] | None:
        """None, from the first rank, ends the work of all."""
        if self.engine.is_tensor_parallel:
            commands = self._broadcast(commands)
        if commands is None:
            return None
        for request in commands.additions:
            self._add(request)
        for ids, is_paused in commands.pauses:
            self._pause(ids, is_paused)
        self._abort(commands.aborts)
        outputs = self.engine.step() if self.engine.has_work else []
        for output in outputs:
            if output.finish_reason is not None and output.seq.id in self._by_id:
                self._promote(self._by_id[output.seq.id][1])
        return outputs

    def _add(self, request: EngineRequest) -> None:
        choices = _Choices(request.seqs)
        for index, seq in enumerate(request.seqs):
            seq.request = replace(seq.request, adapter=self.adapters[request.model])
            seq.priority = index  # so the further choices of several requests take turns
            self._by_id[seq.id] = seq, choices
        self.engine.add(request.seqs)

    def _pause(self, ids: list[int], is_paused: bool) -> None:
        choices = next((self._by_id[key][1] for key in ids if key in self._by_id), None)
        if choices is None or choices.is_paused == is_paused:
            return
        choices.is_paused = is_paused
        if is_paused:
            self.engine.withdraw(choices.unfinished)
        else:
            self.engine.add(choices.unfinished)

    def _abort(self, ids: list[int]) -> None:
        gone: dict[_Choices, list[Sequence]] = {}
        for key in ids:
            if key in self._by_id:
                seq, choices = self._by_id.pop(key)
                gone.setdefault(choices, []).append(seq)
        for choices, seqs in gone.items():
            self.engine.abort(seqs)
            self._promote(choices)

    def _promote(self, choices: _Choices) -> None:
        first = next(iter(choices.unfinished), None)
        if first is not None and first.priority:
            self.engine.set_priority(first, 0)

    def _broadcast(self, commands: Commands | None) -> Commands | None:
        """The first rank's."""
        data = ranks.broadcast(None if commands is None else commands.as_data())
        if commands is not None or data is None:
            return commands
        return Commands.of(data, self._processor)
