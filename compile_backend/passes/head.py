"""The output head, where it is the last thing that a graph computes."""

from collections.abc import Callable
from typing import Any, cast

from torch import Tensor
from torch.fx import Graph, Node

from accelerate_awq.custom_ops import ops
from accelerate_awq.custom_ops.layouts import DENSE
from accelerate_awq.passes import matching as m
from accelerate_awq.passes.norm import is_plain_norm
from accelerate_awq.passes.rewriting import can_fuse, insert, needs_gradient, replace


def select_before_norm(graph: Graph) -> None:
    """A step picks the rows that need logits after the last norm. Before it, the norm can join the head."""
    for node in graph.find_nodes(op="call_method", target="index_select"):
        if node.kwargs or node.args[1] != 0 or (norm := m.private_source(node.args[0])) is None:
            continue
        if is_plain_norm(norm) and m.value(norm).ndim > 1 and not needs_gradient(node):
            call, indices = m.call(norm), node.args[2]
            if can_fuse([node], (*call.args, indices), node):
                rows = insert(node, "index_select", (call.x, 0, indices), m.value(node))
                replace(node, insert(node, ops.rms_norm, call.replace(x=rows), m.value(node)))


def find_head(graph: Graph) -> Node | None:
    """The unquantised layer whose result the graph returns as it is. Scaled or capped logits do not count."""
    results = graph.output_node().all_input_nodes
    logits = m.private_source(results[0]) if len(results) == 1 else None
    head = logits.args[0] if logits is not None and m.name_of(logits) == "getitem" else None
    if isinstance(head, Node) and m.calls(head, ops.norm_linears) and len(head.users) == 1:
        return head if m.call(head).layout == DENSE else None
    return None


def make_replaceable(head: Node) -> None:
    """Give the graph an optional last argument: a function to call in the place of `head`."""
    with head.graph.inserting_after(max(head.graph.find_nodes(op="placeholder"))):
        stand_in = head.graph.placeholder("head", default_value=None)
    head.target, head.args = call_head, (stand_in, *head.args)


def call_head(stand_in: Callable[..., list[Tensor]] | None, *args: Any) -> list[Tensor]:
    return stand_in(*args) if stand_in else cast(list[Tensor], ops.dispatch("norm_linears", *args))
