"""An op's positional arguments, under the names in its schema."""

from collections.abc import Iterable
from typing import Any

from accelerate_awq.custom_ops.ops.registry import OPS


class OpCall:
    def __init__(self, op: str, args: Iterable[Any]) -> None:
        self.op = op
        self.args = tuple(args)
        vars(self).update(zip(OPS[op].parameters, self.args, strict=False))

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"{self.op} has no argument {name}")

    def replace(self, **changes: Any) -> tuple[Any, ...]:
        """All of the arguments in their order, with these changed."""
        arguments = dict(zip(OPS[self.op].parameters, self.args, strict=True))
        if unknown := changes.keys() - arguments.keys():
            raise TypeError(f"{self.op} has no argument {min(unknown)}")
        return tuple((arguments | changes).values())
