"""An op's positional arguments, under the names in its schema."""

import inspect
from collections.abc import Iterable
from functools import cache
from typing import Any

from accelerate_awq.custom_ops import reference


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
