"""From a function to a `Graph`. Dynamo traces it and checks its guards, and never runs it."""

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import FunctionType

import torch
from torch import Tensor, fx

from accelerate_awq.compiler.backend import Compiled, compile_graph
from accelerate_awq.compiler.graph import Graph, Input
from accelerate_awq.custom_ops import torch_compat
from accelerate_awq.custom_ops.runtime.notices import first_line

_MAX_GRAPHS = 7  # Dynamo gives up on a function at its eighth recompilation
_tracing = threading.RLock()


class CaptureError(RuntimeError):
    """The function could not be traced or compiled, or its graph gives wrong results."""


@dataclass
class _Traced:
    compiled: Compiled
    sizes: dict[int, tuple[int, int]]  # for each integer argument, the tensor argument and dimension that it is
    varying: list[int]
    guards: str


class _Reached(BaseException):
    """Leaves Dynamo where it would call the graph."""

    def __init__(self, traced: _Traced, arguments: Sequence[object]) -> None:
        self.traced, self.arguments = traced, arguments


class _Backend:
    """Dynamo keeps this alive, so it must not keep the model alive."""

    def __init__(self, mode: str) -> None:
        self.mode, self.graphs = mode, 0
        self.varying: set[int] = set()  # the identities of the tensors whose sizes differ between calls

    def __call__(self, module: fx.GraphModule, inputs: Sequence[object]) -> Callable[..., None]:
        fakes = [node.meta["example_value"] for node in module.graph.find_nodes(op="placeholder")]
        varying = [index for index, given in enumerate(inputs) if id(given) in self.varying]
        compiled = compile_graph(module, inputs, self.mode, is_step=True)
        places = {str(size): (index, dim) for index in varying for dim, size in enumerate(fakes[index].shape)}
        sizes = {index: places[str(fake)] for index, fake in enumerate(fakes) if not isinstance(fake, Tensor)}
        traced = _Traced(compiled, sizes, varying, torch_compat.size_guards([fakes[index] for index in varying]))
        self.graphs += 1

        def stop(*arguments: object) -> None:
            raise _Reached(traced, arguments)

        return stop


class Tracer:
    def __init__(self, function: Callable[..., Tensor], mode: str) -> None:
        self._function, self._mode = function, mode
        self._entry: tuple[Callable[..., Tensor], _Backend] | None = None
        self.compilations = 0

    def trace(
        self, arguments: Sequence[object], tensors: Mapping[str, Tensor], varying: Mapping[str, Sequence[int]]
    ) -> Graph:
        """The graph for `arguments`, among which are `tensors`. The `varying` dimensions of those stay symbolic."""
        with _tracing, torch_compat.tracing_steps():
            entry, backend = self._current_entry()
            before, backend.varying = backend.graphs, {id(tensors[name]) for name in varying}
            for name, dims in varying.items():
                torch_compat.mark_varying(tensors[name], dims)
            try:
                entry(*arguments)
            except _Reached as reached:
                return _named(reached.traced, reached.arguments, tensors)
            except Exception as error:
                if torch_compat.is_capture_failure(error):
                    raise CaptureError(first_line(getattr(error, "inner_exception", error))) from error
                raise
            finally:
                self.compilations += backend.graphs - before
        raise CaptureError("torch.compile is turned off in this process")

    def _current_entry(self) -> tuple[Callable[..., Tensor], _Backend]:
        """Dynamo keeps graphs, and counts them against its limit, by code object. So each model gets one of its own."""
        if self._entry is None or self._entry[1].graphs >= _MAX_GRAPHS:
            own = FunctionType(self._function.__code__.replace(), self._function.__globals__)
            backend = _Backend(self._mode)
            self._entry = torch.compile(own, backend=backend, fullgraph=True, dynamic=False), backend
        return self._entry


def _named(traced: _Traced, arguments: Sequence[object], tensors: Mapping[str, Tensor]) -> Graph:
    names = {id(tensor): name for name, tensor in tensors.items()}

    def named(index: int, given: object) -> Input:
        if isinstance(given, Tensor):
            return names.get(id(given), given)
        tensor, dim = traced.sizes[index]
        return names[id(arguments[tensor])], dim

    inputs = [named(index, given) for index, given in enumerate(arguments)]
    return Graph(traced.compiled, inputs, [str(inputs[index]) for index in traced.varying], traced.guards)
