"""Turn a float model's decoder layers into 4-bit ones."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from accelerate_awq.custom_ops.cpu.thread_count import limit_threads
from accelerate_awq.custom_ops.cpu.threads import sleeping_waits
from accelerate_awq.custom_ops.runtime.notices import long_step
from accelerate_awq.custom_ops.torch_compat import PARAMETERS
from accelerate_awq.custom_ops.weights.packing import QuantizedWeight
from accelerate_awq.model_patches import hf_compat
from accelerate_awq.model_patches.layers.experts import SeparateExperts, pack_experts, separate_experts
from accelerate_awq.model_patches.layers.linear import AwqLinear, dense_layers, is_plain_linear
from accelerate_awq.model_patches.layers.stock_experts import stock_experts
from accelerate_awq.model_patches.loading.gemm_config import float_layers, gemm_config, warn_of_group_size
from accelerate_awq.model_patches.loading.mtp_tensors import keep_mtp_tensors
from accelerate_awq.model_patches.loading.plan import listed
from accelerate_awq.model_patches.loading.quantizer import Quantizer
from accelerate_awq.model_patches.proxies import with_changes
from accelerate_awq.model_patches.quantize import corpus
from accelerate_awq.model_patches.quantize.awq import calibrate
from accelerate_awq.model_patches.quantize.blocks import decoder_blocks
from accelerate_awq.model_patches.quantize.progress import Progress
from accelerate_awq.model_patches.quantize.quality import Quality, compare
from accelerate_awq.model_patches.quantize.rounding import round_to_nearest

METHODS = ("awq", "rtn")
GROUP_SIZES = (128, 64, 32)


@dataclass(frozen=True)
class Settings:
    method: str
    group_size: int | None
    calibration: Sequence[corpus.Document] | None
    device: torch.device
    evaluates: bool = True

    def __post_init__(self) -> None:
        if self.method not in METHODS:
            raise ValueError(f"The method {self.method!r} is unknown. Use 'awq', or 'rtn' for plain rounding.")
        if (size := self.group_size) is not None and not (type(size) is int and (size > 0 or size == -1)):
            raise ValueError(f"The group size is {size!r}. Use 128, 64 or 32, -1 for whole rows, or leave it out.")
        if self.method == "rtn" and self.calibration is not None:
            raise ValueError("The method 'rtn' does not calibrate. Leave out the calibration text, or use 'awq'.")


def quantize_model(model: PreTrainedModel, tokenizer: Any, settings: Settings, progress: Progress) -> Quality | None:
    """All or nothing: the model changes only once every layer has been rounded. A tokenizer lets it be judged too."""
    if getattr(model, "is_quantized", False):
        raise ValueError("This model is already quantised. Run it as it is, or start from the unquantised model.")
    if any(hf_compat.dispatch_hook(module) or hasattr(module, "base_layer") for module in model.modules()):
        raise ValueError(
            "This model has an adapter, or is offloaded or spread by a device_map. Merge the adapter, and load the "
            "model on one device to quantise it. The CPU will do: `device` says where the work is done."
        )
    if tokenizer is None and settings.method == "awq":
        raise ValueError("The method 'awq' calibrates on text. Pass the model's tokenizer, or use method='rtn'.")

    limit_threads()
    keep_mtp_tensors(model)
    original = _snapshot(model)
    with torch.inference_mode(False), sleeping_waits():
        replacements, parameters, group_size = _quantized(model, tokenizer, settings, progress)
    transposed = frozenset(path for path, module in model.named_modules() if isinstance(module, Conv1D))
    for path, module in replacements.items():
        model.set_submodule(path, module)
    for name, weight in parameters.items():
        owner, _, leaf = name.rpartition(".")
        setattr(model.get_submodule(owner), leaf, weight)
    quantizer = Quantizer(gemm_config(model, group_size))
    if left := [path for path in float_layers(model) if "Experts" in type(model.get_submodule(path)).__name__]:
        reason = "they are of a kind that cannot be packed, or no group size fits them"
        warnings.warn(f"The experts in {listed(left)} stay unquantised: {reason}.", stacklevel=3)
    pack_experts(model)
    quantizer.origin, quantizer.transposed = settings.method, transposed
    model.config.quantization_config = quantizer.quantization_config
    method_name = quantizer.quantization_config.quant_method
    vars(model).update(hf_quantizer=quantizer, is_quantized=True, quantization_method=method_name)

    if tokenizer is None or not settings.evaluates or model.get_output_embeddings() is None:
        return None
    windows = corpus.windows(tokenizer, corpus.read_documents(corpus.HELD_OUT), longest_window(model, 512), 2048)
    with sleeping_waits():
        quality = compare(model, original, checked_ids(model, windows), settings.device)
    quantizer.quality = str(quality)
    if quality.is_ruined:
        warnings.warn(f"Quantising has ruined this model: {quality}. Try a smaller group size.", stacklevel=3)
    return quality


def longest_window(model: PreTrainedModel, wanted: int) -> int:
    return min(wanted, getattr(model.config.get_text_config(decoder=True), "max_position_embeddings", None) or wanted)


def checked_ids(model: PreTrainedModel, windows: list[Tensor]) -> list[Tensor]:
    known = len(model.get_input_embeddings().get_parameter("weight"))
    if (highest := max((int(window.max()) for window in windows), default=0)) >= known:
        raise ValueError(
            f"The tokenizer gives the id {highest}, but the model has {known} tokens. Use its own tokenizer."
        )
    return windows


def _snapshot(model: PreTrainedModel) -> PreTrainedModel:
    """Modules of its own around the same tensors."""
    return with_changes(model, lambda module: {PARAMETERS: dict(getattr(module, PARAMETERS))})


def _quantized(
    model: PreTrainedModel, tokenizer: Any, settings: Settings, progress: Progress
) -> tuple[dict[str, nn.Module], dict[str, nn.Parameter], int]:
    """The modules and parameters that change, with blocks of experts ahead of their layers, and the group size."""
    draft, blocks = _snapshot(model), stock_experts(model)
    separate_experts(draft, blocks)
    transposed = {path: module for path, module in draft.named_modules() if isinstance(module, Conv1D)}
    for path, layer in transposed.items():
        draft.set_submodule(path, _as_linear(layer))
    linears, group_size = _chosen_layers(draft, settings.group_size)
    for path in transposed.keys() - linears.keys():
        draft.set_submodule(path, transposed[path])
    for path in blocks:  # a block is packed whole or not at all
        own = dense_layers(draft.get_submodule(path), path)
        if not own.keys() <= linears.keys():
            draft.set_submodule(path, model.get_submodule(path))
            linears = {name: linear for name, linear in linears.items() if name not in own}
    warn_of_group_size(group_size)
    sizes = {path: linear.in_features if group_size == -1 else group_size for path, linear in linears.items()}
    if settings.method == "awq":
        windows = corpus.calibration_windows(tokenizer, settings.calibration, longest_window(draft, 1 << 30))
        weights, changed = calibrate(draft, sizes, checked_ids(draft, windows), settings.device, progress)
    else:
        with long_step(f"Quantising {len(linears)} layers"):
            weights = {path: round_to_nearest(linears[path].weight.detach(), size) for path, size in sizes.items()}
        changed = {}

    modules: dict[str, nn.Module] = {path: m for path, m in draft.named_modules() if isinstance(m, SeparateExperts)}
    for path, linear in linears.items():
        modules[path] = _layer(path, linear, weights.pop(path), changed.pop(f"{path}.bias", linear.bias))
    olds = {name: draft.get_parameter(name) for name in changed}
    parameters = {name: nn.Parameter(changed[name].to(old.device), old.requires_grad) for name, old in olds.items()}
    return modules, parameters, group_size


def _as_linear(layer: Conv1D) -> nn.Linear:
    linear = nn.Linear(len(layer.weight), layer.nf, device="meta")
    linear.weight, linear.bias = nn.Parameter(layer.weight.detach().T), layer.bias
    return linear.train(layer.training)


def _chosen_layers(model: PreTrainedModel, group_size: int | None) -> tuple[dict[str, nn.Linear], int]:
    linears = {
        path: module
        for prefix, block in decoder_blocks(model).items()
        for path, module in block.named_modules(prefix=prefix)
        if isinstance(module, nn.Linear) and is_plain_linear(module) and module.out_features % 8 == 0
        if not path.endswith(".gate") and "router" not in path.split(".")  # a rounded router picks other experts
    }
    if group_size is None:
        group_size = max(GROUP_SIZES, key=lambda size: sum(x.in_features % size == 0 for x in linears.values()))
        linears = {path: linear for path, linear in linears.items() if linear.in_features % group_size == 0}
    if not linears:
        raise ValueError(
            f"{type(model).__name__} has no nn.Linear in its decoder layers whose widths the AWQ format can hold. "
            "Run it unquantised."
        )
    for path, linear in linears.items():
        if linear.in_features % group_size:
            fitting = [size for size in GROUP_SIZES if linear.in_features % size == 0] or [-1]
            raise ValueError(
                f"The group size {group_size} does not divide the {linear.in_features} inputs of {path}. "
                f"Use {fitting[0]}, or leave it out."
            )
    for path, linear in linears.items():
        _check_finite(path, linear.weight)
    return linears, group_size


def _layer(path: str, linear: nn.Linear, weight: QuantizedWeight, bias: Tensor | None) -> AwqLinear:
    where = linear.weight.device
    bias = None if bias is None else bias.detach().to(where, torch.float16)
    _check_finite(path, weight.scales, bias)
    weight = replace(
        weight, qweight=weight.qweight.to(where), zeros=weight.zeros.to(where), scales=weight.scales.to(where)
    )
    return AwqLinear(weight, bias).train(linear.training)


def _check_finite(path: str, *tensors: Tensor | None) -> None:
    if not all(tensor is None or bool(tensor.isfinite().all()) for tensor in tensors):
        raise ValueError(f"{path} holds NaN, infinity or values beyond float16. Check the model that you started from.")
