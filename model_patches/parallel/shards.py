"""Which part of each 4-bit layer a rank keeps. transformers' parallel plan says which layers may be cut, and how."""

import math
from collections import defaultdict
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from transformers import PreTrainedModel

from accelerate_awq.custom_ops.weights.packing import QuantizedWeight
from accelerate_awq.model_patches.layers.linear import AwqLinear, ScaledActivation
from accelerate_awq.model_patches.loading.stored import StoredLinear


class Summed(nn.Module):
    """A layer whose inputs are shared out among the ranks."""

    def __init__(self, part: nn.Module) -> None:
        super().__init__()
        self.part = part

    def forward(self, x: Tensor) -> Tensor:
        result: Tensor = self.part(x)
        if result.requires_grad:
            result.register_hook(_refuse_gradient)
        dist.all_reduce(result.detach() if result.requires_grad else result)
        return result


@dataclass
class Shards:
    rank: int
    world: int
    outputs: dict[str, slice] = field(default_factory=dict)  # by layer
    inputs: dict[str, slice] = field(default_factory=dict)
    replicated: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))  # blocks, by reason

    def plan(self, model: PreTrainedModel) -> None:
        """`model` still holds its layers as they are stored."""
        styles = model.config.get_text_config(decoder=True).base_model_tp_plan or {}
        decoder = next(path for path, module in model.named_modules() if module is model.get_decoder())
        blocks: dict[str, dict[str, str | None]] = defaultdict(dict)
        for path, module in model.named_modules():
            if isinstance(module, StoredLinear):
                own = path.removeprefix(f"{decoder}.")
                style = next((style for pattern, style in styles.items() if fnmatchcase(own, pattern)), None)
                blocks[path.rpartition(".")[0]][path.rpartition(".")[2]] = style
        for path, layers in blocks.items():
            if reason := self._cut(path, model.get_submodule(path), layers):
                self.replicated[reason].append(path)

    def _cut(self, path: str, block: Any, styles: dict[str, str | None]) -> str | None:
        """Returns why the block stays whole, if it does."""
        rows = [name for name, style in styles.items() if style == "rowwise"]
        if len(rows) != 1 or set(styles.values()) != {"colwise", "rowwise"}:
            return "transformers' plan does not split them by columns and then by rows"
        head = getattr(block, "head_dim", None) or getattr(block, "head_size", None) or 1
        if any(
            tensor.shape != (head,) for name, tensor in block.named_parameters() if name.split(".")[0] not in styles
        ):
            return "they hold unquantised weights that span all heads or channels"
        last = block.get_submodule(rows[0])
        if any(name.endswith("g_idx") and bool((g_idx.diff() < 0).any()) for name, g_idx in last.named_parameters()):
            return "desc_act mixes their inputs across groups"
        if (size := last.plan.geometry).bits != 4 or size.inputs % size.group_size:
            return "their last layer has 8 bits or a short group"

        widths = {name: block.get_submodule(name).plan.geometry.outputs for name in styles if name not in rows}
        atoms = min(size.inputs, *widths.values()) // head  # key heads, or an MLP's channels
        pieces = math.gcd(atoms, size.inputs // size.group_size, size.inputs // math.gcd(size.inputs, 8))
        if pieces < self.world or size.inputs // pieces % 8:
            return f"they have only {pieces} part{'s' * (pieces > 1)} that end on group and head boundaries"
        first, stop = (pieces * rank // self.world for rank in (self.rank, self.rank + 1))
        widths |= {name: size.inputs for name, child in block.named_children() if isinstance(child, ScaledActivation)}
        self.outputs |= {f"{path}.{name}": slice(n * first // pieces, n * stop // pieces) for name, n in widths.items()}
        self.inputs[f"{path}.{rows[0]}"] = slice(size.inputs * first // pieces, size.inputs * stop // pieces)
        return None

    def repacked(self, stored: StoredLinear) -> AwqLinear:
        weight, bias = stored.read()
        if (kept := self.outputs.get(stored.path)) is not None:
            weight = _part(weight, (slice(None), kept), (slice(None), kept))
            bias = None if bias is None else bias[kept].clone()
        elif (kept := self.inputs.get(stored.path)) is not None:
            words, groups = (slice(kept.start // size, kept.stop // size) for size in (8, weight.group_size))
            weight, bias = _part(weight, words, groups), bias if self.rank == 0 else None
        return AwqLinear(weight, bias, stored.plan.format).train(stored.training)

    def connect(self, model: PreTrainedModel) -> None:
        for path, kept in self.outputs.items():
            if isinstance(activation := model.get_submodule(path), ScaledActivation):
                activation.scales = activation.scales[kept].clone()
        for path in self.inputs:
            model.set_submodule(path, Summed(model.get_submodule(path)).train(model.training))
        vars(model).update(shards=self, save_pretrained=_refuse_saving)


def _part(weight: QuantizedWeight, words: Any, groups: Any) -> QuantizedWeight:
    """Copies, so that the whole layer can be freed."""
    zeros, scales = (tensor[groups].clone() for tensor in (weight.zeros, weight.scales))
    return replace(weight, qweight=weight.qweight[words].clone(), zeros=zeros, scales=scales)


def _refuse_gradient(_: Tensor) -> None:
    raise RuntimeError("A gradient would miss what the other ranks add. Train without tensor_parallel.")


def _refuse_saving(*_: Any, **__: Any) -> None:
    raise ValueError("This rank holds only a part of the model. Load it without tensor_parallel to save it.")
