"""A program as one graph. Dynamo's guards are checked once for a request; later steps call the graph itself."""

import threading
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, fx
from transformers import PreTrainedModel

from accelerate_awq.backend import Summary, compile_graph, replays_graphs, uses_inductor
from accelerate_awq.custom_ops import torch_compat
from accelerate_awq.custom_ops.devices import device_for
from accelerate_awq.custom_ops.notices import FallbackWarning, first_line, long_step
from accelerate_awq.decoding.fingerprint import fingerprint
from accelerate_awq.decoding.graph import Graph, Ledger
from accelerate_awq.decoding.graph_thread import GraphThread
from accelerate_awq.decoding.programs import Program
from accelerate_awq.decoding.saved import Draft, SavedGraph, read_graphs, write_graphs
from accelerate_awq.decoding.self_check import problem_with_replays
from accelerate_awq.decoding.workspace import StepInputs, Workspace
from accelerate_awq.model_patches.parallel import ranks

_MAX_GRAPHS = 7  # Dynamo gives up on a function at its eighth recompilation
_capturing = threading.RLock()


class CaptureError(RuntimeError):
    """The program could not be traced or compiled, or gives wrong results. The cache's used part is as it was."""


class _Recorder:
    """A Dynamo backend that notes each graph call. Dynamo keeps it alive, so it must not keep the model alive."""

    def __init__(self, mode: str, ledger: Ledger) -> None:
        self.mode, self._ledger = mode, ledger
        self.graphs = 0
        self.draft: Draft | None = None  # of a graph that was just compiled
        self.calls: list[tuple[Graph, Sequence[Any], Callable[..., Sequence[Any]], Sequence[Any]]] = []

    def __call__(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        graph = Graph(compile_graph(module, inputs, self.mode, open_head=True), self._ledger)
        self.graphs += 1
        self.draft = None if graph.compiled.whole is None else Draft.of(graph.compiled.whole)

        def run(*args: Any) -> Any:
            call = graph.bind(args)
            outputs = call()
            self.calls.append((graph, args, call, outputs))
            return outputs

        return run


class CompiledStep:
    """One model's graph for `program`. Batch size, prompt length and the cache's capacity are symbolic in it."""

    def __init__(self, program: Program, mode: str) -> None:
        self.program, self.mode = program, mode
        self.compilations = self.loaded = 0  # the first includes the second, which were traced by another process
        self.summary: Summary | None = None
        self.ledger = Ledger()
        self._saved: dict[str, list[SavedGraph]] = {}
        self._proven: set[int] = set()
        self._traced: tuple[Callable[..., Any], _Recorder] | None = None
        self._device: object = None
        self._thread: GraphThread | None = None
        self._starting = threading.RLock()

    def start(
        self, model: PreTrainedModel, workspace: Workspace, inputs: StepInputs
    ) -> tuple[Tensor, Callable[..., Tensor]]:
        """Run one step, compiling it if need be. Returns its logits, and a function that runs the next ones.

        Where `summary.has_open_head`, that function may be given a stand-in for the output head.
        """
        with self._starting, long_step(f"Compiling {self.program.name}"):
            if (self._traced is None or self.loaded) and (found := self._start_saved(model, workspace, inputs)):
                return found
            skipped = torch_compat.skipped_recordings()
            graph, logits, again = self._run(model, workspace, inputs)
            if not graph.is_checked and (graph.compiled.needs_check or ranks.is_split(model)):
                self._check(graph, model, workspace)
                if graph.compiled.summary.captures_graphs and torch_compat.skipped_recordings() > skipped:
                    self._fell_back("is not replayed, because Inductor declined. TORCH_LOGS=cudagraphs shows why")
        return logits, again

    def _start_saved(
        self, model: PreTrainedModel, workspace: Workspace, inputs: StepInputs
    ) -> tuple[Tensor, Callable[..., Tensor]] | None:
        """A saved graph is found by the model's fingerprint, and must pass the self-check once in each process."""
        if uses_inductor(device_for(model.device), self.mode) or not (identity := self._identity(model, workspace)):
            return None
        key, weights = identity
        if key not in self._saved:
            self._saved[key] = read_graphs(key)

        def start(_: PreTrainedModel, space: Workspace, given: StepInputs) -> tuple[Tensor, Callable[..., Tensor]]:
            call = partial(saved.compiled.run, *saved.arguments(weights | space.tensors(given)) or ())
            output = saved.output
            return call()[output], lambda *head: call(*head)[output]

        for saved in self._saved[key]:
            if saved.arguments(weights | workspace.tensors(inputs)) is None:
                continue
            if id(saved) not in self._proven:
                if problem_with_replays(self.program, start, model, workspace, recorded=False):
                    self._saved[key] = []
                    return None
                self._proven.add(id(saved))
                self.compilations, self.loaded = self.compilations + 1, self.loaded + 1
            self.summary = saved.compiled.summary
            return start(model, workspace, inputs)
        return None

    def _identity(self, model: PreTrainedModel, workspace: Workspace) -> tuple[str, dict[str, Tensor]] | None:
        if ranks.is_split(model):  # every rank must take the same path through the collectives, whatever its disk holds
            return None
        return fingerprint(model, (self.program.name, self.program.own_attention, workspace.axes))

    def _check(self, graph: Graph, model: PreTrainedModel, workspace: Workspace) -> None:
        def start(*arguments: Any) -> tuple[Tensor, Callable[..., Tensor]]:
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
        self.ledger.fallbacks[f"{self.program.name} {how}"] = None
        warnings.warn(f"{self.program.name} {how}", FallbackWarning, stacklevel=2)

    def _run(
        self, model: PreTrainedModel, workspace: Workspace, inputs: StepInputs
    ) -> tuple[Graph, Tensor, Callable[..., Tensor]]:
        where = inputs.position.device
        entered: list[Any] = []

        def first() -> Tensor:
            with _capturing, torch.inference_mode(False), torch.no_grad():
                entered.extend(self._enter(model, workspace, inputs))
            return entered[1]

        if not replays_graphs(device_for(where), self.mode):
            first()
            return entered[0], entered[1], entered[2]
        self._thread = GraphThread.shared()
        logits = self._thread.replay(first, where)
        return entered[0], logits, partial(self._thread.replay, entered[2], where)

    def _enter(
        self, model: PreTrainedModel, workspace: Workspace, inputs: StepInputs
    ) -> tuple[Graph, Tensor, Callable[..., Tensor]]:
        traced, recorder = self._function(device_for(inputs.position.device))
        graphs = recorder.graphs
        try:
            with torch_compat.tracing_steps():
                logits = traced(*self.program.arguments(model, workspace, inputs))
        except Exception as error:
            if torch_compat.is_capture_failure(error):
                raise CaptureError(first_line(error)) from error
            raise
        finally:
            self.compilations += recorder.graphs - graphs
            calls, draft, recorder.calls, recorder.draft = recorder.calls, recorder.draft, [], None
        if not calls:
            raise CaptureError("torch.compile is turned off in this process")
        [(graph, args, call, outputs)] = calls
        self.summary = graph.compiled.summary
        index = next(index for index, output in enumerate(outputs) if output is logits)
        if draft is not None and (identity := self._identity(model, workspace)):
            key, weights = identity
            if saved := draft.finish(args, weights | workspace.tensors(inputs), index, self.summary):
                write_graphs(key, [saved, *(other for other in read_graphs(key)[:3] if other.guards != saved.guards)])
        return graph, logits, lambda *head: call(*head)[index]

    def _function(self, device: object) -> tuple[Callable[..., Any], _Recorder]:
        """Dynamo keeps graphs, and counts them against its limit, by code object. So each model gets one of its own."""
        if self._traced is None or self._traced[1].graphs >= _MAX_GRAPHS or device is not self._device:
            original: Any = self.program.function
            function = FunctionType(original.__code__.replace(), original.__globals__)
            recorder = _Recorder(self.mode, self.ledger)
            self._traced = torch.compile(function, backend=recorder, fullgraph=True, dynamic=False), recorder
            self._device = device
        return self._traced
