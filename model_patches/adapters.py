"""A model's LoRA adapters as data: what PEFT's layers hold, read without running their code."""

import sys
from typing import Any, NamedTuple

from torch import Tensor, nn
from transformers import PreTrainedModel

from accelerate_awq.custom_ops import torch_compat
from accelerate_awq.model_patches import hf_compat
from accelerate_awq.model_patches.parallel import ranks

Modules = list[tuple[str, nn.Module]]  # by path, and each before those inside it

BASE = "__base__"  # PEFT's name for no adapter
_LORA_LAYERS = "peft.tuners.lora.layer"


class NotPlainLora(Exception):
    """Some adapter is more than one pair of matrices and a scale for each linear layer."""


class UpdateShape(NamedTuple):
    rank: int
    inputs: int
    outputs: int


class Update(NamedTuple):
    """One adapter's share of one layer, which adds `x @ a.T @ b.T * scale`."""

    a: Tensor
    b: Tensor
    scale: float


class LoraAdapters:
    def __init__(self, layers: dict[str, Any], modules: Modules) -> None:
        self.layers = layers  # PEFT's, by path
        self.shapes = {path: _widest_shape(layer) for path, layer in layers.items()}
        self.base_modules = _without_adapters(modules, layers)
        # For each row of the batch, during a call that PEFT was given `adapter_names` for.
        self.row_names = _row_names(next(iter(layers.values())))

    @staticmethod
    def of(model: PreTrainedModel, modules: Modules) -> "LoraAdapters | None":
        """None if the model has nothing of PEFT's. Raises `NotPlainLora` if only PEFT's code can run what it has."""
        if "peft" not in sys.modules:
            return None
        layers = {path: module for path, module in modules if type(module).__module__.startswith("peft.")}
        if not layers:
            return None
        if ranks.is_tensor_parallel(model):
            raise NotPlainLora("the model is split over ranks")
        decoder = model.get_decoder()
        inside = next((f"{path}." for path, module in modules if module is decoder and path), "")
        head = model.get_output_embeddings()
        for path, layer in layers.items():
            problem = _problem_with(layer)
            if problem is None and not path.startswith(inside) and layer is not head:
                problem = "is adapted, and is outside the text decoder"
            if problem is not None:
                raise NotPlainLora(f"{path} {problem}")
        return LoraAdapters(layers, modules)

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(name for layer in self.layers.values() for name in layer.lora_A))

    def updates(self, name: str | None) -> dict[str, Update]:
        """By path, those of the adapter `name`, or for None of whichever is active."""
        found = {}
        for path, layer in self.layers.items():
            if layer.disable_adapters:
                continue
            for own in layer.active_adapters if name is None else [name]:
                if own in layer.lora_A:
                    found[path] = Update(layer.lora_A[own].weight, layer.lora_B[own].weight, float(layer.scaling[own]))
        return found


def _problem_with(layer: Any) -> str | None:
    kind = type(layer)
    if (kind.__module__, kind.__name__, kind.forward.__module__) != (_LORA_LAYERS, "Linear", _LORA_LAYERS):
        return f"is PEFT's {kind.__name__}, and not LoRA on a linear layer"
    if "forward" in vars(layer) or None in map(hf_compat.adapter_names_in, torch_compat.forward_hooks(layer)):
        return "has a hook or another forward"
    if layer.lora_variant:
        return "has a variant of LoRA, such as DoRA"
    if layer.merged:
        return "has a merged adapter"
    if sum(name in layer.lora_A for name in layer.active_adapters) > 1:
        return "has several active adapters"
    for part in (*layer.lora_A.values(), *layer.lora_B.values()):
        if type(part) is not nn.Linear or type(part.weight) is not nn.Parameter or part.weight.is_meta:
            return "has an adapter whose weights are not plain tensors"
        if part.bias is not None:
            return "has an adapter with a bias"
    for dropout in layer.lora_dropout.values():
        is_off = type(dropout) is nn.Dropout and not (dropout.training and dropout.p)
        if not is_off and type(dropout) is not nn.Identity:
            return "is in training mode with dropout"
    return None


def _widest_shape(layer: Any) -> UpdateShape:
    """A layer whose adapters have all been deleted keeps a rank of 1."""
    rank = max((down.weight.shape[0] for down in layer.lora_A.values()), default=1)
    return UpdateShape(rank, layer.in_features, layer.out_features)


def _without_adapters(modules: Modules, layers: dict[str, Any]) -> Modules:
    """The modules under the paths that they had before PEFT wrapped them."""
    kept = []
    wrapper = None  # the path of the last of `layers`
    for path, module in modules:
        if path in layers:
            wrapper = path
        elif wrapper is None or not path.startswith(f"{wrapper}."):
            kept.append((path, module))
        elif path.startswith(base := f"{wrapper}.base_layer"):
            kept.append((wrapper + path.removeprefix(base), module))
    return kept


def _row_names(layer: nn.Module) -> list[str] | None:
    """PEFT leaves a hook behind after a call that has failed. The last one decides."""
    hooks = torch_compat.forward_hooks(layer)
    return hf_compat.adapter_names_in(hooks[-1]) if hooks else None
