"""Running a model in float32 one decoder block at a time, so that only one block is ever wide or on the device."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from accelerate_awq.custom_ops.torch_compat import PARAMETERS
from accelerate_awq.model_patches.proxies import with_changes


class Enough(Exception):
    """Ends a forward pass whose rest is not needed."""


@dataclass(frozen=True)
class Call:
    """What a block is given besides its hidden states."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def on(self, block: nn.Module, states: Tensor) -> Tensor:
        args, kwargs = moved((self.args, self.kwargs), states.device)
        result = block(states, *args, **kwargs)
        return result if isinstance(result, Tensor) else result[0]


def decoder_blocks(model: PreTrainedModel) -> dict[str, nn.Module]:
    """The decoder's stack, which leaves out the head and any vision tower."""
    decoder = model.base_model if model.get_decoder() is model.get_output_embeddings() else model.get_decoder()
    stacks = [module for module in decoder.modules() if isinstance(module, nn.ModuleList)]
    stack = max(stacks, key=lambda found: sum(t.numel() for t in (*found.parameters(), *found.buffers())), default=())
    blocks = set(stack)
    return {path: module for path, module in model.named_modules() if module in blocks}


def wide_copy(block: nn.Module, device: torch.device) -> nn.Module:
    """Its tensors are copied straight to the device, and its configs are shared."""
    known: dict[int, Any] = {id(config): config for m in block.modules() if (config := vars(m).get("config"))}
    for weight in block.parameters():
        dtype = torch.float32 if weight.is_floating_point() else weight.dtype
        known[id(weight)] = nn.Parameter(weight.detach().to(device, dtype, copy=True), requires_grad=False)
    return copy.deepcopy(block, known).to(device, torch.float32).eval()


def moved(structure: Any, device: torch.device) -> Any:
    def move(item: Any) -> Any:
        if type(item) in (tuple, list):
            return type(item)(map(move, item))
        if type(item) is dict:
            return {key: move(value) for key, value in item.items()}
        return item.to(device) if isinstance(item, Tensor) else item

    return move(structure)


def in_float32(model: PreTrainedModel, device: torch.device) -> Callable[[Tensor], Tensor]:
    """A function from a window of token ids to its logits."""

    def run(block: nn.Module, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = moved((args, kwargs), device)
        return moved(wide_copy(block, device)(*args, **kwargs), model.device)

    shell = _shell(model, run)
    return lambda window: shell(window[None].to(model.device), use_cache=False).logits[0]


def record_calls(
    model: PreTrainedModel, windows: Sequence[Tensor], device: torch.device
) -> Iterator[tuple[Tensor, list[Call | None]]]:
    """For each window, the first block's hidden states, and every block's other arguments, if text reaches it."""
    blocks, returns_tuples = list(decoder_blocks(model).values()), {}
    seen: dict[nn.Module, tuple[Tensor, Call]] = {}

    def note(block: nn.Module, *args: Any, **kwargs: Any) -> Any:
        states, call = args[0] if args else kwargs.pop("hidden_states"), Call(args[1:], kwargs)
        seen.setdefault(block, (states, call))
        if block is blocks[-1]:
            raise Enough
        if type(block) not in returns_tuples:
            others, named = moved((call.args, call.kwargs), device)
            result = wide_copy(block, device)(states.to(device), *others, **named)
            returns_tuples[type(block)] = 0 if isinstance(result, Tensor) else len(result)
        return (states, *[None] * (count - 1)) if (count := returns_tuples[type(block)]) else states

    shell = _shell(model, note)
    for window in windows:
        seen.clear()
        with contextlib.suppress(Enough):
            shell(window[None].to(model.device), use_cache=False)
        yield next(iter(seen.values()))[0], [seen[block][1] if block in seen else None for block in blocks]


def _shell(model: PreTrainedModel, run_block: Callable[..., Any]) -> PreTrainedModel:
    """A stand-in in which `run_block(block, ...)` takes each block's place, and the rest of the decoder is float32."""
    blocks = set(decoder_blocks(model).values())
    inside = {module for block in blocks for module in block.modules()}
    around = {*model.get_decoder().modules(), model.get_output_embeddings()} - inside
    wide: dict[int, Tensor] = {}  # tied weights stay one

    def widened(weight: Tensor | None) -> Tensor | None:
        if weight is not None and weight.is_floating_point() and id(weight) not in wide:
            wide[id(weight)] = weight.detach().float()
        return wide.get(id(weight), weight)

    def changes(module: nn.Module) -> dict[str, Any]:
        if module in blocks:
            return {"forward": partial(run_block, module), "training": False}
        if module not in around:
            return {}
        weights = {name: widened(weight) for name, weight in getattr(module, PARAMETERS).items()}
        return {PARAMETERS: weights, "training": False}

    return with_changes(model, changes)
