"""Which module feeds which linear layers, so that dividing its outputs and multiplying their inputs changes nothing.

Candidates come from watching one call of the block and from the layers' shapes. Each is then tried on the weights.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

_TOLERANCE = 1e-3  # of what the block adds to its input


@dataclass(frozen=True)
class Fold:
    producer: str
    consumers: tuple[str, ...]  # every module whose weight's columns meet the producer's output
    channels: Tensor  # for each of their inputs, the producer's output that it is made of
    offset: float = 0.0  # a norm's gain is its weight plus this

    def spread(self, block: nn.Module, scales: Tensor) -> Tensor:
        """The `scales` of the consumers' inputs, for each of the producer's outputs."""
        return scales.new_ones(len(block.get_parameter(f"{self.producer}.weight"))).index_put_((self.channels,), scales)

    def producer_after(self, block: nn.Module, scales: Tensor) -> dict[str, Tensor]:
        module: Any = block.get_submodule(self.producer)
        divisors = self.spread(block, scales)
        weight = (module.weight + self.offset) / divisors.view(-1, *[1] * (module.weight.ndim - 1)) - self.offset
        bias = {} if getattr(module, "bias", None) is None else {f"{self.producer}.bias": module.bias / divisors}
        return {f"{self.producer}.weight": weight, **bias}

    def weights_after(self, block: nn.Module, scales: Tensor) -> dict[str, Tensor]:
        names = [f"{path}.weight" for path in self.consumers]
        return self.producer_after(block, scales) | {name: block.get_parameter(name) * scales for name in names}


@dataclass(frozen=True)
class Stage:
    """Layers that can be quantised from one pass through the block."""

    groups: list[list[str]]  # the layers of a group share their input; there is a group for each expert
    folds: list[Fold]
    is_routed: bool  # which tokens its layers see depends on the weights before it


def find_stages(block: nn.Module, layers: Sequence[str], run: Callable[[], Tensor], states: Tensor) -> list[Stage]:
    """`run` calls `block` on `states`. The stages are in the order of their calls."""
    inputs, outputs, expected = _watch(block, run)
    weighted = [path for path, module in block.named_modules() if isinstance(getattr(module, "weight", None), Tensor)]

    def holds(folds: list[Fold]) -> bool:
        changed: dict[str, Tensor] = {}
        for fold in folds:
            changed |= fold.weights_after(block, 2 ** torch.sin(fold.channels * 12.9898))
        kept = {name: block.get_parameter(name).data for name in changed}
        try:
            for name, weight in changed.items():
                block.get_parameter(name).data = weight
            return bool((run() - expected).norm() <= _TOLERANCE * (expected - states).norm())
        finally:
            for name, weight in kept.items():
                block.get_parameter(name).data = weight

    def norm_folds(first: str) -> Iterator[list[Fold]]:
        for norm in (path for path in outputs if _comes_from(inputs[first], outputs[path])):
            readers = {_kind(path) for path in inputs if _comes_from(inputs[path], outputs[norm])}
            consumers = tuple(path for path in weighted if _kind(path) in readers)
            channels = torch.arange(inputs[first].shape[-1], device=states.device)
            yield from ([Fold(norm, consumers, channels, offset)] for offset in (0.0, 1.0))

    def linear_folds(first: str) -> Iterator[list[Fold]]:
        parent, _, name = first.rpartition(".")
        earlier = [path for path in list(inputs)[: list(inputs).index(first)] if path.rpartition(".")[0] == parent]
        for source in reversed(earlier):
            widths = len(block.get_parameter(f"{source}.weight")), inputs[first].shape[-1]
            for channels in _channel_maps(block.get_submodule(parent), *widths):
                owners = [path.removesuffix(name) for path in layers if _kind(path) == _kind(first)]
                own_name, channels = source.rpartition(".")[2], channels.to(states.device)
                yield [Fold(owner + own_name, (owner + name,), channels) for owner in owners]

    stages, waiting = [], list(layers)
    for first in inputs:
        if first in waiting:
            sharers = {_kind(path) for path in inputs if _is_same(inputs[path], inputs[first])}
            folds = next(filter(holds, (*norm_folds(first), *linear_folds(first))), [])
            sharers |= {_kind(path) for fold in folds for path in fold.consumers}
            stages.append(_stage([path for path in waiting if _kind(path) in sharers], folds))
            waiting = [path for path in waiting if _kind(path) not in sharers]
    return stages + [Stage([[path] for path in waiting], [], True)] * bool(waiting)


def _stage(layers: list[str], folds: list[Fold]) -> Stage:
    groups = defaultdict(list)
    for path in layers:
        groups[path.rpartition(".")[0] if _kind(path) != path else ""].append(path)
    return Stage(list(groups.values()), folds, is_routed=list(groups) != [""])


def _watch(block: nn.Module, run: Callable[[], Tensor]) -> tuple[dict[str, Tensor], dict[str, Tensor], Tensor]:
    """The input of each module with a matrix, and the output of each with a gain, in the order of their calls."""
    inputs: dict[str, Tensor] = {}
    outputs: dict[str, Tensor] = {}

    def note(path: str, module: Any, args: tuple[Any, ...], output: Any) -> None:
        if module.weight.ndim == 2 and args and args[0].shape[-1] == module.weight.shape[1]:
            inputs.setdefault(path, args[0].clone())
        elif module.weight.ndim == 1 and isinstance(output, Tensor) and output.shape[-1] == len(module.weight):
            outputs.setdefault(path, output.clone())

    weighted = {path: m for path, m in block.named_modules() if isinstance(getattr(m, "weight", None), nn.Parameter)}
    hooks = [module.register_forward_hook(partial(note, path)) for path, module in weighted.items()]
    try:
        return inputs, outputs, run()
    finally:
        for hook in hooks:
            hook.remove()


def _kind(path: str) -> str:
    """The same for one layer of every expert."""
    return re.sub(r"(?<=experts\.)\d+", "*", path)


def _is_same(first: Tensor, second: Tensor) -> bool:
    return first.shape[-1] == second.shape[-1] and torch.equal(first.flatten(), second.flatten())


def _comes_from(rows: Tensor, source: Tensor) -> bool:
    width = source.shape[-1]
    return rows.shape[-1] == width and bool((source.reshape(-1, width) == rows.reshape(-1, width)[-1]).all(1).any())


def _channel_maps(parent: nn.Module, outputs: int, inputs: int) -> Iterator[Tensor]:
    """The ways in which a layer's `inputs` may each be made of one of an earlier layer's `outputs`."""
    channel = torch.arange(inputs)
    if outputs in (inputs, 2 * inputs):  # up, alone or after the gate
        yield channel + outputs - inputs
    width = getattr(parent, "head_dim", None) or getattr(parent, "head_size", None)
    if not isinstance(width, int) or inputs % width or outputs % width:
        return
    heads, made = inputs // width, outputs // width
    head, within = channel // width, channel % width
    if made < heads and heads % made == 0:  # values that several heads share
        yield head // (heads // made) * width + within
    if (shared := (made - heads) // 2) > 0 and heads % shared == 0:  # Q, K and V in one layer
        group = head // (sharing := heads // shared)
        yield (heads + shared + group) * width + within  # one after the other
        yield (group * (sharing + 2) + sharing + 1) * width + within  # in turns
