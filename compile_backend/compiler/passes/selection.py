"""A step needs logits for few of a prompt's tokens. After the last attention, the others need not be computed."""

import operator
from collections.abc import Callable, Sequence

from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from accelerate_awq.compiler.passes import matching as m
from accelerate_awq.compiler.passes.norm import is_plain_norm
from accelerate_awq.compiler.passes.rewriting import can_fuse, insert, needs_gradient, replace
from accelerate_awq.custom_ops import ops
from accelerate_awq.custom_ops.device_registry import ANY_ROWS
from accelerate_awq.custom_ops.weights.layouts import DENSE

_RESHAPES = ("view", "reshape")


def selections(graph: Graph) -> list[Node]:
    found = graph.find_nodes(op="call_method", target="index_select")
    return [node for node in found if not node.kwargs and node.args[1] == 0]


def logits_selection(graph: Graph) -> Node | None:
    """Where a step picks the rows that need logits, by indices that it is given."""
    selection = max(selections(graph), default=None)
    indices = None if selection is None else selection.args[2]
    return selection if isinstance(indices, Node) and indices.op == "placeholder" else None


def select_before_norm(graph: Graph) -> None:
    """A step picks the rows that need logits after the last norm. Before it, the norm can join the head."""
    for node in selections(graph):
        norm = m.private_source(node.args[0])
        if norm is not None and is_plain_norm(norm) and m.value(norm).ndim > 1 and not needs_gradient(node):
            call, indices = m.call(norm), node.args[2]
            if can_fuse([node], (*call.args, indices), node):
                rows = insert(node, "index_select", (call.x, 0, indices), m.value(node))
                replace(node, insert(node, ops.rms_norm, call.replace(x=rows), m.value(node)))


def select_after_attention(graph: Graph) -> None:
    """Moves a step's last selection up through the fused ops that nothing else needs."""
    selection = logits_selection(graph)
    if selection is None:
        return
    indices = selection.args[2]
    tail = _tail_of(selection, _is_row_wise_in_a_mixture)
    if not any(m.calls(node, ops.expert_matmul) for node in tail):  # only experts are worth the further selections
        tail = _tail_of(selection, _is_row_wise)
    selected = {node: node for node in tail}

    def keep_rows(result: Tensor | Sequence[Tensor]) -> Tensor | list[Tensor]:
        if isinstance(result, Tensor):
            return result.index_select(0, m.value(indices))
        return [part.index_select(0, m.value(indices)) for part in result]

    def rows_of(source: Node) -> Node:
        if source not in selected:
            selected[source] = insert(node, "index_select", (source, 0, indices), keep_rows(m.value(source)))
        return selected[source]

    for node in sorted(tail - {selection}):
        node.meta["example_value"] = keep_rows(m.value(node))
        if node.target in ops.BY_TARGET:
            call = m.call(node)
            names = ops.OPS[call.op].row_wise
            node.args = call.replace(**{name: map_arg(getattr(call, name), rows_of) for name in names})
        elif m.name_of(node) in _RESHAPES:
            node.args = rows_of(node.all_input_nodes[0]), -1, *m.value(node).shape[1:]
        else:
            node.args = map_arg(node.args, rows_of)
    if isinstance(source := selection.args[0], Node) and source in tail:
        replace(selection, source)


def _tail_of(selection: Node, is_row_wise: Callable[[Node], bool]) -> set[Node]:
    """`is_row_wise` is asked last. Of the head, it would add a guard on the number of logits."""
    tail = {selection}
    for node in reversed(selection.graph.nodes):
        parts = [user for user in node.users if user.target is operator.getitem and not m.is_tensor(node)]
        if all(tail.issuperset(result.users) for result in parts or [node]) and is_row_wise(node):
            tail |= {node, *parts}
    return tail


def _is_row_wise_in_a_mixture(node: Node) -> bool:
    """A mixture also has a router, and torch's functions between our ops."""
    if not node.users or node.kwargs:
        return False
    if node.target in ops.BY_TARGET:
        return _is_row_wise(node) or (m.calls(node, ops.norm_linears) and m.invariant_rows(node) == ANY_ROWS)
    name, sources = m.name_of(node), node.all_input_nodes
    if name in _RESHAPES and node.op == "call_method":
        return _keeps_rows(node, sources[0]) and all(isinstance(size, int) for size in m.value(node).shape[1:])
    adds_a_dim = name == "getitem" and node.args[1] == (slice(None), None)
    is_by_element = name in ("add", "mul") or m.is_cast(node)
    if is_by_element and not all(m.is_tensor(x) and m.value(x).ndim == m.value(node).ndim for x in sources):
        return False
    return (adds_a_dim or is_by_element) and all(_keeps_rows(node, source) for source in sources)


def _keeps_rows(node: Node, source: Node) -> bool:
    """Sizes are compared by their symbols, which asks for no guard."""
    if not (m.is_tensor(node) and m.is_tensor(source) and m.value(node).ndim and m.value(source).ndim):
        return False
    return str(m.value(node).shape[0]) == str(m.value(source).shape[0])


def _is_row_wise(node: Node) -> bool:
    """An unquantised layer's kernel depends on its rows, so that a second count of them would need more graphs."""
    op = ops.BY_TARGET.get(node.target)
    if op is None or not op.row_wise or node.kwargs:
        return False
    return bool(node.users) and DENSE not in node.args and m.value(node.args[0]).ndim > 1
