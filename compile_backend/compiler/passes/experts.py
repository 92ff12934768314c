"""A mixture of experts: the router's choice, the gate between an expert's layers, and the sum of their results.

These save calls and trips to memory, and no arithmetic. So they are fused only for a device that has a kernel for them.
"""

from typing import Any

import torch
from torch.fx import Graph, Node

from accelerate_awq.compiler.passes import matching as m
from accelerate_awq.compiler.passes.projections import activation_of, halved
from accelerate_awq.compiler.passes.rewriting import fuse, has_effects, insert, needs_gradient, replace
from accelerate_awq.custom_ops import ops


def fuse_routers(graph: Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=ops.expert_matmul):
        places = m.source(m.call(node).chosen)
        if m.name_of(places) != "getitem" or not _is_plain_topk(topk := places.args[0]):
            continue
        logits, division = _before_softmax(topk), _normalization(topk)
        arguments = (logits or topk.args[0], m.argument(topk, 1, "k"), logits is not None, division is not None)
        if m.has_kernel("top_experts", arguments) and not needs_gradient(topk.all_input_nodes[0]):
            if division is not None:
                replace(division, division.all_input_nodes[0])
            replace(topk, insert(topk, ops.top_experts, arguments, tuple(m.value(topk))))


def fuse_expert_gates(graph: Graph) -> None:
    for node in graph.nodes:
        for activated, up in m.operands(node, "mul"):
            activation = activation_of(activated)
            both = activation and halved(activated.args[0], up)
            if both and m.calls(both, ops.expert_matmul) and m.has_kernel("expert_gated", (*both.args, activation)):
                fuse(node, ops.expert_gated, (*both.args, activation))
                break


def fuse_expert_sums(graph: Graph) -> None:
    for node in graph.nodes:
        if not (m.is_cast(node) and _sums_choices(total := node.args[0])):
            continue
        for wide, shares in m.operands(total.args[0], "mul"):
            results = m.uncast(wide)
            if not (m.calls(results, ops.expert_matmul) and _adds_last_dim(shares)):
                continue
            arguments = results, shares.args[0]
            if m.value(node).dtype == m.value(results).dtype and m.has_kernel("mix_experts", arguments):
                fuse(node, ops.mix_experts, arguments)
            break


def _sums_choices(node: Any) -> bool:
    return m.name_of(node) == "sum" and node.args[1:] == (1,) and not node.kwargs


def _adds_last_dim(node: Any) -> bool:
    return m.name_of(node) == "getitem" and node.args[1] == (Ellipsis, None) and m.value(node).ndim == 3


def _is_plain_topk(node: Any) -> bool:
    if m.name_of(node) != "topk" or not node.args or not m.is_tensor(node.args[0]):
        return False
    is_largest = m.is_last_dim(m.argument(node, 2, "dim", -1), node.args[0]) and m.argument(node, 3, "largest", True)
    is_unpacked = all(m.name_of(user) == "getitem" for user in node.users)
    return bool(is_largest and is_unpacked and isinstance(m.argument(node, 1, "k"), int))


def _normalization(topk: Node) -> Node | None:
    """The division of the chosen scores by their sum, if that is all that they are used for."""
    picks = [user for user in topk.users if user.args[1] == 0]
    if len(picks) != 1 or len(picks[0].users) != 2:
        return None
    scores, (total, division) = picks[0], sorted(picks[0].users)
    if m.name_of(total) != "sum" or m.name_of(division) not in ("truediv", "itruediv") or len(total.users) != 1:
        return None
    is_by_token = m.is_last_dim(m.argument(total, 1, "dim"), scores) and m.argument(total, 2, "keepdim", False)
    is_plain = division.args == (scores, total) and m.alike(m.value(division), m.value(scores))
    return division if is_by_token and is_plain else None


def _before_softmax(topk: Node) -> Node | None:
    """The logits, if `topk` chooses among a float32 softmax of them that nothing else needs."""
    softmax = m.private_source(topk.args[0])
    if softmax is None or m.name_of(softmax) != "softmax" or m.value(softmax).dtype != torch.float32:
        return None
    if not m.is_last_dim(m.argument(softmax, 1, "dim"), softmax):
        return None
    logits = node = m.uncast(softmax.args[0])
    while (node := node.next) is not topk:
        if has_effects(node):
            return None
    return logits
