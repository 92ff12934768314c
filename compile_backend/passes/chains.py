"""Native kernels that follow one another, run in one call by torch's TorchScript interpreter.

A kernel's weights push Python's code and data out of the CPU's caches, so each call from Python starts cold. A chain
also gives up the GIL once, and not for every kernel. On a GPU, a replayed graph does the same job.
"""

import math
import operator
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from accelerate_awq.custom_ops import torch_compat
from accelerate_awq.passes.matching import is_tensor

_MIN_KERNELS = 3


def chain_kernels(graph: Graph) -> int:
    """Returns how many kernels are now in chains. TorchScript is deprecated; without it, Python calls them all."""
    chained = 0
    for run in list(_runs(graph)) if hasattr(torch.jit, "CompilationUnit") else []:
        if (kernels := sum(map(_is_kernel, run))) >= _MIN_KERNELS:
            _replace(graph, run)
            chained += kernels
    return chained


def run_chain(source: str, tensors: list[Tensor]) -> tuple[Any, ...]:
    with torch.jit.optimized_execution(False):  # there is nothing to optimise, and finding that out is slow
        return _compiled(source)(tensors)


@lru_cache(maxsize=64)
def _compiled(source: str) -> Any:
    return torch.jit.CompilationUnit(source).chain


def _runs(graph: Graph) -> Iterator[dict[Node, None]]:
    run: dict[Node, None] = {}
    for node in graph.nodes:
        if _is_kernel(node) or _unpacks(node, run):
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


def _replace(graph: Graph, run: dict[Node, None]) -> None:
    inputs = list(dict.fromkeys(source for node in run for source in node.all_input_nodes if source not in run))
    outputs = [node for node in run if any(user not in run for user in node.users)]
    with graph.inserting_before(next(reversed(run)).next):
        results = graph.call_function(run_chain, (_source(inputs, list(run), outputs), inputs))
        for index, node in enumerate(outputs):
            result = graph.call_function(operator.getitem, (results, index))
            result.meta = node.meta
            node.replace_all_uses_with(result, delete_user_cb=lambda user: user not in run)
    for node in reversed(run):
        graph.erase_node(node)


def _source(inputs: list[Node], run: list[Node], outputs: list[Node]) -> str:
    """Names go by place, so that layers that are alike share one compiled chain."""
    names = {node: f"v{index}" for index, node in enumerate(inputs + run)}

    def spell(argument: Any, kind: str = "") -> str:
        if isinstance(argument, list | tuple):
            return f"torch.jit.annotate({kind}, [{', '.join(map(spell, argument))}])"
        if isinstance(argument, Node):
            return names[argument]
        return repr(float(argument) if kind == "float" else argument)

    lines = ["def chain(tensors: List[Tensor]):", f"{', '.join(map(spell, inputs))}, = tensors"]
    for node in run:
        if signature := torch_compat.native_signature(node.target):
            name, kinds = signature
            lines.append(f"{names[node]} = torch.ops.{name}({', '.join(map(spell, node.args, kinds))})")
        else:
            lines.append(f"{names[node]} = {spell(node.args[0])}[{node.args[1]}]")
    return "\n    ".join([*lines, f"return ({''.join(f'{names[node]}, ' for node in outputs)})\n"])
