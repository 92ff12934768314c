"""All between the Q/K/V projections and the output projection of a step: norms, rotary, cache and attention."""

from typing import Any

from torch.fx import Graph, Node

from accelerate_awq.compiler.passes import matching as m
from accelerate_awq.compiler.passes.norm import is_plain_norm
from accelerate_awq.compiler.passes.rewriting import can_fuse, erase, insert, replace
from accelerate_awq.custom_ops import ops


def fuse_attention(graph: Graph) -> None:
    """A step is traced with `paged_attention` in it, but with the norms and the rotary outside."""
    for node in graph.find_nodes(op="call_function", target=ops.paged_attention):
        call = m.call(node)
        if call.key is not None and call.query_norm is call.key_norm is call.cos is None:
            _complete(node)


def _complete(attention: Node) -> None:
    call = m.call(attention)
    query, key = _unshaped(call.query), _unshaped(call.key)
    head_dim = m.value(call.key_cache if call.key_gains is None else call.key_gains).shape[-1]
    moved_in: dict[str, object] = {}
    if (rotary := _rotary_of(query, key)) is not None:
        turned = m.call(rotary)
        query, key, moved_in = _unshaped(turned.query), _unshaped(turned.key), {"cos": turned.cos, "sin": turned.sin}
    if _is_head_norm(query, head_dim) and _is_head_norm(key, head_dim):
        first, second = m.call(query), m.call(key)
        if (first.eps, first.offset) == (second.eps, second.offset):
            moved_in |= {"query_norm": first.weight, "key_norm": second.weight}
            moved_in |= {"eps": first.eps, "offset": first.offset}
            query, key = _unshaped(first.x), _unshaped(second.x)
    sources = {"query": query, "key": key, "value": _unshaped(call.value)}
    if not can_fuse([attention], call.replace(**sources, **moved_in), attention, writes=[rotary] if rotary else []):
        return
    result = attention
    while (user := m.only_user(result)) is not None and _keeps_order(user):
        result = user
    if result is not attention and m.same_shape(m.value(attention).shape, m.value(result).shape):
        replace(result, attention)
    old = attention.all_input_nodes
    attention.args = call.replace(**{name: _flattened(node, attention) for name, node in sources.items()}, **moved_in)
    for node in old:
        if not node.users:
            erase(node)


def _rotary_of(query: Any, key: Any) -> Node | None:
    query, key = m.private_source(query), m.private_source(key)
    if m.name_of(query) != "getitem" or m.name_of(key) != "getitem":
        return None
    rotary: Node = query.args[0]
    return rotary if m.calls(rotary, ops.rotary) and (query.args, key.args) == ((rotary, 0), (rotary, 1)) else None


def _is_head_norm(node: Node, width: Any) -> bool:
    return is_plain_norm(node) and len(node.users) == 1 and bool(m.value(node).shape[-1] == width)


def _keeps_order(node: Node) -> bool:
    """Whether `node` leaves the elements of each row of the batch in the order in which they were."""
    if not (m.is_tensor(node) and node.args and m.is_tensor(node.args[0])):
        return False
    before, after = m.value(node.args[0]), m.value(node)
    if m.name_of(node) == "transpose":
        return node.args[1:] in ((1, 2), (2, 1)) and bool(before.shape[1] == 1 or before.shape[2] == 1)
    is_reshape = m.name_of(node) in ("view", "reshape", "flatten", "unflatten") and before.dtype == after.dtype
    return m.is_no_op(node) or (is_reshape and bool(before.shape[0] == after.shape[0]))


def _unshaped(node: Any) -> Node:
    while _keeps_order(node):
        node = node.args[0]
    found: Node = node
    return found


def _flattened(node: Node, at: Node) -> Node:
    tensor = m.value(node)
    if tensor.ndim == 3 and tensor.shape[1] == 1:
        return node
    flat = tensor.reshape(tensor.shape[0], 1, -1)
    return insert(at, "reshape", (node, (-1, 1, int(flat.shape[-1]))), flat)
