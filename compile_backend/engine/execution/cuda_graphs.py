"""Steps that are captured as a CUDA or HIP graph once for each bucket of sizes, and then replayed."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from weakref import WeakSet

import torch
from torch import Tensor

from accelerate_awq.custom_ops.devices import device_for
from accelerate_awq.custom_ops.runtime import fallback_log
from accelerate_awq.custom_ops.runtime.graph_capture import GraphCapturer, exclusive, reset_graphs
from accelerate_awq.custom_ops.runtime.notices import first_line
from accelerate_awq.custom_ops.runtime.tensor_trees import difference
from accelerate_awq.custom_ops.tuning.faults import raise_if_broken
from accelerate_awq.engine.errors import DEVICE_FAULT_HINT
from accelerate_awq.model_patches.parallel import ranks

_all_runners: WeakSet["CudaGraphRunner"] = WeakSet()


@dataclass
class _Graph:
    replay: Callable[[], None]
    result: Tensor
    addresses: object
    is_checked: bool = False


class CudaGraphRunner:
    """A step's first call is direct, which tunes and checks its kernels, and it is captured right after.

    The second, which has other inputs, is both direct and replayed. If the two agree, all later calls are replays.
    A step may run twice because it writes only what its inputs decide.
    """

    def __init__(self, device: torch.device, is_tensor_parallel: bool) -> None:
        self._device = device
        self._is_tensor_parallel = is_tensor_parallel
        self._is_broken = False
        self.clear()
        with exclusive:
            _all_runners.add(self)

    def __len__(self) -> int:
        return len(self._graphs)

    def clear(self) -> None:
        self._capturer: GraphCapturer | None = None
        self._graphs: dict[Hashable, _Graph] = {}
        self._too_large: set[Hashable] = set()
        self._results: dict[torch.Size, Tensor] = {}

    def run(
        self, key: Hashable, addresses: object, step: Callable[[], Tensor], tokens: Sequence[Tensor] = ()
    ) -> Tensor:
        """`step()` in float32, which the next call may overwrite. The step also writes the `tokens`."""
        graph = self._graphs.get(key)
        if graph is not None and graph.addresses != addresses:  # the weights or the cache have moved, for all graphs
            graph = None
            self.clear()
        if graph is not None and graph.is_checked:
            graph.replay()
            return graph.result
        result = step().float()
        if self._is_broken or key in self._too_large:
            return result
        problem = self._capture(key, addresses, step, result) if graph is None else self._check(graph, result, tokens)
        if self._is_tensor_parallel:
            problem = next(filter(None, ranks.all_gather(problem)), None)
        if problem is None:
            return result
        self._is_broken = True
        self.clear()
        fallback_log.record(self, f"steps are called directly and not replayed, because {problem}")
        return step().float()  # over what the replay has written

    def _capture(self, key: Hashable, addresses: object, step: Callable[[], Tensor], like: Tensor) -> str | None:
        """Returns the problem, if there is one."""
        try:
            if like.shape not in self._results:
                self._results[like.shape] = torch.empty_like(like)
            result = self._results[like.shape]
            if self._capturer is None:
                self._capturer = device_for(self._device).graph_capturer(self._device)
            self._graphs[key] = _Graph(self._capturer.capture(lambda: result.copy_(step())), result, addresses)
        except Exception as error:
            raise_if_broken(self._device, "the recording of a step", DEVICE_FAULT_HINT)
            if not isinstance(error, torch.OutOfMemoryError) or self._is_tensor_parallel:  # ranks take one path
                return f"recording failed with {first_line(error)}"
            self._too_large.add(key)
            fallback_log.record(
                self, "some sizes of step are called directly, because their recording ran out of memory"
            )
        return None

    def _check(self, graph: _Graph, expected: Tensor, tokens: Sequence[Tensor]) -> str | None:
        """Returns the problem, if there is one."""
        expected_tokens = [x.clone() for x in tokens]
        graph.replay()
        problem = difference(graph.result.nan_to_num(0, 0, 0), expected.nan_to_num(0, 0, 0), torch.float16)
        for replayed, right in zip(tokens, expected_tokens, strict=True):
            if problem is None and not torch.equal(replayed, right):
                problem = "chose other tokens"
            replayed.copy_(right)
        graph.is_checked = problem is None
        return None if problem is None else f"a replay {problem}"


def release_all_graphs() -> None:
    """Destroy the graphs of every model, also of one that is dropped and not yet collected."""
    with exclusive:
        for runner in list(_all_runners):
            runner.clear()
        reset_graphs()
