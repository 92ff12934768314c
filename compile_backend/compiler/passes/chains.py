"""Native kernels that follow one another, run in one call by `custom_ops/cpu/csrc/bindings/chain.cpp`.

A kernel's weights push Python's code and data out of the CPU's caches, so each call from Python starts cold. A chain
also gives up the GIL once, and not for every kernel. On a GPU, a replayed graph does the same job.
"""

import operator
import struct
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from accelerate_awq.compiler.passes.matching import is_tensor
from accelerate_awq.custom_ops import torch_compat
from accelerate_awq.custom_ops.device_registry import FLOAT_TYPES

Arguments = Sequence[int | list[int]]  # each is one of the traced inputs, or a list of them

_MIN_KERNELS = 3


class HeldTensors:
    """Inputs that a chain reads in every call. They are handed to the executor once, and not item by item each time."""

    def __init__(self, tensors: list[object]) -> None:
        self.tensors = tensors
        self.handle: Tensor | None = None


def chain_kernels(graph: Graph) -> int:
    """Returns how many kernels are now in chains."""
    chained = 0
    for run in list(_runs(graph)):
        if (kernels := sum(map(_is_kernel, run))) >= _MIN_KERNELS:
            _replace(graph, run)
            chained += kernels
    return chained


def gather_arguments(graph: Graph) -> Arguments:
    """Makes one argument of all the inputs that a chain reads, to be converted once and not in every call."""
    inputs = graph.find_nodes(op="placeholder")
    indices = {node: index for index, node in enumerate(inputs)}
    places = dict[Node, int | list[int]](indices)
    for chain in graph.find_nodes(op="call_function", target=run_chain):
        if given := chain.args[2]:
            with graph.inserting_before(inputs[0]):
                chain.update_arg(2, gathered := graph.placeholder(f"inputs_of_{chain.name}"))
            places[gathered] = [indices[node] for node in given]
    for node in inputs:
        if not node.users:
            del places[node]
            graph.erase_node(node)
    return [places[node] for node in sorted(places)]


def run_chain(library: str, source: str, given: HeldTensors | list[Tensor], computed: list[Tensor]) -> list[Any]:
    native, program = _parsed(library, source)
    if not isinstance(given, HeldTensors):
        return native.run_chain.default(program, None, given + computed)
    if given.handle is None:
        given.handle = native.hold_tensors(given.tensors)
    return native.run_chain.default(program, given.handle, computed)


@lru_cache(maxsize=64)
def _parsed(library: str, source: str) -> tuple[Any, Tensor]:
    native = getattr(torch.ops, library)
    return native, native.parse_chain(source)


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
    if isinstance(argument, str):
        return not any(map(str.isspace, argument))
    return argument in FLOAT_TYPES if isinstance(argument, torch.dtype) else isinstance(argument, int | float | None)


def _unpacks(node: Node, run: dict[Node, None]) -> bool:
    return node.target is operator.getitem and node.args[0] in run and not is_tensor(node.all_input_nodes[0])


def _selects(node: Node) -> bool:
    return node.op == "call_method" and node.target == "index_select" and not node.kwargs and _is_plain(node.args)


def _replace(graph: Graph, run: dict[Node, None]) -> None:
    inputs = list(dict.fromkeys(source for node in run for source in node.all_input_nodes if source not in run))
    given, computed = ([node for node in inputs if (node.op == "placeholder") == kind] for kind in (True, False))
    outputs = [node for node in run if any(user not in run for user in node.users)]
    with graph.inserting_before(next(reversed(run)).next):
        source = _source(given + computed, list(run), outputs)
        library = source.split()[1].partition("::")[0]  # a run begins with a kernel
        results = graph.call_function(run_chain, (library, source, given, computed))
        for index, node in enumerate(outputs):
            result = graph.call_function(operator.getitem, (results, index))
            result.meta = node.meta
            node.replace_all_uses_with(result, delete_user_cb=lambda user: user not in run)
    for node in reversed(run):
        graph.erase_node(node)


def _source(inputs: list[Node], run: list[Node], outputs: list[Node]) -> str:
    """The executor's program. Registers go by place, so that layers that are alike share one."""
    registers = {node: f"v{index}" for index, node in enumerate(inputs + run)}

    def spell(argument: Any, kind: str = "") -> str:
        if isinstance(argument, list | tuple):
            return " ".join(["[", *(spell(item, kind) for item in argument), "]"])
        return registers[argument] if isinstance(argument, Node) else _constant(argument, kind)

    lines = [str(len(inputs))]
    for node in run:
        other = "aten::index_select" if _selects(node) else "item"
        name, kinds = torch_compat.native_signature(node.target) or (other, [""] * len(node.args))
        lines.append(" ".join([name, *map(spell, node.args, kinds)]))
    return "\n".join([*lines, f"return {spell(outputs)}"])


def _constant(value: Any, kind: str) -> str:
    """`kind` is the type that the op's schema wants, which a whole number may stand for."""
    if value is None:
        return "n"
    if isinstance(value, str):
        return f"s{value}"
    if isinstance(value, torch.dtype):
        return f"t{str(value).removeprefix('torch.')}"
    if "float" in kind:
        [bits] = struct.unpack("q", struct.pack("d", value))
        return f"f{bits}"
    return f"b{value:d}" if "bool" in kind else f"i{value:d}"
