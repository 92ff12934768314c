"""Replacing the layers of a 4-bit model that another package has loaded.

Those packages rearrange their tensors in private ways. So the checkpoint is read again, and each of our layers must
compute what the layer that it replaces computes.
"""

import warnings
from importlib import import_module
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from accelerate_awq.custom_ops.runtime.notices import FallbackWarning, first_line, long_step
from accelerate_awq.custom_ops.torch_compat import PARAMETERS
from accelerate_awq.model_patches.layers.experts import AwqExperts, SeparateExperts
from accelerate_awq.model_patches.layers.linear import AwqLinear, ScaledActivation, awq_layers
from accelerate_awq.model_patches.loading.configs import read_settings
from accelerate_awq.model_patches.loading.pretrained import load_pretrained
from accelerate_awq.model_patches.loading.quantizer import Quantizer, with_hook_of

_TOLERANCE = 0.03  # of the result's norm: their kernels may compute in bfloat16


class _Refusal(Exception):
    pass


def replace_foreign_layers(model: PreTrainedModel) -> str | None:
    """Replace another package's 4-bit layers by ours, all or none. Returns why not, if they could have been ours."""
    if isinstance(getattr(model, "hf_quantizer", None), Quantizer):
        return None
    if not _could_be_ours(getattr(model.config, "quantization_config", None)) or not model.name_or_path:
        return None
    try:
        with long_step("Taking over the 4-bit layers"):
            fresh = load_pretrained(model.name_or_path, dtype=model.dtype, device_map="cpu", local_files_only=True)
            replacements = _replacements(model, fresh)
    except (_Refusal, OSError, ValueError, RuntimeError, AttributeError) as error:
        cause = str(error) if isinstance(error, _Refusal) else first_line(error)
        reason = f"the 4-bit layers stay those of the package that loaded them ({cause}). Use accelerate_awq.load"
        warnings.warn(reason, FallbackWarning, stacklevel=3)
        return reason

    _undo_idle_dispatch(model)
    for path, module in replacements.items():
        model.set_submodule(path, with_hook_of(model.get_submodule(path), module))
    if (hook := vars(model).pop("ct_decompress_hook", None)) is not None:
        hook.remove()
    model.config.quantization_config = fresh.config.quantization_config
    vars(model).update({name: vars(fresh)[name] for name in ("hf_quantizer", "is_quantized", "quantization_method")})
    return None


def _could_be_ours(config: Any) -> bool:
    settings = config.to_dict() if hasattr(config, "to_dict") else config
    if isinstance(settings, dict) and "quantization_status" in settings:  # compressed-tensors unpacks in its first call
        settings = settings | {"quantization_status": "compressed"}
    return read_settings(settings) is not None


def _undo_idle_dispatch(model: PreTrainedModel) -> None:
    """compressed-tensors wraps every module for offloading, even on one device. The wrappers cannot be traced."""
    stores = [store for module in model.modules() if hasattr(store := getattr(module, PARAMETERS), "onload_device")]
    if len({str(getattr(store, side)) for store in stores for side in ("onload_device", "offload_device")}) == 1:
        import_module("compressed_tensors.offload").remove_dispatch(model)


def _replacements(model: PreTrainedModel, fresh: PreTrainedModel) -> dict[str, nn.Module]:
    if any(isinstance(module, AwqExperts | SeparateExperts) for module in fresh.modules()):
        raise _Refusal("they include experts")
    if not awq_layers(fresh):
        raise _Refusal(f"{model.name_or_path} holds no 4-bit weights")
    found: dict[str, nn.Module] = {}
    for path, ours in fresh.named_modules():
        if isinstance(ours, AwqLinear | ScaledActivation):
            theirs = model.get_submodule(path)
            while hasattr(theirs, "base_layer"):  # inside an adapter
                path, theirs = f"{path}.base_layer", theirs.get_submodule("base_layer")
            where = next(iter((*theirs.parameters(), *theirs.buffers())), model).device
            if where.type == "meta":
                raise _Refusal(f"{path} is offloaded")
            found[path] = ours.to(where).train(theirs.training)
            if isinstance(ours, AwqLinear) and not _agree(ours, theirs, model.dtype):
                raise _Refusal(f"{path} differs from the one in {model.name_or_path}")
    return found


def _agree(ours: AwqLinear, theirs: Any, dtype: torch.dtype) -> bool:
    if hasattr(theirs, "weight_packed") and getattr(theirs, "weight", None) is None:  # it cannot run until unpacked
        weight = ours.unpack()
        same_scales = torch.allclose(theirs.weight_scale.T.float(), weight.scales.float(), rtol=2**-7)
        return same_scales and torch.equal(theirs.weight_packed.T, weight.qweight)
    x = torch.randn((1, 2, ours.in_features), generator=torch.Generator().manual_seed(0)).to(ours.words.device, dtype)
    with torch.no_grad():
        expected = theirs(x).float()
        return bool((ours(x).float() - expected).norm() <= _TOLERANCE * expected.norm())
