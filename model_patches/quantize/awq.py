"""The calibrated method, block after block. Two streams of hidden states run along: the float one and the 4-bit one."""

import contextlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import torch
from huggingface_hub.utils.tqdm import tqdm
from torch import Tensor, nn
from transformers import PreTrainedModel

from accelerate_awq.custom_ops.packing import QuantizedWeight
from accelerate_awq.model_patches.quantize.blocks import Call, Enough, decoder_blocks, record_calls, wide_copy
from accelerate_awq.model_patches.quantize.covariance import Covariance
from accelerate_awq.model_patches.quantize.folds import Fold, Stage, find_stages
from accelerate_awq.model_patches.quantize.progress import Progress
from accelerate_awq.model_patches.quantize.rounding import SMALLEST_SCALE, round_with_feedback
from accelerate_awq.model_patches.quantize.scaling import search_scales

Rows = dict[str, list[Tensor]]  # for each layer, its input in each window
Result = tuple[dict[str, QuantizedWeight], dict[str, Tensor]]  # the layers, and the parameters that folding changed

_PROBE_TOKENS = 32
_PARTS = ("words", "zeros", "scales")


@torch.no_grad()
def calibrate(
    model: PreTrainedModel, sizes: dict[str, int], windows: Sequence[Tensor], device: torch.device, progress: Progress
) -> Result:
    """Quantise the layers that `sizes` gives a group size for. The model is only read."""
    (probe, probe_calls), *recorded = record_calls(model, [windows[0][:_PROBE_TOKENS], *windows], device)
    exact = rounded = [states for states, _ in recorded]
    progress.depend_on((sizes, model.config.to_json_string()), exact)
    layers: dict[str, QuantizedWeight] = {}
    parameters: dict[str, Tensor] = {}
    for index, (path, original) in enumerate(tqdm(decoder_blocks(model).items(), desc="Quantising", unit="block")):
        own = {name.removeprefix(f"{path}."): size for name, size in sizes.items() if name.startswith(f"{path}.")}
        block, calls = wide_copy(original, device), [each[index] for _, each in recorded]
        progress.depend_on(path, original.parameters())
        if (saved := progress.read()) is None:
            probe = rounded[0][:, : probe.shape[1]].to(device)
            stages = find_stages(block, list(own), partial(probe_calls[index].on, block, probe), probe)
            watched = [stage.groups[0][0] for stage in stages if not stage.is_routed]
            exact_rows, exact = _run(block, calls, exact, watched, device)
            search = _BlockSearch(original, block, own, device)
            try:
                for stage in stages:
                    rows, _ = _run(block, calls, rounded, [g[0] for g in stage.groups], device, not stage.is_routed)
                    search.quantize(stage, rows, None if stage.is_routed else exact_rows)
            except (FloatingPointError, torch.linalg.LinAlgError) as error:
                cure = 'Check the model that you started from, or use method="rtn".'
                raise ValueError(f"{path} cannot be calibrated: {error}. {cure}") from error
            progress.write(saved := search.tensors())
        else:
            _, exact = _run(block, calls, exact, [], device)

        parts = {name: {part: saved.pop(f"{name}:{part}") for part in _PARTS} for name in own}
        found = {name: QuantizedWeight(**parts[name], group_size=size) for name, size in own.items()}
        for name, weight in (saved | {f"{name}.weight": layer.dequantize() for name, layer in found.items()}).items():
            block.get_parameter(name).copy_(weight)
        _, rounded = _run(block, calls, rounded, [], device)
        layers |= {f"{path}.{name}": layer for name, layer in found.items()}
        parameters |= {f"{path}.{name}": weight for name, weight in saved.items()}
    return layers, parameters


def _run(
    block: nn.Module,
    calls: list[Call],
    states: list[Tensor],
    watched: list[str],
    device: torch.device,
    stop: bool = False,
) -> tuple[Rows, list[Tensor]]:
    """The inputs of the `watched` layers, and the block's outputs unless it is to `stop` at the first of them."""
    rows: Rows = defaultdict(list)

    def note(path: str, _: nn.Module, args: tuple[Tensor, ...]) -> None:
        rows[path].append(args[0].flatten(0, -2).to(states[0].device, torch.bfloat16))
        if stop:
            raise Enough

    outputs = []
    with contextlib.ExitStack() as hooks:
        for path in watched:
            hooks.enter_context(block.get_submodule(path).register_forward_pre_hook(partial(note, path)))
        for call, given in zip(calls, states, strict=True):
            with contextlib.suppress(Enough):
                outputs.append(call.on(block, given.to(device, copy=True)).to(given.device))
    return rows, outputs


class _BlockSearch:
    """`block` takes each rounded weight with its scaling undone, so the folds wait until all layers are rounded."""

    def __init__(self, original: nn.Module, block: nn.Module, sizes: dict[str, int], device: torch.device) -> None:
        self._original, self._block, self._sizes, self._device = original, block, sizes, device
        self._layers: dict[str, QuantizedWeight] = {}
        self._folds: list[tuple[Fold, Tensor]] = []

    def quantize(self, stage: Stage, rows: Rows, exact_rows: Rows | None) -> None:
        @lru_cache(maxsize=1)
        def prepared(first: str) -> tuple[Covariance, Tensor]:
            weight = torch.cat([self._weight(path) for path in groups[first]])
            exact = None if exact_rows is None else exact_rows.pop(first)
            covariance = Covariance(rows[first], exact, weight.shape[1], self._sizes[first], self._device)
            return covariance, covariance.corrected(weight)

        groups = {group[0]: group for group in stage.groups}
        folds = {path: index for index, fold in enumerate(stage.folds) for path in fold.consumers}
        found: dict[int, Tensor] = {}
        for first, group in groups.items():
            if first in folds and folds[first] not in found:
                fold = stage.folds[folds[first]]
                layers = [(prepared(path)[1], prepared(path)[0].costs) for path in groups if path in fold.consumers]
                found[folds[first]] = self._storable(fold, search_scales(layers, fold.channels, self._sizes[first]))
                self._folds.append((fold, found[folds[first]]))
            covariance, weight = prepared(first)
            scales = found[folds[first]] if first in folds else weight.new_ones(weight.shape[1])
            together = round_with_feedback(weight, scales, covariance, self._sizes[first])
            widths = [len(self._weight(path)) for path in group]
            parts: Any = zip(*(getattr(together, part).split(widths, dim=1) for part in _PARTS), strict=True)
            for path, tensors in zip(group, parts, strict=True):
                self._layers[path] = replace(together, **dict(zip(_PARTS, tensors, strict=True)))
                self._weight(path).copy_(self._layers[path].dequantize() / scales)

    def tensors(self) -> dict[str, Tensor]:
        """All that changes in the block, as it will be stored."""
        changed = set()
        for fold, scales in self._folds:
            if layer := self._layers.get(fold.producer):
                self._layers[fold.producer] = replace(layer, scales=layer.scales / fold.spread(self._block, scales))
            for name, weight in fold.weights_after(self._block, scales).items():
                self._block.get_parameter(name).copy_(weight)
                changed.add(name)
        tensors = {
            name: self._block.get_parameter(name).to(self._original.get_parameter(name).dtype)
            for name in changed - {f"{path}.weight" for path in self._layers}
        }
        for path, layer in self._layers.items():
            layer = replace(layer, scales=layer.scales.clamp(min=SMALLEST_SCALE).half())
            tensors |= {f"{path}:{part}": getattr(layer, part) for part in _PARTS}
        return {name: tensor.to("cpu", copy=True).contiguous() for name, tensor in tensors.items()}

    def _weight(self, path: str) -> Tensor:
        return self._block.get_parameter(f"{path}.weight")

    def _storable(self, fold: Fold, scales: Tensor) -> Tensor:
        """The nearest scales that leave a norm's weight exact in the model's dtype."""
        name = f"{fold.producer}.weight"
        if (gain := self._block.get_parameter(name)).ndim > 1:
            return scales
        stored = fold.producer_after(self._block, scales)[name].to(self._original.get_parameter(name).dtype).float()
        exact = (gain + fold.offset) / (stored + fold.offset)
        return exact.where((exact / scales - 1).abs() < 0.5, 1.0)
