"""All between the Q/K/V projections and the output projection of a decode step: norms, rotary, cache, attention."""

from typing import Any

import torch
from torch.fx import Graph, Node

from accelerate_awq.custom_ops import ops
from accelerate_awq.passes import matching as m
from accelerate_awq.passes.norm import is_plain_norm
from accelerate_awq.passes.rewriting import can_fuse, erase, insert, replace


def fuse_attention(graph: Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=ops.decode_attention):
        _fuse(node)
    for node in graph.find_nodes(op="call_function", target=ops.rotary_attention):
        if m.value(node.args[11]).dtype == torch.int32:
            _complete(node)


def _complete(paged: Node) -> None:
    """Paged attention is traced as the fused op, but without the norms and the rotary."""
    if paged.args[3:9] != (None, None, 0.0, 0.0, None, None):
        return
    query, key, value = map(_unshaped, paged.args[:3])
    query, key, before, between = _before(query, key, m.value(paged.args[9]).shape[-1])
    rest = (*before, *paged.args[9:])
    if not can_fuse([paged], (query, key, value, *rest), paged, writes=between):
        return
    result = paged
    while (user := m.only_user(result)) is not None and _keeps_order(user):
        result = user
    if result is not paged and m.same_shape(m.value(paged).shape, m.value(result).shape):
        replace(result, paged)
    old = paged.all_input_nodes
    paged.args = (*(_flattened(node, paged) for node in (query, key, value)), *rest)
    for node in old:
        if not node.users:
            erase(node)


def _before(query: Any, key: Any, width: Any) -> tuple[Node, Node, tuple[Any, ...], list[Node]]:
    """The query and key ahead of their norms and rotary, the op's arguments for those, and the rotary's node."""
    angles: tuple[Any, ...] = (None, None)
    if (rotary := _rotary_of(query, key)) is not None:
        query, key, angles = rotary.args[0], rotary.args[1], rotary.args[2:]
    query, key = _unshaped(query), _unshaped(key)
    norms: tuple[Any, ...] = (None, None, 0.0, 0.0)
    if all(_is_head_norm(norm, width) for norm in (query, key)) and query.args[2:] == key.args[2:]:
        norms = (query.args[1], key.args[1], *query.args[2:4])
        query, key = _unshaped(query.args[0]), _unshaped(key.args[0])
    return query, key, (*norms, *angles), [rotary] if rotary else []


def _fuse(attention: Node) -> None:
    query, keys, values, _, position, *_ = attention.args
    key_write, value_write = (_write_to(cache, position, attention) for cache in (keys, values))
    if key_write is None or value_write is None:
        return
    value, width = value_write.args[3], m.value(keys).shape[-1]
    query, key, before, between = _before(query, key_write.args[3], width)

    result = attention
    while (user := m.only_user(result)) is not None and _keeps_order(user):
        result = user
    sources, rest = (query, key, _unshaped(value)), (*before, *attention.args[1:])
    if not can_fuse([result], (*sources, *rest), attention, writes=(key_write, value_write, *between)):
        return
    flat_shape = (m.value(keys).shape[0], 1, -1)
    flat = [_flattened(node, attention) for node in sources]
    fused = insert(attention, ops.rotary_attention, (*flat, *rest), m.value(attention).reshape(flat_shape))
    if not m.same_shape(m.value(fused).shape, m.value(result).shape):
        result = attention
        fused = insert(attention, "unflatten", (fused, -1, (-1, int(width))), m.value(attention))
    erase(key_write)
    erase(value_write)
    replace(result, fused)


def _write_to(cache: Any, position: Any, attention: Node) -> Node | None:
    """The write of the new token at `position`, if that and `attention` are all that touch `cache`."""
    others = [user for user in cache.users if user is not attention and (m.is_tensor(user) or user.users)]
    if cache.op != "placeholder" or len(others) != 1:
        return None
    write: Node = others[0]
    is_write = m.name_of(write) == "index_copy_" and write.args[:3] == (cache, 2, position)
    return write if is_write and not write.users and write < attention else None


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
