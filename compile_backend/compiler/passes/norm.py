"""RMS norms: `x * rsqrt(mean(x ** 2) + eps) * (weight + offset)`, with the mean taken in float32."""

from typing import Any

import torch
from torch.fx import Graph, Node

from accelerate_awq.compiler.passes import matching as m
from accelerate_awq.compiler.passes.rewriting import can_fuse, fuse, insert, needs_gradient, replace
from accelerate_awq.custom_ops import ops


def fuse_norms(graph: Graph) -> None:
    for node in graph.nodes:
        for normed, norm_weight in m.operands(node, "mul"):
            found = _unit_rms(m.uncast(normed, m.value(node).dtype) if m.is_tensor(node) else None)
            weight = found and _weight(norm_weight, m.value(found[0]))
            if not found or not weight:
                continue
            x, eps = found
            result = node if m.value(node).dtype == m.value(x).dtype else m.only_user(node)
            if result is not None and (result is node or m.is_cast(result)) and m.alike(m.value(result), m.value(x)):
                fuse(result, ops.rms_norm, (x, weight[0], eps, weight[1], None))
            break


def fuse_unweighted_norms(graph: Graph) -> None:
    """As of Gemma 4's values."""
    for node in graph.nodes:
        if not (m.is_cast(node) and (found := _unit_rms(node.args[0]))):
            continue
        (x, eps), like = found, m.value(node)
        fits = m.alike(like, m.value(x)) and isinstance(width := like.shape[-1], int)
        if fits and can_fuse([node], [x], node) and not needs_gradient(node):
            ones = insert(node, "new_ones", (x, width), like.new_ones(width))
            replace(node, insert(node, ops.rms_norm, (x, ones, eps, 0.0, None), like))


def fuse_norm_residuals(graph: Graph) -> None:
    """Gemma and OLMo norm a block's output, so there the residual joins a norm and not a linear layer."""
    for node in graph.nodes:
        for branch, residual in m.operands(node, "add"):
            norm = m.private_source(branch)
            if norm and is_plain_norm(norm) and m.is_tensor(residual) and m.alike(m.value(norm), m.value(residual)):
                fuse(node, ops.rms_norm, m.call(norm).replace(residual=residual))
                break


def is_plain_norm(node: Any) -> bool:
    return m.calls(node, ops.rms_norm) and m.call(node).residual is None


def _unit_rms(node: Any) -> tuple[Node, float] | None:
    """`(x, eps)` if `node` scales the rows of `x` to a root mean square of 1."""
    for wide, factor in m.operands(node, "mul"):
        is_rsqrt = m.name_of(factor) == "rsqrt" or _is_power(factor, -0.5)
        if not is_rsqrt or not m.is_tensor(wide) or m.value(wide).dtype != torch.float32:
            continue
        for mean, eps in m.operands(factor.args[0], "add"):
            if isinstance(eps, float) and _is_mean_square(mean, m.uncast(wide)):
                return m.uncast(wide), eps
    return None


def _is_power(node: Any, exponent: float) -> bool:
    return m.name_of(node) == "pow" and m.argument(node, 1, "exponent") == exponent


def _is_mean_square(node: Any, x: Node) -> bool:
    if m.name_of(node) != "mean" or not m.argument(node, 2, "keepdim") or "dtype" in node.kwargs:
        return False
    squares = node.args[0]
    is_square = m.name_of(squares) == "square" or _is_power(squares, 2)
    return is_square and m.uncast(squares.args[0]) is x and m.is_last_dim(m.argument(node, 1, "dim"), x)


def _weight(node: Any, x: torch.Tensor) -> tuple[Node, float] | None:
    """`(weight, offset)` if `node` is one factor for each channel of `x`."""
    offset = 0.0
    for term, constant in m.operands(node, "add"):
        if isinstance(constant, int | float):
            node, offset = term, float(constant)
    weight = m.uncast(node)
    fits = m.is_tensor(weight) and m.value(weight).is_floating_point() and m.value(weight).dtype != torch.float64
    return (weight, offset) if fits and m.same_shape(m.value(weight).shape, x.shape[-1:]) else None
