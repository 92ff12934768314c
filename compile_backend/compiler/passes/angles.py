"""A rotary's `cos` and `sin` as one kernel: ours in a graph that is called directly, and elsewhere Inductor's."""

import operator
from typing import Any

import torch
from torch.fx import Graph, Node

from accelerate_awq.compiler.passes import matching as m
from accelerate_awq.compiler.passes.rewriting import can_fuse, insert, needs_gradient, replace
from accelerate_awq.custom_ops import ops


def broadcast_outer_products(graph: Graph) -> None:
    """Some rotaries get their angles from a matmul of a column and a row, which Inductor cannot fuse."""
    for node in graph.nodes:
        if m.name_of(node) == "matmul" and not node.kwargs and all(map(m.is_tensor, (node, *node.args))):
            column, row, result = map(m.value, (*node.args, node))
            is_outer = min(column.ndim, row.ndim) > 1 and isinstance(column.shape[-1], int) and column.shape[-1] == 1
            if is_outer and column.dtype == row.dtype == result.dtype:
                replace(node, insert(node, "contiguous", [insert(node, operator.mul, node.args, result)], result))


def fuse_angles(graph: Graph) -> None:
    """`(cos(a) * scale, sin(a) * scale)`, cast, where `a` is `positions[..., None] * inv_freq` twice over."""
    for doubled in graph.nodes:
        if (factors := _factors(doubled)) is None or sorted(map(m.name_of, doubled.users)) != ["cos", "sin"]:
            continue
        (cos, scale), (sin, other) = map(_scaled, sorted(doubled.users, key=m.name_of))
        is_alike = scale == other and m.alike(m.value(cos), m.value(sin))
        arguments = (*factors, scale, m.value(cos).dtype)
        if not m.has_kernel("rotary_angles", arguments):
            continue
        if is_alike and can_fuse([cos, sin], factors, doubled) and not needs_gradient(cos):
            both = insert(doubled, ops.rotary_angles, arguments, [m.value(cos), m.value(sin)])
            parts = [insert(doubled, operator.getitem, (both, index), m.value(cos)) for index in range(2)]
            replace(cos, parts[0])
            replace(sin, parts[1])


def _factors(node: Any) -> tuple[Node, Node] | None:
    if m.name_of(node) != "cat" or len(halves := node.args[0]) != 2 or halves[0] is not halves[1]:
        return None
    for wide, inv_freq in m.operands(halves[0], "mul") if m.is_last_dim(m.argument(node, 1, "dim", 0), node) else ():
        column, inv_freq = m.uncast(wide), m.source(inv_freq)
        if m.name_of(column) == "getitem" and column.args[1] == (..., None) and m.is_tensor(inv_freq):
            kinds = m.value(column).dtype, m.value(wide).dtype, m.value(inv_freq).dtype, m.value(inv_freq).ndim
            return (column.args[0], inv_freq) if kinds == (torch.int64, torch.float32, torch.float32, 1) else None
    return None


def _scaled(node: Node) -> tuple[Node, float]:
    scale = 1.0
    for term, factor in m.operands(user := m.only_user(node), "mul"):
        if user is not None and term is node and isinstance(factor, float):
            node, scale = user, factor
    return (user if (user := m.only_user(node)) is not None and m.is_cast(user) else node), scale
