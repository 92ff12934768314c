"""The output head, where it is the last thing that a graph computes."""

from collections.abc import Callable, Sequence
from typing import Any, cast

from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from accelerate_awq.compiler.passes import matching as m
from accelerate_awq.compiler.passes.rewriting import erase
from accelerate_awq.custom_ops import ops
from accelerate_awq.custom_ops.weights.layouts import DENSE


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


def cut_off(head: Node) -> Callable[..., Sequence[Tensor]]:
    """For Inductor, whose graphs take only tensors and sizes: the graph now returns what `head` reads.

    Returns a function of the compiled graph, its arguments and perhaps a stand-in, which gives the logits.
    """
    graph, template, read = head.graph, head.args, head.all_input_nodes
    num_inputs, (logits,) = len(graph.find_nodes(op="placeholder")), graph.output_node().all_input_nodes
    graph.output_node().args = (tuple(read),)
    erase(logits)

    def with_head(body: Callable[..., Sequence[Tensor]], *args: Any) -> Sequence[Tensor]:
        tensors = dict(zip(read, body(*args[:num_inputs]), strict=True))
        arguments: Any = map_arg(template, tensors.__getitem__)
        return call_head(args[num_inputs] if len(args) > num_inputs else None, *arguments)

    return with_head


def call_head(stand_in: Callable[..., list[Tensor]] | None, *args: Any) -> list[Tensor]:
    return stand_in(*args) if stand_in else cast(list[Tensor], ops.dispatch("norm_linears", *args))
