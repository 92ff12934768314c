"""The `HfQuantizer` that loads 4-bit checkpoints."""

from typing import Any

import torch
from transformers import PreTrainedModel

from accelerate_awq.model_patches import hf_compat
from accelerate_awq.model_patches.errors import CheckpointError
from accelerate_awq.model_patches.experts import AwqExperts, SeparateExperts, pack_experts
from accelerate_awq.model_patches.formats import GEMM
from accelerate_awq.model_patches.linear import ScaledActivation, awq_layers, dense_layers, is_exact_in_half
from accelerate_awq.model_patches.loading import configs
from accelerate_awq.model_patches.loading.files import read_headers
from accelerate_awq.model_patches.loading.pages import mapped_checkpoints, release_pages
from accelerate_awq.model_patches.loading.plan import plan_loading
from accelerate_awq.model_patches.loading.stored import StoredLinear, loading_shards, placeholder


class Quantizer(hf_compat.HookedQuantizer):
    requires_calibration = True
    quantization_config: Any
    origin = ""  # where the 4-bit weights came from, for the report
    quality = ""  # how close they are to the float ones, if that was measured

    def before_loading(self, model: PreTrainedModel, files: list[str] | None) -> None:
        if not files:
            raise CheckpointError("A 4-bit model is read from files: pass a folder or a hub name, not a state_dict.")
        plan = plan_loading(model, read_headers(files), configs.schemes(self.quantization_config))
        for path, layer in plan.layers.items():
            model.set_submodule(path, StoredLinear(path, layer))
        for path, scales in plan.activation_scales.items():
            model.set_submodule(path, ScaledActivation(model.get_submodule(path), placeholder(scales)))
        self.origin = ", ".join(sorted({layer.format.name for layer in plan.layers.values()}))
        self._dtypes = {name: parameter.dtype for name, parameter in model.named_parameters()}

    def after_loading(self, model: PreTrainedModel) -> None:
        mapped = mapped_checkpoints()
        if (shards := loading_shards.get()) is not None:
            shards.plan(model)
        # One at a time, so that each layer's stored form is freed before the next is repacked.
        for path in [path for path, module in model.named_modules() if isinstance(module, StoredLinear)]:
            stored: Any = model.get_submodule(path)
            if not stored.is_offloaded:
                model.set_submodule(
                    path, with_hook_of(stored, shards.repacked(stored) if shards else stored.repacked())
                )
                release_pages(stored.parameters(), mapped)
        for path, module in model.named_modules():
            scales = module.scales if isinstance(module, ScaledActivation) else None
            if scales is not None and not scales.is_meta and not bool((scales.isfinite() & (scales != 0)).all()):
                raise CheckpointError(f"{path}.scales holds NaN, infinity or 0. Quantise the model again.")
        for name, parameter in model.named_parameters():  # older transformers casts no tensor that it renamed
            parameter.data = parameter.data.to(self._dtypes.get(name, parameter.dtype))
        if not any(isinstance(module, StoredLinear) for module in model.modules()):
            self._prefer_gemm(model)
        pack_experts(model)

    def update_weight_conversions(self, weight_conversions: list[Any], *_: Any, **__: Any) -> list[Any]:
        return hf_compat.without_expert_merging(weight_conversions)

    def _prefer_gemm(self, model: PreTrainedModel) -> None:
        """From here on the model describes and saves itself as `gemm`, if that loses nothing."""
        layers = awq_layers(model).values()
        sizes = {layer.group_size for layer in layers}
        whole_rows = all(layer.group_size == layer.in_features for layer in layers)
        if (len(sizes) == 1 or whole_rows) and all(
            GEMM.fits(x.geometry) and x.order is None and is_exact_in_half(x.scales) for x in layers
        ):
            for layer in layers:
                layer.stored_as = GEMM
            self.quantization_config = gemm_config(model, sizes.pop() if len(sizes) == 1 else -1)
            model.config.quantization_config = self.quantization_config
            if (text := model.config.get_text_config(decoder=True)) is not model.config:
                vars(text).pop("quantization_config", None)
            vars(model)["quantization_method"] = self.quantization_config.quant_method

    def unpack(self, model: PreTrainedModel, dtype: torch.dtype | None) -> PreTrainedModel:
        if any(isinstance(module, StoredLinear) for module in model.modules()):
            raise ValueError("Offloaded 4-bit layers cannot be dequantised. Load the model without offloading.")
        for path, module in list(model.named_modules()):
            if isinstance(module, AwqExperts | SeparateExperts):
                separate = module.separate() if isinstance(module, AwqExperts) else module
                model.set_submodule(path, with_hook_of(module, separate.fused(model.dtype)))
        for path, layer in awq_layers(model).items():
            model.set_submodule(path, with_hook_of(layer, layer.dequantized(model.dtype)))
        # After `save_pretrained` the config holds its dtype as a name.
        return model if dtype is None else model.to(getattr(torch, dtype) if isinstance(dtype, str) else dtype)

    def is_serializable(self, *_: Any, **__: Any) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        """Adapters are."""
        return True

    @property
    def is_compileable(self) -> bool:
        return True


def gemm_config(model: PreTrainedModel, group_size: int) -> configs.AwqConfig:
    head = model.get_output_embeddings()
    dense = [path for path, linear in dense_layers(model).items() if linear is not head]
    return configs.AwqConfig(group_size=group_size, modules_to_not_convert=dense or None)


def with_hook_of(old: torch.nn.Module, new: torch.nn.Module) -> torch.nn.Module:
    """`new`, which gets its inputs moved to the device as a `device_map` had arranged for `old`."""
    if hook := hf_compat.dispatch_hook(old):
        from accelerate.hooks import add_hook_to_module

        add_hook_to_module(new, hook)
    return new
