"""A caller's stopping criteria for one sequence, which are asked between the engine's steps."""

from dataclasses import replace

from accelerate_awq.engine import Engine, Sequence


class Watch:
    def __init__(self, seq: Sequence) -> None:
        """Takes the criteria from `seq`, which the engine has not seen yet."""
        self._seq = seq
        self._criteria = seq.request.stop.criteria
        self._length = seq.prompt_len  # that the criteria have seen
        seq.request = replace(seq.request, stop=replace(seq.request.stop, criteria=()))

    def has_ended(self, engine: Engine) -> bool:
        """Show the criteria each new token. At a stop, drop what the engine has computed beyond it."""
        seq = self._seq
        was_finished = seq.finish_reason is not None  # another thread may add tokens meanwhile
        while self._length < len(seq.token_ids):
            self._length += 1
            text = seq.as_tensor()[:, : self._length]
            if any(criterion(text, None) for criterion in self._criteria):
                engine.abort([seq])
                seq.truncate(self._length)
                del seq.stats.timestamps[self._length - seq.prompt_len :]
                return True
        return was_finished
