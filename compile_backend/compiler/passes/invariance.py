"""Up to how many tokens a step gives each the same bits, whatever the others are.

Our kernels answer for themselves. Of torch's functions, only those that are listed here count as batch-invariant.
"""

from torch import Tensor
from torch.fx import Graph, Node

from accelerate_awq.compiler.passes import matching as m
from accelerate_awq.compiler.passes.selection import logits_selection
from accelerate_awq.custom_ops import ops
from accelerate_awq.custom_ops.device_registry import ANY_ROWS
from accelerate_awq.custom_ops.runtime.tensor_trees import tensors_in
from accelerate_awq.custom_ops.weights.layouts import DENSE

_MOVING = """
    view view_as reshape reshape_as flatten unflatten expand expand_as unsqueeze squeeze transpose permute t numpy_T
    contiguous clone detach cat concat concatenate stack chunk split unbind narrow pad repeat repeat_interleave dropout
    embedding getitem setitem index_select gather scatter scatter_ masked_fill masked_fill_ where
    tensor zeros ones full zeros_like ones_like full_like new_zeros new_ones new_full
"""
_COMPARING = "topk sort max min amax amin maximum minimum clamp clamp_ clip relu abs neg"
_ROUNDED_ONCE = "to float type type_as add add_ iadd sub isub mul mul_ imul multiply div truediv itruediv"
# These pad a loop's remainder to a whole vector.
_VECTORISED = "cos sin exp expm1 log log1p sqrt"
# These run one loop for each row.
_BY_ROW = "layer_norm softmax"
_INVARIANT = frozenset(f"{_MOVING} {_COMPARING} {_ROUNDED_ONCE} {_VECTORISED} {_BY_ROW}".split())
_EXTRA_ARITHMETIC = {"alpha", "rounding_mode", "reduce"}  # arguments


def invariant_rows(graph: Graph) -> int:
    """An unquantised output head does not count: its rows are those that need logits, and the engine limits them."""
    selection = logits_selection(graph)
    limit = ANY_ROWS
    for node in graph.nodes:
        is_head = selection is not None and selection < node and DENSE in node.args
        if node.op.startswith("call") and not is_head:
            limit = min(limit, _invariant_rows(node))
    return limit


def torch_arithmetic(graph: Graph) -> int:
    """How many of torch's functions compute floating-point values, and do not only move them."""
    theirs = [node for node in graph.nodes if m.name_of(node) and node.target not in ops.BY_TARGET]
    computing = [node for node in theirs if m.name_of(node) not in _MOVING.split() and not m.is_no_op(node)]
    return sum(any(map(Tensor.is_floating_point, tensors_in(m.value(node)))) for node in computing)


def _invariant_rows(node: Node) -> int:
    if node.target in ops.BY_TARGET:
        return m.invariant_rows(node)
    return ANY_ROWS if _is_invariant(node) else 0


def _is_invariant(node: Node) -> bool:
    results = tensors_in(m.value(node))
    if any(map(Tensor.is_complex, results)):
        return False
    if not any(map(Tensor.is_floating_point, results)):
        return True
    if m.name_of(node) == "softmax" and not m.is_last_dim(m.argument(node, 1, "dim"), node):
        return False
    return m.name_of(node) in _INVARIANT and _EXTRA_ARITHMETIC.isdisjoint(node.kwargs)
