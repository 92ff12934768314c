"""Native kernels that follow one another, run in one call by torch's TorchScript interpreter.

A kernel's weights push Python's code and data out of the CPU's caches, so each call from Python starts cold. A chain
also gives up the GIL once, and not for every kernel. On a GPU, a replayed graph does the same job.
"""

import math
import operator
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from accelerate_awq.custom_ops import torch_compat
from accelerate_awq.passes.matching import is_tensor

Arguments = Sequence[int | list[int]]  # each is one of the traced inputs, or a list of them

_MIN_KERNELS = 3


def chain_kernels(graph: Graph) -> int:
    """Returns how many kernels are now in chains. TorchScript is deprecated; without it, Python calls them all."""
    chained = 0
    for run in list(_runs(graph)) if hasattr(torch.jit, "CompilationUnit") else []:
        if (kernels := sum(map(_is_kernel, run))) >= _MIN_KERNELS:
            _replace(graph, run)
            chained += kernels
    return chained


def gather_arguments(graph: Graph) -> Arguments:
    """Makes one argument of all the inputs that a chain reads, to be converted once and not in every call."""
    inputs = [node for node in graph.find_nodes(op="placeholder") if not node.args]
    indices = {node: index for index, node in enumerate(inputs)}
    places = dict[Node, int | list[int]](indices)
    for chain in graph.find_nodes(op="call_function", target=run_chain):
        if given := chain.args[1]:
            with graph.inserting_before(inputs[0]):
                chain.update_arg(1, gathered := graph.placeholder(f"inputs_of_{chain.name}"))
            places[gathered] = [indices[node] for node in given]
    for node in inputs:
        if not node.users:
            del places[node]
            graph.erase_node(node)
    return [places[node] for node in sorted(places)]


def run_chain(source: str, given: Sequence[Tensor], computed: list[Tensor]) -> tuple[Any, ...]:
    with torch.jit.optimized_execution(False):  # there is nothing to optimise, and finding that out is slow
        return _compiled(source)(given, computed)


@lru_cache(maxsize=64)
def _compiled(source: str) -> Any:
    return torch.jit.CompilationUnit(source).chain


def _runs(graph: Graph) -> Iterator[dict[Node, None]]:
    run: dict[Node, None] = {}
    for node in graph.nodes:
        if _is_kernel(node) or _unpacks(node, run) or (run and _selects(node)):
            run[node] = None
        elif run:
            yield run
            run = {}


def _is_kernel(node: Node) -> bool:
    return torch_compat.native_signature(node.target) is not None and not node.kwargs and _is_plain(node.args)


def _is_plain(argument: Any) -> bool:
    if isinstance(argument, list | tuple):
        return all(map(_is_plain, argument))
    if isinstance(argument, Node):
        return is_tensor(argument)
    return (
        math.isfinite(argument) if isinstance(argument, float) else isinstance(argument, int | str | torch.dtype | None)
    )


def _unpacks(node: Node, run: dict[Node, None]) -> bool:
    return node.target is operator.getitem and node.args[0] in run and not is_tensor(node.all_input_nodes[0])


def _selects(node: Node) -> bool:
    return node.op == "call_method" and node.target == "index_select" and not node.kwargs and _is_plain(node.args)


def _replace(graph: Graph, run: dict[Node, None]) -> None:
    inputs = list(dict.fromkeys(source for node in run for source in node.all_input_nodes if source not in run))
    given, computed = ([node for node in inputs if (node.op == "placeholder") == kind] for kind in (True, False))
    outputs = [node for node in run if any(user not in run for user in node.users)]
    with graph.inserting_before(next(reversed(run)).next):
        results = graph.call_function(run_chain, (_source(given, computed, list(run), outputs), given, computed))
        for index, node in enumerate(outputs):
            result = graph.call_function(operator.getitem, (results, index))
            result.meta = node.meta
            node.replace_all_uses_with(result, delete_user_cb=lambda user: user not in run)
    for node in reversed(run):
        graph.erase_node(node)


def _source(given: list[Node], computed: list[Node], run: list[Node], outputs: list[Node]) -> str:
    """Names go by place, so that layers that are alike share one compiled chain."""
    names = {node: f"v{index}" for index, node in enumerate(given + computed + run)}

    def spell(argument: Any, kind: str = "") -> str:
        if isinstance(argument, list | tuple):
            return f"torch.jit.annotate({kind}, [{', '.join(map(spell, argument))}])"
        if isinstance(argument, Node):
            return names[argument]
        return repr(float(argument) if kind == "float" else argument)

    lines = ["def chain(given: List[Tensor], computed: List[Tensor]):"]
    for name, nodes in ("given", given), ("computed", computed):
        lines += [f"{', '.join(map(spell, nodes))}, = {name}"] if nodes else []
    for node in run:
        if signature := torch_compat.native_signature(node.target):
            name, kinds = signature
            lines.append(f"{names[node]} = torch.ops.{name}({', '.join(map(spell, node.args, kinds))})")
        elif _selects(node):
            lines.append(f"{names[node]} = torch.index_select({', '.join(map(spell, node.args))})")
        else:
            lines.append(f"{names[node]} = {spell(node.args[0])}[{node.args[1]}]")
    return "\n    ".join([*lines, f"return ({''.join(f'{names[node]}, ' for node in outputs)})\n"])
