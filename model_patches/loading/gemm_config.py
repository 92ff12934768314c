"""The settings that go with the `gemm` tensors that we write, as both vLLM and transformers need them."""

import warnings
from collections.abc import Iterable, Sequence
from itertools import accumulate

from torch import nn
from transformers import PreTrainedModel

from accelerate_awq.model_patches import hf_compat
from accelerate_awq.model_patches.layers.linear import AwqLinear, awq_layers
from accelerate_awq.model_patches.loading.configs import AwqConfig

_VLLM_GROUP_SIZES = (-1, 32, 64, 128)


def gemm_config(model: PreTrainedModel, group_size: int) -> AwqConfig:
    """For a model whose experts are still separate layers."""
    dense, packed = float_layers(model), list(awq_layers(model))
    spellings = [(dense, packed), (hf_compat.saved_paths(model, dense), hf_compat.saved_paths(model, packed))]
    return config_for(group_size, spellings, isinstance(model.get_output_embeddings(), AwqLinear))


def config_for(
    group_size: int, spellings: Iterable[tuple[Sequence[str], Sequence[str]]], has_packed_head: bool
) -> AwqConfig:
    """Each spelling is the float layers and the packed ones. transformers goes by the model's, vLLM by the files'."""
    names = dict.fromkeys(name for dense, packed in spellings for name in _left_out(dense, packed))
    config = AwqConfig(group_size=group_size, modules_to_not_convert=list(names) or None)
    config.lm_head = has_packed_head
    return config


def float_layers(model: PreTrainedModel) -> list[str]:
    """What another engine may take for a linear layer: those but the head, and also routers and fused experts."""

    def has_matrix(module: nn.Module) -> bool:
        shapes = ((name == "weight", tensor.ndim) for name, tensor in module.named_parameters(recurse=False))
        is_experts = "Experts" in type(module).__name__
        return any((is_weight and ndim == 2) or (is_experts and ndim > 1) for is_weight, ndim in shapes)

    head = model.get_output_embeddings()
    modules = ((path, module) for path, module in model.named_modules() if module is not head)
    return [path for path, module in modules if has_matrix(module) and not isinstance(module, nn.Embedding)]


def warn_of_group_size(group_size: int) -> None:
    if group_size not in _VLLM_GROUP_SIZES:
        warnings.warn(f"vLLM runs AWQ at group sizes 32, 64, 128 and -1, and not at {group_size}.", stacklevel=1)


def _left_out(dense: Sequence[str], packed: Sequence[str]) -> Iterable[str]:
    """vLLM renames and fuses the layers of a tower, and looks for substrings. So a tower goes by its bare name too."""
    around = {prefix for path in packed for prefix in _prefixes(path)}
    for path in dense:
        whole = next((prefix for prefix in _prefixes(path) if prefix not in around), path)
        *outer, name = whole.split(".")
        if whole == path or any(map(str.isdecimal, (*outer, name))):
            yield path
        else:
            yield from (whole,) if any(name in other for other in packed) else (whole, name)


def _prefixes(path: str) -> Iterable[str]:
    return accumulate(path.split("."), "{}.{}".format)
