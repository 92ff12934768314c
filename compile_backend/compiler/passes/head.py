"""Ending a step's graph at the hidden states, so that the engine can choose the form of the output head."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor
from torch.fx import Graph, Node

from accelerate_awq.compiler.passes import matching as m
from accelerate_awq.compiler.passes.rewriting import erase
from accelerate_awq.custom_ops import ops
from accelerate_awq.custom_ops.weights.layouts import DENSE


class HeadInputs(NamedTuple):
    """The hidden states, the RMS norm that they still need if there is one, and the head's layer."""

    hidden: Tensor
    norm_weight: Tensor | None
    eps: float
    offset: float
    weight: Tensor
    bias: Tensor | None


class HeadSpec(NamedTuple):
    """What a graph's results do not say about the head that was cut off."""

    has_norm: bool
    eps: float
    offset: float
    has_bias: bool

    def inputs(self, results: Sequence[Tensor]) -> HeadInputs:
        norm_weight = results[2] if self.has_norm else None
        bias = results[-1] if self.has_bias else None
        return HeadInputs(results[0], norm_weight, self.eps, self.offset, results[1], bias)


def cut_off_head(graph: Graph) -> HeadSpec | None:
    """Let the graph return what its head reads. None, with no change, if the head has only one form."""
    head = _find_head(graph)
    if head is None:
        return None
    call = m.call(head)
    [weight] = call.weights
    [bias] = call.biases
    [logits] = graph.output_node().all_input_nodes
    graph.output_node().args = (tuple(x for x in (call.x, weight, call.norm_weight, bias) if x is not None),)
    erase(logits)
    return HeadSpec(call.norm_weight is not None, call.eps, call.offset, bias is not None)


def _find_head(graph: Graph) -> Node | None:
    """The unquantised layer whose result the graph returns as it is. Scaled or capped logits do not count."""
    results = graph.output_node().all_input_nodes
    logits = m.private_source(results[0]) if len(results) == 1 else None
    if logits is None or m.name_of(logits) != "getitem":
        return None
    head = logits.args[0]
    if not isinstance(head, Node) or not m.calls(head, ops.norm_linears) or len(head.users) != 1:
        return None
    return head if m.call(head).layout == DENSE and len(m.call(head).weights) == 1 else None
