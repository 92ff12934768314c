"""A step needs logits for few of a prompt's tokens. After the last attention, the others need not be computed."""

import operator

from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from accelerate_awq.compiler.passes import matching as m
from accelerate_awq.compiler.passes.norm import is_plain_norm
from accelerate_awq.compiler.passes.rewriting import can_fuse, insert, needs_gradient, replace
from accelerate_awq.custom_ops import ops
from accelerate_awq.custom_ops.weights.layouts import DENSE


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
    tail = {selection}
    for node in reversed(graph.nodes):
        if _is_row_wise(node):
            parts = [user for user in node.users if user.target is operator.getitem and not m.is_tensor(node)]
            if all(tail.issuperset(result.users) for result in parts or [node]):
                tail |= {node, *parts}
    selected = {node: node for node in tail}

    def keep_rows(result: Tensor | list[Tensor]) -> Tensor | list[Tensor]:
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
    if isinstance(source := selection.args[0], Node) and source in tail:
        replace(selection, source)


def _is_row_wise(node: Node) -> bool:
    """An unquantised layer's kernel depends on its rows, so that a second count of them would need more graphs."""
    op = ops.BY_TARGET.get(node.target)
    if op is None or not op.row_wise or node.kwargs:
        return False
    return bool(node.users) and DENSE not in node.args and m.value(node.args[0]).ndim > 1
