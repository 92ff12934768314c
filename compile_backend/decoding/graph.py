"""One compilation of a program, and the rule for when its compiled form may run."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor

from accelerate_awq.backend import Compiled
from accelerate_awq.custom_ops import torch_compat

MAX_RECORDINGS = 96  # torch never frees a recorded graph while a model that has one lives


@dataclass
class Ledger:
    """What a program's graphs share."""

    calls: Counter[Hashable] = field(default_factory=Counter)  # for each set of sizes and addresses
    fallbacks: dict[str, None] = field(default_factory=dict)

    @property
    def recordings(self) -> int:
        return sum(calls >= 3 for calls in self.calls.values())


class Graph:
    """On an accelerator, each new set of sizes and addresses first runs uncompiled, which tunes and checks kernels."""

    def __init__(self, compiled: Compiled, ledger: Ledger) -> None:
        self.compiled, self._ledger = compiled, ledger
        self.is_checked = False
        self.is_trusted = True

    def bind(self, args: Sequence[Any]) -> Callable[..., Sequence[Any]]:
        if not self.compiled.needs_check:
            return partial(self.compiled.run, *args)
        key, ledger = (id(self), *map(_identity, args)), self._ledger
        if self.compiled.summary.captures_graphs and key not in ledger.calls and len(ledger.calls) >= MAX_RECORDINGS:
            ledger.fallbacks[f"{MAX_RECORDINGS} graphs are recorded, so further shapes are called directly"] = None
            return partial(self.compiled.direct, *args)

        def call() -> Sequence[Any]:
            calls = ledger.calls[key]
            if calls == 0 or not self.is_trusted:
                outputs = self.compiled.direct(*args)
            elif calls < 3:
                with torch_compat.expecting_many_recordings():
                    outputs = self.compiled.run(*args)
            else:
                outputs = self.compiled.run(*args)
            ledger.calls[key] += 1
            return outputs

        return call


def _identity(arg: Any) -> int | None:
    """Dynamo wraps a Python float in a new tensor for every call, so that one's address says nothing."""
    if isinstance(arg, Tensor):
        return arg.data_ptr() if arg.ndim else None
    return arg if isinstance(arg, int) else None
