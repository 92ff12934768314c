"""A program as one graph. Dynamo's guards are checked once for a request; later steps call the graph itself."""

import threading
import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, fx
from transformers import PreTrainedModel

from accelerate_awq import torch_compat
from accelerate_awq.backend import Compiled, Summary, compile_graph, replays_graphs
from accelerate_awq.custom_ops.devices import device_for
from accelerate_awq.custom_ops.notices import FallbackWarning, first_line, long_step
from accelerate_awq.decoding import graph_thread
from accelerate_awq.decoding.programs import Program
from accelerate_awq.decoding.self_check import problem_with_replays
from accelerate_awq.decoding.workspace import StepInputs, Workspace

MOST_RECORDINGS = 96  # torch never frees a recorded graph while a model that has one lives
_MOST_GRAPHS = 7  # Dynamo gives up on a function at its eighth recompilation
_capturing = threading.RLock()


class CaptureError(RuntimeError):
    """The program could not be traced or compiled, or gives wrong results. The cache's used part is as it was."""


class _Graph:
    """One compilation. Each new set of sizes and addresses first runs uncompiled, which tunes and checks kernels."""

    def __init__(self, compiled: Compiled, recordings: Counter[Hashable], fallbacks: dict[str, None]) -> None:
        self.compiled, self._calls, self._fallbacks = compiled, recordings, fallbacks
        self.is_checked = not compiled.needs_check
        self.is_trusted = True

    def bind(self, args: Sequence[Any]) -> Callable[[], Sequence[Any]]:
        if not self.compiled.needs_check:
            return partial(self.compiled.run, *args)
        key = (
            id(self),
            *(arg.data_ptr() if isinstance(arg, Tensor) and not _is_scalar(arg) else _size(arg) for arg in args),
        )
        if self.compiled.summary.captures_graphs and key not in self._calls and len(self._calls) >= MOST_RECORDINGS:
            self._fallbacks[f"{MOST_RECORDINGS} graphs are recorded, so further shapes are called directly"] = None
            return partial(self.compiled.direct, *args)

        def call() -> Sequence[Any]:
            calls = self._calls[key]
            if calls == 0 or not self.is_trusted:
                outputs = self.compiled.direct(*args)
            elif calls < 3:
                with torch_compat.expecting_many_recordings():
                    outputs = self.compiled.run(*args)
            else:
                outputs = self.compiled.run(*args)
            self._calls[key] += 1
            return outputs

        return call


def _is_scalar(tensor: Tensor) -> bool:
    """Dynamo wraps a Python number in a new tensor for every call."""
    return tensor.ndim == 0


def _size(arg: Any) -> int | None:
    return arg if isinstance(arg, int) else None


class _Recorder:
    """A Dynamo backend that notes each graph call. Dynamo keeps it alive, so it must not keep the model alive."""

    def __init__(self, mode: str, recordings: Counter[Hashable], fallbacks: dict[str, None]) -> None:
        self.mode, self._shared = mode, (recordings, fallbacks)
        self.graphs = 0
        self.calls: list[tuple[_Graph, Callable[[], Sequence[Any]], Sequence[Any]]] = []

    def __call__(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        graph = _Graph(compile_graph(module, inputs, self.mode), *self._shared)
        self.graphs += 1

        def run(*args: Any) -> Any:
            call = graph.bind(args)
            outputs = call()
            self.calls.append((graph, call, outputs))
            return outputs

        return run


class CompiledStep:
    """One model's graph for `program`. Batch size, prompt length and the cache's capacity are symbolic in it."""

    def __init__(self, program: Program, mode: str) -> None:
        self.program, self.mode = program, mode
        self.compilations = 0
        self.summary: Summary | None = None
        self.recordings: Counter[Hashable] = Counter()  # calls for each set of sizes and addresses
        self.fallbacks: dict[str, None] = {}
        self._traced: tuple[Callable[..., Any], _Recorder] | None = None
        self._device: object = None
        self._starting = threading.RLock()

    def start(
        self, model: PreTrainedModel, workspace: Workspace, inputs: StepInputs
    ) -> tuple[Tensor, Callable[[], Tensor]]:
        """Run one step, compiling it if need be. Returns its logits, and a function that runs the next ones."""
        with self._starting, long_step(f"Compiling {self.program.name}"):
            skipped = torch_compat.skipped_recordings()
            graph, logits, again = self._run(model, workspace, inputs)
            if not graph.is_checked:
                self._check(graph, model, workspace)
                if graph.compiled.summary.captures_graphs and torch_compat.skipped_recordings() > skipped:
                    self._fell_back("is not replayed, because Inductor declined. TORCH_LOGS=cudagraphs shows why")
        return logits, again

    def _check(self, graph: _Graph, model: PreTrainedModel, workspace: Workspace) -> None:
        def start(*arguments: Any) -> tuple[Tensor, Callable[[], Tensor]]:
            tested, logits, again = self._run(*arguments)
            tested.is_trusted = graph.is_trusted
            return logits, again

        if problem := problem_with_replays(self.program, start, model, workspace):
            graph.is_trusted = False
            if direct_problem := problem_with_replays(self.program, start, model, workspace):
                raise CaptureError(f"in its self-check it {direct_problem}")
            self._fell_back(f"is called directly, because in its self-check the compiled graph {problem}")
        graph.is_checked = True

    def _fell_back(self, how: str) -> None:
        self.fallbacks[f"{self.program.name} {how}"] = None
        warnings.warn(f"{self.program.name} {how}", FallbackWarning, stacklevel=2)

    def _run(
        self, model: PreTrainedModel, workspace: Workspace, inputs: StepInputs
    ) -> tuple[_Graph, Tensor, Callable[[], Tensor]]:
        where = inputs.position.device
        entered: list[Any] = []

        def first() -> Tensor:
            with _capturing, torch.inference_mode(False), torch.no_grad():
                entered.extend(self._enter(self.program.arguments(model, workspace, inputs), where))
            return entered[1]

        if not replays_graphs(device_for(where), self.mode):
            first()
            return entered[0], entered[1], entered[2]
        logits = graph_thread.replay(first, where)
        return entered[0], logits, partial(graph_thread.replay, entered[2], where)

    def _enter(self, arguments: Sequence[Any], where: torch.device) -> tuple[_Graph, Tensor, Callable[[], Tensor]]:
        traced, recorder = self._function(device_for(where))
        graphs = recorder.graphs
        try:
            with torch_compat.sizes_of_one_symbolic():
                logits = traced(*arguments)
        except Exception as error:
            if torch_compat.is_capture_failure(error):
                raise CaptureError(first_line(error)) from error
            raise
        finally:
            self.compilations += recorder.graphs - graphs
            calls, recorder.calls = recorder.calls, []
        if not calls:
            raise CaptureError("torch.compile is turned off in this process")
        [(graph, call, outputs)] = calls
        self.summary = graph.compiled.summary
        index = next(index for index, output in enumerate(outputs) if output is logits)
        return graph, logits, lambda: call()[index]

    def _function(self, device: object) -> tuple[Callable[..., Any], _Recorder]:
        """Dynamo keeps graphs, and counts them against its limit, by code object. So each model gets one of its own."""
        if self._traced is None or self._traced[1].graphs >= _MOST_GRAPHS or device is not self._device:
            original: Any = self.program.function
            function = FunctionType(original.__code__.replace(), original.__globals__)
            recorder = _Recorder(self.mode, self.recordings, self.fallbacks)
            self._traced = torch.compile(function, backend=recorder, fullgraph=True, dynamic=False), recorder
            self._device = device
        return self._traced
