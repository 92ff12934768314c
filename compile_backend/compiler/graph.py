"""A traced graph, called without Dynamo: its arguments are found by name."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from accelerate_awq.compiler.backend import Compiled
from accelerate_awq.compiler.passes.chains import HeldTensors
from accelerate_awq.custom_ops import torch_compat

Input = str | Sequence[str | int] | Tensor  # a tensor's name, that and a dimension for its size, or a nameless tensor


@dataclass(frozen=True)
class Graph:
    compiled: Compiled
    inputs: Sequence[Input]
    varying: Sequence[str]  # the tensors that `guards` speaks of
    guards: str

    @property
    def is_named(self) -> bool:
        return not any(isinstance(item, Tensor) for item in self.inputs)

    def takes(self, tensors: Mapping[str, Tensor]) -> bool:
        return torch_compat.size_guards_hold(self.guards, [tensors[name] for name in self.varying])

    def bind(self, tensors: Mapping[str, Tensor], is_direct: bool) -> partial[Sequence[Tensor]]:
        def other(item: Input) -> Tensor | int:
            return item if isinstance(item, Tensor) else tensors[str(item[0])].shape[int(item[1])]

        inputs: list[object] = [tensors[item] if type(item) is str else other(item) for item in self.inputs]
        if (places := self.compiled.arguments) is not None:
            inputs = [
                inputs[place] if isinstance(place, int) else HeldTensors([inputs[at] for at in place])
                for place in places
            ]
        return partial(self.compiled.direct if is_direct else self.compiled.run, *inputs)
