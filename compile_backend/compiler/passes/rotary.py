"""Rotary embeddings of the form `x * cos + cat(-x[half:], x[:half]) * sin`, on all of a head or its first channels."""

from dataclasses import dataclass
from typing import Any

from torch.fx import Graph, Node

from accelerate_awq.compiler.passes import matching as m
from accelerate_awq.compiler.passes.rewriting import fuse_many, needs_gradient, views_to_reshapes
from accelerate_awq.custom_ops import ops


@dataclass(frozen=True)
class _Rotation:
    heads: Node
    cos: Node
    sin: Node
    result: Node


def fuse_rotary(graph: Graph) -> None:
    """A query's and a key's rotation follow each other and share their angles. They become one op."""
    waiting = None
    for found in filter(None, [_rotation(node) for node in graph.nodes]):
        query, key, waiting = waiting, found, found
        if query is None or (query.cos, query.sin) != (key.cos, key.sin) or not _agree(query.heads, key.heads):
            continue
        arguments = (query.heads, key.heads, key.cos, key.sin)
        if fuse_many([query.result, key.result], ops.rotary, arguments, at=max(query.result, key.result)):
            waiting = None
    if graph.find_nodes(op="call_function", target=ops.rotary):
        views_to_reshapes(graph)


def _agree(query: Node, key: Node) -> bool:
    first, second = m.value(query), m.value(key)
    return first.dtype == second.dtype and all(bool(first.shape[dim] == second.shape[dim]) for dim in (0, 2, 3))


def _rotation(node: Node) -> _Rotation | None:
    for straight, crossed in m.operands(node, "add"):
        for x, cos in m.operands(straight, "mul"):
            for swapped, sin in m.operands(crossed, "mul"):
                if not (m.is_tensor(x) and m.value(x).ndim == 4 and _swaps_halves(swapped, x)):
                    continue
                cos_table, sin_table = _angles(cos, x), _angles(sin, x)
                if cos_table and sin_table and m.alike(m.value(cos_table), m.value(sin_table)):
                    heads, result = _whole_head(x, node)
                    return (
                        _Rotation(heads, cos_table, sin_table, result)
                        if m.alike(m.value(heads), m.value(result))
                        else None
                    )
    return None


def _joined(node: Any) -> tuple[Any, Any] | None:
    """The two parts, if `node` joins two tensors along their last dimension."""
    if m.name_of(node) not in ("cat", "concat") or not m.is_tensor(node):
        return None
    parts = m.argument(node, 0, "tensors")
    return (parts[0], parts[1]) if len(parts) == 2 and m.is_last_dim(m.argument(node, 1, "dim", 0), node) else None


def _swaps_halves(node: Any, x: Node) -> bool:
    parts = _joined(node)
    if parts is None or m.name_of(parts[0]) != "neg":
        return False
    width = int(m.value(x).shape[-1])
    halves = (m.channels(parts[1]), m.channels(parts[0].args[0]))
    return width % 2 == 0 and halves == ((x, 0, width // 2), (x, width // 2, width))


def _angles(node: Any, x: Node) -> Node | None:
    """The table `[B or 1, T, R]` that `node` spreads over the heads of `x`."""
    if m.name_of(node) != "unsqueeze" or m.argument(node, 1, "dim") != 1 or not m.is_tensor(node.args[0]):
        return None
    table: Node = node.args[0]
    shape, (batch, _, tokens, width) = m.value(table).shape, m.value(x).shape
    fits = m.same_shape(shape, (batch, tokens, width)) or m.same_shape(shape, (1, tokens, width))
    return table if fits and not needs_gradient(table) else None


def _whole_head(x: Node, result: Node) -> tuple[Node, Node]:
    """Widen a partial rotation to the head that `x` was cut from, if the other channels are joined on again."""
    if m.is_cast(cast := m.only_user(result)) and cast and m.value(result).dtype != m.value(x).dtype:
        result = cast  # OLMo rotates by float32 angles, and rounds afterwards
    cut, user = m.channels(x), m.only_user(result)
    if cut and user and cut[1] == 0 and (parts := _joined(user)) and parts[0] is result:
        head, _, stop = cut
        if m.channels(parts[1]) == (head, stop, int(m.value(head).shape[-1])):
            return head, user
    return x, result
