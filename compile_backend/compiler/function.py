"""Finding a function's graph for some sizes: among those that this process has, on disk, or by tracing."""

from collections.abc import Callable, Mapping, Sequence

from torch import Tensor

from accelerate_awq.compiler.graph import Graph
from accelerate_awq.compiler.graph_cache import load_graphs, save_graph, write_entries
from accelerate_awq.compiler.tracing import Tracer
from accelerate_awq.custom_ops.runtime import interrupts
from accelerate_awq.custom_ops.runtime.notices import long_step


class CompiledFunction:
    def __init__(self, function: Callable[..., Tensor], mode: str, key: str | None) -> None:
        """`key` stands for all that the function reads but sizes and values. Without one, nothing is saved."""
        self._tracer, self._key = Tracer(function, mode), key and f"{key}-{function.__name__}"
        self._saved = load_graphs(self._key) if self._key else []
        self.graphs: list[Graph] = []
        self.num_loaded = 0

    @property
    def num_compiled(self) -> int:
        """Also by an earlier process."""
        return self._tracer.compilations + self.num_loaded

    def graph_for(
        self,
        tensors: Mapping[str, Tensor],
        varying: Mapping[str, Sequence[int]],
        arguments: Callable[[], Sequence[object]],
    ) -> Graph:
        if found := next((graph for graph in self.graphs if graph.takes(tensors)), None):
            return found
        if found := next((graph for graph in self._saved if graph.takes(tensors)), None):
            self.num_loaded += 1
        else:
            with long_step("Compiling the step"):
                found = interrupts.allowed(lambda: self._tracer.trace(arguments(), tensors, varying))
            if self._key and found.is_named and found.compiled.whole is not None:
                save_graph(self._key, found, found.compiled.whole)
        self.graphs.append(found)
        return found

    def discard_saved(self) -> None:
        self.graphs, self._saved, self.num_loaded = [], [], 0
        if self._key:
            write_entries(self._key, [])
