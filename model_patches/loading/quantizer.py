"""The `HfQuantizer` that loads 4-bit checkpoints."""

from typing import Any, cast

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from accelerate_awq.custom_ops.cpu.threads import sleeping_waits_on
from accelerate_awq.model_patches import hf_compat
from accelerate_awq.model_patches.errors import CheckpointError
from accelerate_awq.model_patches.formats import GEMM
from accelerate_awq.model_patches.layers.experts import AwqExperts, SeparateExperts, pack_experts
from accelerate_awq.model_patches.layers.linear import ScaledActivation, awq_layers, is_exact_in_half
from accelerate_awq.model_patches.loading import configs
from accelerate_awq.model_patches.loading.files import read_headers
from accelerate_awq.model_patches.loading.gemm_config import gemm_config, warn_of_group_size
from accelerate_awq.model_patches.loading.mtp_tensors import MtpTensors
from accelerate_awq.model_patches.loading.pages import mapped_checkpoints, release_pages
from accelerate_awq.model_patches.loading.plan import listed, plan_loading
from accelerate_awq.model_patches.loading.stored import StoredLinear, loading_shards, placeholder
from accelerate_awq.model_patches.loading.unpacking import Unpacking


class Quantizer(hf_compat.HookedQuantizer):
    requires_calibration = True
    quantization_config: Any
    origin = ""  # where the 4-bit weights came from, for the report
    quality = ""  # how close they are to the float ones, if that was measured
    notes: tuple[tuple[str, str], ...] = ()  # what does not run as the files have it, as rows of the report
    transposed: frozenset[str] = frozenset()  # the layers that were GPT-2's `Conv1D`

    def before_loading(self, model: PreTrainedModel, files: list[str] | None) -> None:
        if not files:
            raise CheckpointError("A 4-bit model is read from files: pass a folder or a hub name, not a state_dict.")
        stored = read_headers(files)
        plan = plan_loading(model, stored, self.quantization_config)
        mtp_tensors = MtpTensors.among(stored, configs.schemes(self.quantization_config))
        if mtp_tensors is not None and model.get_output_embeddings() is not None:
            mtp_tensors.attach(model)
        hf_compat.pass_over(model, plan.unused)
        self._unpacking: Unpacking | None = Unpacking(model, plan)
        self.transposed = frozenset(path for path in plan.layers if isinstance(model.get_submodule(path), Conv1D))
        self._biasless = [path for path, layer in plan.layers.items() if layer.has_extra_bias]
        self._unpacked = list(plan.unpacked)
        if plan.unpacked:
            self.notes += (("unpacked", f"{listed(self._unpacked)}, since only linear layers stay packed"),)
        if configs.has_cache_scales(self.quantization_config):
            self.notes += (("KV cache", "unrounded: the checkpoint's kv_cache_scheme is not applied"),)
        for path, layer in plan.layers.items():
            model.set_submodule(path, StoredLinear(path, layer))
        for path, scales in plan.activation_scales.items():
            model.set_submodule(path, ScaledActivation(model.get_submodule(path), placeholder(scales)))
        self.origin = ", ".join(sorted({layer.format.name for layer in plan.layers.values()}))
        self._dtypes = {name: parameter.dtype for name, parameter in model.named_parameters()}

    def after_loading(self, model: PreTrainedModel) -> None:
        with sleeping_waits_on(model.device):  # since that is thousands of short parallel loops
            self._repack(model)

    def _repack(self, model: PreTrainedModel) -> None:
        assert self._unpacking is not None
        self._unpacking.finish(model)
        self._unpacking = None
        configs.note_changes(self.quantization_config, hf_compat.saved_paths(model, self._unpacked))
        mapped = mapped_checkpoints()
        if (shards := loading_shards.get()) is not None:
            shards.plan(model)
        # One at a time, so that each layer's stored form is freed before the next is repacked.
        for path in [path for path, module in model.named_modules() if isinstance(module, StoredLinear)]:
            stored: Any = model.get_submodule(path)
            del stored.weight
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
            self._fuse_float_experts(model)
            self._prefer_gemm(model)
        pack_experts(model)

    def update_weight_conversions(self, weight_conversions: list[Any], *_: Any, **__: Any) -> list[Any]:
        return hf_compat.without_expert_merging(weight_conversions)

    def get_state_dict_and_metadata(self, model: PreTrainedModel, *_: Any, **__: Any) -> tuple[None, dict[str, str]]:
        """Called on saving."""
        if isinstance(self.quantization_config, configs.AwqConfig):
            warn_of_group_size(self.quantization_config.group_size)
        return None, {}

    def _fuse_float_experts(self, model: PreTrainedModel) -> None:
        for path, module in list(model.named_modules()):
            is_float = isinstance(module, SeparateExperts) and not awq_layers(module)
            if is_float and not any(map(hf_compat.dispatch_hook, module.modules())):
                model.set_submodule(path, cast(SeparateExperts, module).fused(model.dtype))

    def _prefer_gemm(self, model: PreTrainedModel) -> None:
        """From here on the model describes and saves itself as `gemm`, if that loses nothing."""
        by_path = awq_layers(model)
        if any(by_path[path].bias is not None for path in self._biasless):
            return  # only GPTQ's readers take a bias that the model does not expect
        layers = by_path.values()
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
            dense = layer.dequantized(model.dtype)
            model.set_submodule(path, with_hook_of(layer, _as_conv1d(dense) if path in self.transposed else dense))
        # After `save_pretrained` the config holds its dtype as a name.
        dtype = getattr(torch, dtype) if isinstance(dtype, str) else dtype
        return model if dtype in (None, model.dtype) else model.to(dtype)

    def is_serializable(self, *_: Any, **__: Any) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        """Adapters are."""
        return True

    @property
    def is_compileable(self) -> bool:
        return True


def _as_conv1d(linear: nn.Linear) -> Conv1D:
    with torch.device("meta"):
        layer = Conv1D(linear.out_features, linear.in_features)
    layer.weight, layer.bias = nn.Parameter(linear.weight.T.contiguous()), linear.bias
    return layer.train(linear.training)


def with_hook_of(old: nn.Module, new: nn.Module) -> nn.Module:
    """`new`, which gets its inputs moved to the device as a `device_map` had arranged for `old`."""
    if hook := hf_compat.dispatch_hook(old):
        from accelerate.hooks import add_hook_to_module

        add_hook_to_module(new, hook)
    return new
