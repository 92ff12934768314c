"""Up to how many tokens a step gives each the same bits, whatever the others are."""

import math

from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from accelerate_awq.compiler.passes import matching as m
from accelerate_awq.compiler.passes.selection import selections
from accelerate_awq.custom_ops import ops
from accelerate_awq.custom_ops.device_registry import ANY_ROWS
from accelerate_awq.custom_ops.devices import device_for

# These move values, or round each once.
_EXACT = {"embedding", "getitem", "index_select", "cat", "stack", "chunk", "split", "repeat_interleave", "clone"}
_EXACT |= {"view", "reshape", "flatten", "unflatten", "expand", "unsqueeze", "squeeze", "transpose", "contiguous"}
_EXACT |= {"to", "float", "type_as", "dropout", "neg", "add", "sub", "mul", "cos", "sin"}
_EXACT |= {"imul", "iadd", "clamp", "new_ones"}
# These round a vector and a loop's remainder differently. Whole vectors leave none, until threads split them.
_VECTORISED, _VECTOR, _UNSPLIT = {"silu", "gelu", "sigmoid", "tanh"}, 64, 16384


def invariant_rows(graph: Graph) -> int:
    attentions = graph.find_nodes(op="call_function", target=ops.paged_attention)
    if not attentions:
        return 0
    head = max(selections(graph), default=graph.output_node())
    return min(_invariant_rows(node) for node in graph.nodes if node < max(head, *attentions))


def _invariant_rows(node: Node) -> int:
    if node.target in ops.BY_TARGET:
        args = map_arg(node.args, m.value)
        kernel = device_for(m.value(node.args[0]).device).kernels.by_op.get(m.call(node).op)
        return kernel.invariant_rows(*args) if kernel is not None and kernel.accepts(*args) else 0
    if not node.op.startswith("call") or not (
        isinstance(result := m.value(node), Tensor) and result.is_floating_point()
    ):
        return ANY_ROWS
    if m.name_of(node) in _VECTORISED and isinstance(width := math.prod(result.shape[1:]), int):
        return 0 if result.shape[-1] % _VECTOR else _UNSPLIT // width
    return ANY_ROWS if m.name_of(node) in _EXACT else 0
