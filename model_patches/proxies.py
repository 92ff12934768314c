"""Modules that share a model's weights and differ in a few attributes. The user's model is not touched."""

from collections.abc import Callable, Mapping
from types import MethodType
from typing import TypeVar, cast

from torch import nn

from accelerate_awq.custom_ops.torch_compat import CHILDREN

Module = TypeVar("Module", bound=nn.Module)


def shallow_copy(module: Module, attributes: Mapping[str, object] | None = None) -> Module:
    """Another module object with the same children, tensors and hooks, but for these `attributes`."""
    attributes = dict(attributes or {})
    twin: Module = object.__new__(cast(type, attributes.pop("__class__", type(module))))
    for name, value in vars(module).items():
        is_own_method = isinstance(value, MethodType) and value.__self__ is module
        vars(twin)[name] = MethodType(value.__func__, twin) if is_own_method else value
    vars(twin).update(attributes)
    return twin


def with_changes(module: Module, changes: Callable[[nn.Module], Mapping[str, object]]) -> Module:
    """A tree in which each module has the attributes that `changes` gives it. Unchanged branches are shared."""
    own = getattr(module, CHILDREN)
    children = {name: child if child is None else with_changes(child, changes) for name, child in own.items()}
    if not (attributes := changes(module)) and children == own:
        return module
    return shallow_copy(module, {**attributes, CHILDREN: children})


def with_child(module: Module, path: str, child: nn.Module) -> Module:
    """A tree that has `child` at `path`."""
    name, _, rest = path.partition(".")
    children = getattr(module, CHILDREN)
    return shallow_copy(
        module, {CHILDREN: children | {name: with_child(children[name], rest, child) if rest else child}}
    )
