"""Linear layers, 4-bit or dense, with their neighbours: the norm before, and the gate or the residual after."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch.fx import Graph, Node

from accelerate_awq.compiler.passes import matching as m
from accelerate_awq.compiler.passes.norm import is_plain_norm
from accelerate_awq.compiler.passes.rewriting import fuse, fuse_many, needs_gradient
from accelerate_awq.custom_ops import ops
from accelerate_awq.custom_ops.ops.arguments import OpCall
from accelerate_awq.custom_ops.weights.layouts import DENSE


@dataclass(frozen=True)
class Linear:
    node: Node
    x: Node
    weight: Node
    scales: Node | None
    zeros: Node | None
    bias: Node | None
    layout: str
    group_size: int
    width: int

    @property
    def kind(self) -> tuple[Any, ...]:
        """What layers must have in common to share an op."""
        return m.source(self.x), self.layout, self.group_size


def fuse_gates(graph: Graph) -> None:
    for node in graph.nodes:
        for activated, up in m.operands(node, "mul"):
            activation = activation_of(activated)
            layers = activation and _gate_and_up(activated.args[0], up)
            if layers:
                fuse(node, ops.norm_gated, (*_arguments(layers), activation))
                break


def fuse_residuals(graph: Graph) -> None:
    for node in graph.nodes:
        for branch, residual in m.operands(node, "add"):
            layer = linear_of(m.private_source(branch))
            if layer and m.is_tensor(residual) and m.alike(m.value(layer.node), m.value(residual)):
                tensors = (layer.weight, layer.scales, layer.zeros, layer.bias)
                sizes = (layer.layout, layer.group_size, layer.width)
                fuse(node, ops.linear_residual, (layer.x, residual, *tensors, *sizes))
                break


def fuse_shared_inputs(graph: Graph) -> None:
    """Q, K and V become one op, and so does the output head with the last norm."""
    groups = defaultdict(list)
    for layer in filter(None, map(linear_of, graph.nodes)):
        groups[layer.kind].append(layer.node)
    for nodes in groups.values():
        layers = list(filter(None, map(linear_of, nodes)))  # afresh: fusing another group may have changed the input
        call = OpCall("norm_linears", _arguments(layers))
        gains_nothing = len(layers) == 1 and call.norm_weight is None and call.layout != DENSE
        if not gains_nothing and not any(map(needs_gradient, nodes)):
            fuse_many(nodes, ops.norm_linears, call.args, at=nodes[0])


def fuse_alone(layer: Linear) -> None:
    """For a layer that could not join the others on its input, and only where that gives it a kernel."""
    arguments = _arguments([layer])
    if m.has_kernel("norm_linears", arguments) and not needs_gradient(layer.node):
        fuse_many([layer.node], ops.norm_linears, arguments, at=layer.node)


def linear_of(node: Any) -> Linear | None:
    if m.calls(node, ops.awq_matmul):
        layer = Linear(node, *node.args)
        return layer if isinstance(layer.group_size, int) and isinstance(layer.width, int) else None
    if m.name_of(node) != "linear":
        return None
    x, weight, bias = (m.argument(node, index, name) for index, name in enumerate(("input", "weight", "bias")))
    tensors = [node, x, weight] if bias is None else [node, x, weight, bias]
    if not all(map(m.is_tensor, tensors)) or len({m.value(tensor).dtype for tensor in tensors}) > 1:
        return None
    shape = m.value(weight).shape
    if len(shape) != 2 or not isinstance(shape[0], int) or (bias is not None and m.value(bias).shape != shape[:1]):
        return None
    return Linear(node, x, weight, None, None, bias, DENSE, 0, shape[0])


def _arguments(layers: Sequence[Linear]) -> tuple[Any, ...]:
    """The arguments of `norm_linears`. The norm before the layers moves in if only they use it."""
    first = layers[0]
    norm = m.private_source(first.x, users=len(layers))
    if norm is not None and is_plain_norm(norm) and all(layer.x is first.x for layer in layers):
        call = m.call(norm)
        start = (call.x, call.weight, call.eps, call.offset)
    else:
        start = (first.x, None, 0.0, 0.0)
    packed = [] if first.layout == DENSE else layers
    return (
        *start,
        [layer.weight for layer in layers],
        [layer.scales for layer in packed],
        [layer.zeros for layer in packed],
        [layer.bias for layer in layers],
        first.layout,
        first.group_size,
        [layer.width for layer in layers],
    )


def activation_of(node: Any) -> str | None:
    name = m.name_of(node)
    if name not in ("silu", "gelu") or len(node.users) != 1:
        return None
    return "gelu_tanh" if name == "gelu" and m.argument(node, 1, "approximate") == "tanh" else name


def _gate_and_up(gate: Any, up: Any) -> list[Linear] | None:
    """Two layers on one input, or the one layer of which `gate` is the first half and `up` the second."""
    if (first := linear_of(m.private_source(gate))) and (second := linear_of(m.private_source(up))):
        return [first, second] if first.kind == second.kind and first.width == second.width else None
    both = linear_of(halved(gate, up))
    return None if both is None else [both]


def halved(gate: Any, up: Any) -> Node | None:
    """The tensor of whose channels `gate` is the first half and `up` the second, if nothing else needs it."""
    gate, up = m.private_source(gate), m.private_source(up)
    if m.name_of(gate) != "getitem" or m.name_of(up) != "getitem":
        return None
    chunk = gate.args[0]
    if m.name_of(chunk) != "chunk" or (gate.args, up.args) != ((chunk, 0), (chunk, 1)) or len(chunk.users) != 2:
        return None
    both = m.private_source(chunk.args[0])
    if both is None or m.argument(chunk, 1, "chunks") != 2 or not m.is_last_dim(m.argument(chunk, 2, "dim", 0), both):
        return None
    return both if m.alike(m.value(gate), m.value(up)) else None
