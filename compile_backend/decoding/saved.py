"""Fused graphs that are called directly, kept on disk as Python source so that a later process traces nothing."""

import hashlib
import json
import pkgutil
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import Tensor, fx

from accelerate_awq.backend import Compiled, Summary
from accelerate_awq.custom_ops import torch_compat
from accelerate_awq.custom_ops.caches import read_entry, write_entry


@dataclass
class SavedGraph:
    source: str
    names: dict[str, str]  # the source's globals, as `pkgutil.resolve_name` takes them
    inputs: list[Any]  # for each argument a tensor's name, or that and one of its dimensions
    varying: list[int]  # the arguments that `guards` speaks of
    guards: str
    output: int
    summary: dict[str, Any]

    def arguments(self, tensors: dict[str, Tensor]) -> list[Any] | None:
        """None if the graph does not hold for these sizes."""
        found = [tensors[i] if isinstance(i, str) else tensors[i[0]].shape[i[1]] for i in self.inputs]
        return found if torch_compat.size_guards_hold(self.guards, [found[index] for index in self.varying]) else None

    @cached_property
    def compiled(self) -> Compiled:
        scope = torch_compat.graph_globals() | {name: pkgutil.resolve_name(to) for name, to in self.names.items()}
        exec(self.source, scope)
        run = scope["forward"].__get__(self)
        fields: Any = {name: Counter(item) if isinstance(item, dict) else item for name, item in self.summary.items()}
        return Compiled(run, run, False, Summary(**fields))


@dataclass(frozen=True)
class Draft:
    """What can be said of a graph while Dynamo's symbols are still at hand."""

    source: str
    names: dict[str, str]
    sizes: dict[int, tuple[int, int]]  # for each integer argument, the tensor argument and dimension that it is
    varying: list[int]
    guards: str

    @staticmethod
    def of(graph: fx.Graph) -> "Draft | None":
        code = graph.python_code("self")
        known = torch_compat.graph_globals()
        names = {name: _importable(item) for name, item in code.globals.items() if known.get(name) is not item}
        if None in names.values() or any(node.op in ("get_attr", "call_module") for node in graph.nodes):
            return None
        fakes = [node.meta["example_value"] for node in graph.find_nodes(op="placeholder") if node.meta]
        tensors = {index: fake for index, fake in enumerate(fakes) if isinstance(fake, Tensor)}
        varying = [index for index, fake in tensors.items() if not all(isinstance(size, int) for size in fake.shape)]
        places = {str(size): (index, dim) for index in varying for dim, size in enumerate(tensors[index].shape)}
        sizes: Any = {index: places.get(str(fake)) for index, fake in enumerate(fakes) if index not in tensors}
        if None in sizes.values() or not varying:
            return None
        guards = torch_compat.size_guards([tensors[index] for index in varying])
        return Draft(code.src, {name: str(to) for name, to in names.items()}, sizes, varying, guards)

    def finish(
        self, args: Sequence[Any], tensors: dict[str, Tensor], output: int, summary: Summary
    ) -> SavedGraph | None:
        by_identity = {id(tensor): name for name, tensor in tensors.items()}
        inputs: list[Any] = [by_identity.get(id(arg)) for arg in args]
        if any(name is None and index not in self.sizes for index, name in enumerate(inputs)):
            return None
        for index, (tensor, dim) in self.sizes.items():
            inputs[index] = [inputs[tensor], dim]
        return SavedGraph(self.source, self.names, inputs, self.varying, self.guards, output, dict(vars(summary)))


def _importable(item: Callable[..., Any]) -> str | None:
    name = f"{getattr(item, '__module__', None)}:{getattr(item, '__qualname__', None)}"
    try:
        return name if pkgutil.resolve_name(name) is item else None
    except (ImportError, AttributeError, ValueError):
        return None


def read_graphs(key: str) -> list[SavedGraph]:
    content = read_entry(f"graphs/{key}") or b""
    if hashlib.sha256(content[32:]).digest() != content[:32]:
        return []
    return [SavedGraph(**fields) for fields in json.loads(content[32:])]


def write_graphs(key: str, graphs: Sequence[SavedGraph]) -> None:
    content = json.dumps(
        [{name: getattr(graph, name) for name in SavedGraph.__annotations__} for graph in graphs]
    ).encode()
    write_entry(f"graphs/{key}", hashlib.sha256(content).digest() + content)
