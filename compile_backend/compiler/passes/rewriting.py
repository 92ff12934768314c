"""Changing Dynamo's graph safely: a fused op reads its inputs at one moment, and the original read them at several."""

import operator
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from accelerate_awq.compiler.passes.matching import is_tensor, name_of, value
from accelerate_awq.custom_ops import torch_compat
from accelerate_awq.custom_ops.device_registry import FLOAT_TYPES

_IN_PLACE_OPERATORS = (
    "iadd",
    "isub",
    "imul",
    "itruediv",
    "ifloordiv",
    "imod",
    "ipow",
    "iand",
    "ior",
    "ixor",
    "imatmul",
)


def has_effects(node: Node) -> bool:
    """Whether `node` may write to a tensor or switch a mode. Anything unknown may."""
    if node.op in ("placeholder", "get_attr"):
        return False
    name = name_of(node)
    if not name or name.startswith("_") or name in ("setitem", *_IN_PLACE_OPERATORS):
        return True
    in_place = name.endswith("_") and name not in ("and_", "or_", "not_")
    flagged = "out" in node.kwargs or node.kwargs.get("inplace") or _in_place_by_position(node)
    return bool(in_place or flagged) or torch_compat.mutates(node.target)


def _in_place_by_position(node: Node) -> bool:
    code = getattr(node.target, "__code__", None)
    names = code.co_varnames[: code.co_argcount] if code else ()
    return bool(dict(zip(names, node.args, strict=False)).get("inplace"))


def can_fuse(results: Sequence[Node], arguments: Sequence[Any], at: Node, writes: Collection[Node] = ()) -> bool:
    """Whether one op at `at` may stand for all that lies between `arguments` and `results`, and for `writes`."""
    inputs: list[Node] = []
    map_arg(tuple(arguments), inputs.append)
    if not all(is_tensor(node) and node < at for node in inputs):
        return False
    if not all(is_tensor(node) and value(node).dtype in FLOAT_TYPES for node in results):
        return False
    if any(user < at for node in results for user in node.users):
        return False
    covered, waiting = set(), [*results, *writes]
    while waiting:
        node = waiting.pop()
        if node not in covered and node not in inputs and node.op.startswith("call") and is_tensor(node):
            covered.add(node)
            waiting += node.all_input_nodes
    node, last = min(covered), max(covered)
    while node is not last:
        if has_effects(node) and node not in writes:
            return False
        node = node.next
    return True


def needs_gradient(node: Node) -> bool:
    return bool(value(node).requires_grad)


def insert(at: Node, target: Any, arguments: Sequence[Any], result: Any) -> Node:
    """A new node just before `at`, which gives a value like `result`. A string names a tensor method."""
    with at.graph.inserting_before(at):
        node = at.graph.create_node(
            "call_method" if isinstance(target, str) else "call_function", target, tuple(arguments)
        )
    node.meta = {key: at.meta[key] for key in ("stack_trace", "nn_module_stack") if key in at.meta}
    node.meta["example_value"] = result
    return node


def replace(old: Node, new: Node) -> None:
    old.replace_all_uses_with(new)
    erase(old)


def erase(node: Node) -> None:
    """Remove `node`, and whatever was computed only for it."""
    inputs = node.all_input_nodes
    node.graph.erase_node(node)
    for source in inputs:
        if source.op.startswith("call") and not (source.users or torch_compat.is_erased(source) or has_effects(source)):
            erase(source)


def fuse(result: Node, op: Any, arguments: Sequence[Any]) -> None:
    """Replace `result` by `op(*arguments)` if that is safe. Fused ops have no gradient."""
    if can_fuse([result], arguments, result) and not needs_gradient(result):
        replace(result, insert(result, op, arguments, value(result)))


def fuse_many(results: Sequence[Node], op: Any, arguments: Sequence[Any], at: Node) -> bool:
    """Replace `results` by the outputs of one `op` at `at`, if that is safe."""
    if not can_fuse(results, arguments, at):
        return False
    replace_many(results, op, arguments, at)
    return True


def replace_many(results: Sequence[Node], op: Any, arguments: Sequence[Any], at: Node) -> None:
    fused = insert(at, op, arguments, [value(result) for result in results])
    outputs = [insert(at, operator.getitem, (fused, index), value(result)) for index, result in enumerate(results)]
    for result, output in zip(results, outputs, strict=True):
        replace(result, output)


def views_to_reshapes(graph: Graph) -> None:
    """Our ops' results are contiguous. What one replaced may have had other strides, on which a `view` could rely."""
    for node in graph.find_nodes(op="call_method", target="view"):
        if is_tensor(node) and not node.kwargs and not isinstance(value(node.args[1]), torch.dtype):
            node.target = "reshape"
    for node in graph.find_nodes(op="call_method", target="view_as"):
        node.target = "reshape_as"


def keep_first_output(graph: Graph) -> None:
    """Dynamo also returns what the traced code has stored in attributes. Drop that, and all that nothing reads."""
    output = graph.output_node()
    output.args = (tuple(output.all_input_nodes[:1]),)
    graph.eliminate_dead_code(lambda node: not node.op.startswith("call") or has_effects(node))


def read_sizes_from_inputs(graph: Graph) -> None:
    """Take each symbolic size from the graph's inputs, so that asking for a tensor's shape does not keep it alive."""
    given = {str(value(node)): node for node in graph.find_nodes(op="placeholder") if _is_symbol(node)}
    for node in graph.nodes:
        if node.op.startswith("call") and _is_symbol(node) and str(value(node)) in given:
            replace(node, given[str(value(node))])


def _is_symbol(node: Node) -> bool:
    return isinstance(value(node), torch.SymInt)
