"""The calibrated method, block after block. Two streams of hidden states run along: the float one and the 4-bit one."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import torch
from huggingface_hub.utils.tqdm import tqdm
from torch import Tensor, nn
from transformers import PreTrainedModel

from accelerate_awq.custom_ops.weights.packing import QuantizedWeight
from accelerate_awq.model_patches.quantize.blocks import Call, decoder_blocks, record_calls, wide_copy
from accelerate_awq.model_patches.quantize.folds import Fold, Stage, find_stages
from accelerate_awq.model_patches.quantize.hessian import Aim, Hessian
from accelerate_awq.model_patches.quantize.progress import Progress
from accelerate_awq.model_patches.quantize.rounding import SMALLEST_SCALE, round_gptq, round_to_nearest
from accelerate_awq.model_patches.quantize.scaling import search_scales
from accelerate_awq.model_patches.quantize.watching import Known, Rows, closing_layers, run_block, share_in_output

Result = tuple[dict[str, QuantizedWeight], dict[str, Tensor]]  # the layers, and the parameters that folding changed

_PROBE_TOKENS = 32
_PARTS = {"qweight": "words", "zeros": "zeros", "scales": "scales"}  # each field's name in the saved progress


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
        if (probe_call := probe_calls[index]) is None:  # it attends to a picture, so text says nothing about it
            for name, size in own.items():
                layers[f"{path}.{name}"] = round_to_nearest(original.get_parameter(f"{name}.weight"), size)
            continue
        block, calls = wide_copy(original, device), [call for _, each in recorded if (call := each[index])]
        progress.depend_on(path, original.parameters())
        is_new = (saved := progress.read()) is None
        if saved is None:
            probe = rounded[0][:, : probe.shape[1]].to(device)
            search = _BlockSearch(original, block, own, device)
            try:
                exact, rounded = search.run(calls, exact, rounded, probe_call, probe)
            except (FloatingPointError, torch.linalg.LinAlgError) as error:
                cure = 'Check the model that you started from, or use method="rtn".'
                raise ValueError(f"{path} cannot be calibrated: {error}. {cure}") from error
            progress.write(saved := search.tensors())

        words, zeros, scales = ({name: saved.pop(f"{name}:{part}") for name in own} for part in _PARTS.values())
        found = {name: QuantizedWeight(words[name], zeros[name], scales[name], size) for name, size in own.items()}
        if not is_new:
            probe_call.on(block, probe.to(device))  # a later block may share its keys and values
            _, exact = run_block(block, calls, exact, [], device)
            for name, weight in (saved | {f"{n}.weight": layer.dequantize() for n, layer in found.items()}).items():
                block.get_parameter(name).copy_(weight)
            _, rounded = run_block(block, calls, rounded, [], device)
        layers |= {f"{path}.{name}": layer for name, layer in found.items()}
        parameters |= {f"{path}.{name}": weight for name, weight in saved.items()}
    return layers, parameters


class _BlockSearch:
    """`block` takes each rounded weight with its scaling undone, so the folds wait until all layers are rounded."""

    def __init__(self, original: nn.Module, block: nn.Module, sizes: dict[str, int], device: torch.device) -> None:
        self._original, self._block, self._sizes, self._device = original, block, sizes, device
        self._layers: dict[str, QuantizedWeight] = {}
        self._folds: list[tuple[Fold, Tensor]] = []

    def run(
        self, calls: list[Call], exact: list[Tensor], rounded: list[Tensor], probe_call: Call, probe: Tensor
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Round every layer. Takes both streams' inputs, and returns their outputs."""
        block, paths, run_probe = self._block, list(self._sizes), partial(probe_call.on, self._block, probe)
        stages, closing = find_stages(block, paths, run_probe, probe), closing_layers(block, paths, run_probe)
        last = stages[-1].groups[0][0]
        # A last layer that adds to the hidden states can make up for their errors too, and not only for its inputs'.
        share = share_in_output(block.get_submodule(last), run_probe) if stages[-1].groups == [[last]] else None
        watched = [stage.groups[0][0] for stage in stages[: -1 if share else None] if not stage.is_routed]
        exact_rows, exact = run_block(block, calls, exact, watched, self._device)
        known: Known = {}
        for stage in stages:
            firsts = [group[0] for group in stage.groups]
            rows, outputs = run_block(block, calls, rounded, firsts, self._device, firsts[0] in watched, known)
            aim = Aim(exact_rows.pop(firsts[0]), is_lack=False) if firsts[0] in watched else None
            if share and firsts == [last]:
                aim = Aim([got.sub_(want).div_(-share)[0] for got, want in zip(outputs, exact, strict=True)], True)
            self._quantize(stage, rows, aim)
            known |= {path: (rows[path], closing[path]) for path in firsts if path in closing}
        return exact, run_block(block, calls, rounded, [], self._device, known=known)[1]

    def _quantize(self, stage: Stage, rows: Rows, aim: Aim | None) -> None:
        @lru_cache(maxsize=1)
        def prepared(first: str) -> Hessian:
            weight = torch.cat([self._weight(path) for path in groups[first]])
            return Hessian(weight, rows[first], aim, self._sizes[first])

        groups = {group[0]: group for group in stage.groups}
        folds = {path: index for index, fold in enumerate(stage.folds) for path in fold.consumers}
        found: dict[int, Tensor] = {}
        for first, group in groups.items():
            if first in folds and folds[first] not in found:
                fold = stage.folds[folds[first]]
                layers = [(prepared(path).corrected, prepared(path).costs) for path in groups if path in fold.consumers]
                found[folds[first]] = self._storable(fold, search_scales(layers, fold.channels, self._sizes[first]))
                self._folds.append((fold, found[folds[first]]))
            hessian, weight = prepared(first), prepared(first).corrected
            scales = found[folds[first]] if first in folds else weight.new_ones(weight.shape[1])
            together = round_gptq(weight, scales, hessian, self._sizes[first])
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
            tensors |= {f"{path}:{part}": getattr(layer, field) for field, part in _PARTS.items()}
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
