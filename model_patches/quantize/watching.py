"""Running one block to see what its layers get, and what becomes of what they give."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from accelerate_awq.model_patches.quantize.blocks import Call, Enough

Rows = dict[str, list[Tensor]]  # for each layer, its input in each window
Known = dict[str, tuple[list[Tensor], int]]  # such inputs of `closing_layers`, with what that says of them


def run_block(
    block: nn.Module,
    calls: list[Call],
    states: list[Tensor],
    watched: list[str],
    device: torch.device,
    stop: bool = False,
    known: Known | None = None,
) -> tuple[Rows, list[Tensor]]:
    """The inputs of the `watched` layers, and the block's outputs unless it is to `stop` at the first of them.

    The parent of a layer whose inputs are `known` runs nothing but that layer.
    """
    rows: Rows = defaultdict(list)

    def note(path: str, _: nn.Module, args: tuple[Tensor, ...]) -> None:
        rows[path].append(args[0].flatten(0, -2).to(states[0].device, torch.bfloat16))
        if stop:
            raise Enough

    def close(layer: nn.Module, inputs: Iterator[Tensor], length: int, /, *_: Any, **__: Any) -> Any:
        result = layer(next(inputs).to(device, torch.float32)[None])
        return (result, *[None] * (length - 1)) if length else result

    outputs = []
    with contextlib.ExitStack() as hooks:
        for path, (inputs, length) in (known or {}).items():
            parent = vars(block.get_submodule(path.rpartition(".")[0]))
            parent["forward"] = partial(close, block.get_submodule(path), iter(inputs), length)
            hooks.callback(parent.pop, "forward")
        for path in watched:
            hooks.enter_context(block.get_submodule(path).register_forward_pre_hook(partial(note, path)))
        for call, given in zip(calls, states, strict=True):
            with contextlib.suppress(Enough):
                outputs.append(call.on(block, given.to(device, copy=True)).to(given.device))
    return rows, outputs


def closing_layers(block: nn.Module, layers: Sequence[str], run: Callable[[], Tensor]) -> dict[str, int]:
    """The layers whose output their parent returns as it is: alone (0), or first in a tuple of this length."""
    outputs: dict[str, list[Any]] = {path: [] for layer in layers for path in (layer, layer.rpartition(".")[0])}
    with contextlib.ExitStack() as hooks:
        for path, noted in outputs.items():
            hooks.enter_context(block.get_submodule(path).register_forward_hook(partial(_note_output, noted)))
        run()
    found = {}
    for layer in layers:
        own, parents = outputs[layer], outputs[layer.rpartition(".")[0]]
        if len(own) == len(parents) == 1 and own[0][0].ndim == 3 and torch.equal(own[0][0], parents[0][0]):
            found[layer] = parents[0][1]
    return found


def share_in_output(layer: nn.Module, run: Callable[[], Tensor]) -> float | None:
    """The factor with which a layer's output is added to its block's, if that is all that becomes of it."""
    before = run()
    nudge = before.std() * torch.arange(before.numel(), device=before.device).view_as(before).sin()
    with layer.register_forward_hook(lambda _, __, output: output + nudge if output.shape == nudge.shape else output):
        change = run() - before
    share = float((change * nudge).sum() / nudge.square().sum())
    return share if (change - share * nudge).norm() < 1e-3 * change.norm() else None


def _note_output(noted: list[Any], _module: nn.Module, _args: Any, output: Any) -> None:
    noted.append((output[0].clone(), len(output)) if isinstance(output, tuple) else (output.clone(), 0))
