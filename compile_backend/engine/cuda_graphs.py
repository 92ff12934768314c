"""Steps that are recorded once for each bucket of sizes, and then replayed."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from weakref import WeakSet

import torch
from torch import Tensor

from accelerate_awq.custom_ops.devices import device_for
from accelerate_awq.custom_ops.runtime.graph_capture import GraphCapturer, exclusive, reset_graphs
from accelerate_awq.custom_ops.runtime.notices import first_line
from accelerate_awq.custom_ops.runtime.tensor_trees import difference
from accelerate_awq.custom_ops.tuning.faults import raise_if_broken
from accelerate_awq.model_patches.parallel import ranks

CURE = 'mode="eager" in accelerate_awq or load, or ACCELERATE_AWQ_DISABLE_KERNELS=all'

_all_replays: WeakSet["Replays"] = WeakSet()


@dataclass
class _Recording:
    replay: Callable[[], None]
    result: Tensor
    addresses: object
    is_checked: bool = False


class Replays:
    """A step's first call is direct, which tunes and checks its kernels, and it is recorded right after.

    The second, which has other inputs, is both direct and replayed. If the two agree, all later calls are replays.
    A step may run twice because it writes only what its inputs decide.
    """

    def __init__(self, device: torch.device, is_split: bool, fell_back: Callable[[str], None]) -> None:
        self._device, self._is_split, self._fell_back = device, is_split, fell_back
        self._is_broken = False
        self.clear()
        with exclusive:
            _all_replays.add(self)

    def __len__(self) -> int:
        return len(self._recordings)

    def clear(self) -> None:
        self._recorder: GraphCapturer | None = None
        self._recordings: dict[Hashable, _Recording] = {}
        self._too_large: set[Hashable] = set()
        self._results: dict[torch.Size, Tensor] = {}

    def run(
        self, key: Hashable, addresses: object, step: Callable[[], Tensor], tokens: Sequence[Tensor] = ()
    ) -> Tensor:
        """`step()` in float32, which the next call may overwrite. If its `addresses` have changed, so have others'.

        It also writes the `tokens`.
        """
        if (recording := self._recordings.get(key)) is not None and recording.addresses != addresses:
            recording = None
            self.clear()
        if recording is not None and recording.is_checked:
            recording.replay()
            return recording.result
        result = step().float()
        if not (self._is_broken or key in self._too_large):
            problem = (
                self._check(recording, result, tokens) if recording else self._record(key, addresses, step, result)
            )
            if problem := next(filter(None, ranks.from_all(problem)), None) if self._is_split else problem:
                self._is_broken = True
                self.clear()
                self._fell_back(f"steps are called directly and not replayed, because {problem}")
                return step().float()  # over what the replay has written
        return result

    def _record(self, key: Hashable, addresses: object, step: Callable[[], Tensor], like: Tensor) -> str | None:
        try:
            if (result := self._results.get(like.shape)) is None:
                result = self._results[like.shape] = torch.empty_like(like)
            self._recorder = self._recorder or device_for(self._device).graph_capturer(self._device)
            self._recordings[key] = _Recording(self._recorder.capture(lambda: result.copy_(step())), result, addresses)
        except Exception as error:
            raise_if_broken(self._device, "the recording of a step", CURE)
            if isinstance(error, torch.OutOfMemoryError) and not self._is_split:  # ranks must all take one path
                self._too_large.add(key)
                self._fell_back("some sizes of step are called directly, because their recording ran out of memory")
                return None
            return f"recording failed with {first_line(error)}"
        return None

    def _check(self, recording: _Recording, expected: Tensor, tokens: Sequence[Tensor]) -> str | None:
        right = [x.clone() for x in tokens]
        recording.replay()
        problem = difference(recording.result.nan_to_num(0, 0, 0), expected.nan_to_num(0, 0, 0), torch.float16)
        for replayed, kept in zip(tokens, right, strict=True):
            problem = problem or (None if torch.equal(replayed, kept) else "chose other tokens")
            replayed.copy_(kept)
        recording.is_checked = problem is None
        return problem and f"a replay {problem}"


def release_all() -> None:
    """Destroy the graphs of every model, also of one that is dropped and not yet collected."""
    with exclusive:
        for replays in list(_all_replays):
            replays.clear()
        reset_graphs()
