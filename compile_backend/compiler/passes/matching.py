"""Reading Dynamo's graph: what a node computes, whichever way the model's author spelled it."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from accelerate_awq.custom_ops import ops, torch_compat
from accelerate_awq.custom_ops.devices import device_for
from accelerate_awq.custom_ops.ops.arguments import OpCall

_CASTS = ("to", "float", "type_as", "half", "bfloat16")


def name_of(node: Any) -> str:
    """ "mul" for `a * b`, `a.mul(b)` and `torch.mul(a, b)` alike; "" for anything that is not torch's or Python's."""
    if not isinstance(node, Node):
        return ""
    if node.op == "call_method":
        return str(node.target)
    package = (getattr(node.target, "__module__", None) or "").partition(".")[0]
    is_known = node.op == "call_function" and package in ("torch", "operator", torch_compat.OPERATOR_MODULE)
    return getattr(node.target, "__name__", "") if is_known else ""


def calls(node: Any, op: Any) -> bool:
    return isinstance(node, Node) and node.op == "call_function" and node.target is op


def call(node: Node) -> OpCall:
    """The arguments of one of our ops, by name."""
    return OpCall(ops.BY_TARGET[node.target].name, node.args)


def value(node: Any) -> Any:
    """The fake tensor or symbolic number that a node gives. Constants stand for themselves."""
    return node.meta.get("example_value") if isinstance(node, Node) else node


def has_kernel(op: str, arguments: Sequence[Any]) -> bool:
    """Whether the device would take one of our ops with these nodes and constants."""
    values: Any = map_arg(tuple(arguments), value)
    return ops.OPS[op].kernel_for(values) is not None


def invariant_rows(node: Node) -> int:
    """Among up to how many rows the device's kernel for this call of our op gives each the same bits."""
    args: Any = map_arg(node.args, value)
    kernel = device_for(args[0].device).kernels.by_op.get(call(node).op)
    return kernel.invariant_rows(*args) if kernel is not None and kernel.accepts(*args) else 0


def is_tensor(node: Any) -> bool:
    return isinstance(node, Node) and torch_compat.is_plain_fake(value(node))


def argument(node: Node, index: int, name: str, default: Any = None) -> Any:
    return node.args[index] if index < len(node.args) else node.kwargs.get(name, default)


def same_shape(first: Any, second: Any) -> bool:
    return len(first) == len(second) and all(bool(a == b) for a, b in zip(first, second, strict=True))


def alike(first: Tensor, second: Tensor) -> bool:
    return first.dtype == second.dtype and first.device == second.device and same_shape(first.shape, second.shape)


def is_last_dim(dim: Any, node: Node) -> bool:
    dims = list(dim) if isinstance(dim, tuple | list) else [dim]
    return dims in ([-1], [value(node).ndim - 1])


def operands(node: Any, name: str) -> Iterator[tuple[Any, Any]]:
    """Both orders of the operands, if `node` is the plain commutative operation `name`."""
    if name_of(node) == name and len(node.args) == 2 and not node.kwargs:
        yield node.args[0], node.args[1]
        yield node.args[1], node.args[0]


def is_no_op(node: Any) -> bool:
    """Whether `node` gives the values of its first argument, in the same shape and dtype."""
    name = name_of(node)
    if name == "dropout":
        return not argument(node, 2, "training", True) or argument(node, 1, "p") == 0
    if name == "getitem":
        index = node.args[1] if isinstance(node.args[1], tuple) else (node.args[1],)
        if not all(part is Ellipsis or isinstance(part, slice) for part in index):
            return False
    elif name not in (*_CASTS, "contiguous", "view", "reshape"):
        return False
    return is_tensor(node) and is_tensor(node.args[0]) and alike(value(node), value(node.args[0]))


def source(node: Any) -> Any:
    """`node`, or what lies behind it if it is a no-op."""
    while is_no_op(node):
        node = node.args[0]
    return node


def private_source(node: Any, users: int = 1) -> Node | None:
    """`source(node)`, provided that nothing else needs its result."""
    while isinstance(node, Node) and is_no_op(node) and len(node.users) <= users:
        node, users = node.args[0], 1
    return node if isinstance(node, Node) and len(node.users) <= users else None


def is_cast(node: Any) -> bool:
    if name_of(node) not in _CASTS or not (is_tensor(node) and is_tensor(node.args[0])):
        return False
    return bool(value(node).device == value(node.args[0]).device)


def uncast(node: Any, *dtypes: torch.dtype) -> Any:
    """Look behind no-ops, and casts to float32 or to one of `dtypes`."""
    while is_no_op(node) or (is_cast(node) and value(node).dtype in (torch.float32, *dtypes)):
        node = node.args[0]
    return node


def only_user(node: Node) -> Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def channels(node: Any) -> tuple[Node, int, int] | None:
    """`(x, start, stop)` if `node` is `x[..., start:stop]`."""
    if name_of(node) != "getitem" or not is_tensor(node.args[0]) or not isinstance(node.args[1], tuple):
        return None
    *leading, last = node.args[1]
    is_last = leading == [Ellipsis] or leading == [slice(None)] * (value(node.args[0]).ndim - 1)
    if not is_last or not isinstance(last, slice) or last.step not in (None, 1):
        return None
    bounds = [value(bound) for bound in (last.start, last.stop)]
    if not all(bound is None or isinstance(bound, int | torch.SymInt) for bound in bounds):
        return None
    start, stop, _ = slice(*bounds).indices(int(value(node.args[0]).shape[-1]))
    return node.args[0], start, stop
