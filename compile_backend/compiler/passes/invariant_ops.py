"""torch's functions whose bits depend on the size of the batch give way to our ops, where the device has kernels."""

from typing import Any

from torch.fx import Graph, Node

from accelerate_awq.compiler.passes import matching as m
from accelerate_awq.compiler.passes.projections import fuse_alone, linear_of
from accelerate_awq.compiler.passes.rewriting import fuse, views_to_reshapes
from accelerate_awq.custom_ops import ops
from accelerate_awq.custom_ops.weights.layouts import DENSE

_POINTWISE = ("silu", "sigmoid", "tanh", "rsqrt", "square")
_POWERS = {2: "square", 3: "cube", -0.5: "rsqrt"}


def use_invariant_ops(graph: Graph) -> None:
    """For a graph that is called directly, after fusion: these ops would hide their arithmetic from Inductor."""
    for node in graph.nodes:
        if (layer := linear_of(node)) is not None and layer.layout == DENSE:
            fuse_alone(layer)
        elif _keeps_dtype(node) and (function := _pointwise_function(node)):
            _replace_with(node, "pointwise", (node.args[0], function))
        elif _keeps_dtype(node) and (dim := _summed_dim(node)) is not None:
            keepdim, is_mean = m.argument(node, 2, "keepdim", False), m.name_of(node) == "mean"
            _replace_with(node, "ordered_sum", (node.args[0], dim, keepdim, is_mean))
    if graph.find_nodes(op="call_function", target=ops.pointwise):
        views_to_reshapes(graph)


def _replace_with(node: Node, op: str, arguments: tuple[Any, ...]) -> None:
    if m.has_kernel(op, arguments):
        fuse(node, ops.OPS[op].target, arguments)


def _keeps_dtype(node: Node) -> bool:
    if not (node.args and m.is_tensor(node) and m.is_tensor(node.args[0])):
        return False
    return bool(m.value(node).dtype == m.value(node.args[0]).dtype)


def _pointwise_function(node: Node) -> str | None:
    name = m.name_of(node)
    if name == "gelu":
        return "gelu_tanh" if m.argument(node, 1, "approximate") == "tanh" else "gelu"
    if name == "pow":
        return _POWERS.get(m.argument(node, 1, "exponent"))
    if name == "softplus":
        is_plain = m.argument(node, 1, "beta", 1) == 1 and m.argument(node, 2, "threshold", 20) == 20
        return name if is_plain else None
    return name if name in _POINTWISE else None


def _summed_dim(node: Node) -> int | None:
    """The dimension of a sum or mean, if it has only one and that is not the tokens'."""
    if m.name_of(node) not in ("sum", "mean") or not node.kwargs.keys() <= {"dim", "keepdim"}:
        return None
    dim = m.argument(node, 1, "dim")
    if isinstance(dim, tuple | list) and len(dim) == 1:
        dim = dim[0]
    shape = m.value(node.args[0]).shape
    return dim if isinstance(dim, int) and shape and isinstance(shape[dim], int) else None
