"""An op's positional arguments, under the names in its schema."""

import inspect
from collections.abc import Callable, Iterable
from functools import cache
from operator import itemgetter
from typing import Any, TypeVar

from accelerate_awq.custom_ops import reference

Result = TypeVar("Result")


@cache
def _names(op: str) -> tuple[str, ...]:
    return tuple(inspect.signature(getattr(reference, op)).parameters)


class Call:
    def __init__(self, op: str, args: Iterable[Any]) -> None:
        self.op, self.args = op, tuple(args)
        vars(self).update(zip(_names(op), self.args, strict=False))

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"{self.op} has no argument {name}")

    def replace(self, **changes: Any) -> tuple[Any, ...]:
        return positional(self.op, **dict(zip(_names(self.op), self.args, strict=True)) | changes)


def positional(op: str, **arguments: Any) -> tuple[Any, ...]:
    """All of an op's arguments, in the order in which it takes them."""
    return inspect.signature(getattr(reference, op)).bind(**arguments).args


def by_name(op: str, function: Callable[..., Result]) -> Callable[..., Result]:
    """`function` for all of an op's arguments, given those that its parameters name. A `Call` would cost far more."""
    places = [_names(op).index(name) for name in inspect.signature(function).parameters]
    pick = itemgetter(*places)
    return (lambda *args: function(*pick(args))) if len(places) > 1 else lambda *args: function(pick(args))
