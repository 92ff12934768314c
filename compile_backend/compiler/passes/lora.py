"""LoRA: `layer(x) + x @ A.T @ B.T * scaling`. The update gets an op of its own, so the layer fuses as without it."""

import operator
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from torch.fx import Graph, Node

from accelerate_awq.compiler.passes import matching as m
from accelerate_awq.compiler.passes.norm import is_plain_norm
from accelerate_awq.compiler.passes.projections import activation_of, linear_of
from accelerate_awq.compiler.passes.rewriting import can_fuse, fuse_many, insert, needs_gradient, replace_many
from accelerate_awq.custom_ops import ops
from accelerate_awq.custom_ops.device_registry import FLOAT_TYPES
from accelerate_awq.custom_ops.ops.arguments import OpCall

_MAX_RANK = 256  # beyond it, two plain matrix products are the better kernel


def fuse_lora(graph: Graph) -> None:
    """Where PEFT's own layers were traced. Ours, which take an adapter for each row, call the op themselves."""
    for node in graph.nodes:
        for base, update in m.operands(node, "add"):
            if not (found := _update(update)) or not m.is_tensor(base):
                continue
            (x, a, b, scaling), result = found, node
            if m.value(node).dtype != m.value(base).dtype and m.is_cast(m.only_user(node)):
                result = next(iter(node.users))
            fits = m.same_shape(m.value(base).shape, m.value(update).shape) and m.value(x).dtype == m.value(base).dtype
            if fits and m.alike(m.value(result), m.value(base)) and not needs_gradient(result):
                arguments = x, None, 0.0, 0.0, [base], [a], [b], [scaling], None, None
                fuse_many([result], ops.add_lora, arguments, at=result)
            break


def fuse_lora_norms(graph: Graph) -> None:
    """Each update takes a copy of the norm before it, which leaves that norm to the layers alone."""
    for node in graph.nodes:
        call = _single(node)
        if call is None or call.norm_weight is not None or not is_plain_norm(norm := m.source(call.x)):
            continue
        own = m.call(norm)
        arguments = call.replace(x=own.x, norm_weight=own.weight, eps=own.eps, offset=own.offset)
        if can_fuse([node], arguments, node, writes=[norm]):  # nothing may have changed the norm's input since
            replace_many([node], ops.add_lora, arguments, at=node)


def add_residuals_before_lora(graph: Graph) -> None:
    """There the layer's own kernel can add them."""
    for node in graph.nodes:
        for branch, residual in m.operands(node, "add"):
            call = _single(m.private_source(branch))
            if call is None or not linear_of(m.private_source(base := call.bases[0])) or not m.is_tensor(residual):
                continue
            fits = m.alike(m.value(base), m.value(residual)) and not needs_gradient(node)
            if fits and can_fuse([node], (*call.args, residual), node):
                total = insert(node, operator.add, (base, residual), m.value(node))
                replace_many([node], ops.add_lora, call.replace(bases=[total]), at=node)
                break


def fuse_lora_gates(graph: Graph) -> None:
    for node in graph.nodes:
        for activated, up in m.operands(node, "mul"):
            if activation := activation_of(activated):
                first, second = (_single(m.private_source(each)) for each in (activated.args[0], up))
                if first and second and _kind(first) == _kind(second) and m.alike(m.value(activated), m.value(up)):
                    fuse_many([node], ops.add_lora, _joined([first, second], activation), at=node)
                    break


def fuse_lora_shared_inputs(graph: Graph) -> None:
    groups = defaultdict(list)
    for node in graph.nodes:
        if call := _single(node):
            groups[_kind(call)].append(node)
    for nodes in groups.values():
        calls = list(filter(None, map(_single, nodes)))  # afresh, as another group may be their input
        if len(calls) > 1:
            fuse_many(nodes, ops.add_lora, _joined(calls, None), at=nodes[0])


def _update(node: Any) -> tuple[Node, Node, Node, float] | None:
    """`(x, A, B, scaling)`"""
    for product, scaling in m.operands(node, "mul"):
        up = linear_of(m.uncast(product)) if isinstance(scaling, int | float) else None
        down = linear_of(m.source(up.x)) if up else None
        if up and down and all(layer.scales is None and layer.bias is None for layer in (up, down)):
            x = m.uncast(down.x, m.value(down.x).dtype)
            is_low = down.width <= _MAX_RANK and {m.value(x).dtype, m.value(up.weight).dtype} <= {*FLOAT_TYPES}
            return (x, down.weight, up.weight, float(scaling)) if is_low else None
    return None


def _single(node: Any) -> OpCall | None:
    """The `add_lora` of one layer whose result `node` is."""
    if m.name_of(node) != "getitem" or not m.calls(node.args[0], ops.add_lora):
        return None
    call = m.call(node.args[0])
    return call if len(call.bases) == 1 else None


def _kind(call: OpCall) -> tuple[Any, ...]:
    """What updates must have in common to share an op."""
    weight = m.value(call.lora_a[0])
    return call.x, call.norm_weight, call.eps, call.offset, weight.shape[-2], weight.dtype, call.adapter_ids


def _joined(calls: Sequence[OpCall], activation: str | None) -> tuple[Any, ...]:
    lists = {name: [getattr(call, name)[0] for call in calls] for name in ("bases", "lora_a", "lora_b", "scalings")}
    return calls[0].replace(**lists, activation=activation)
