"""The `HfQuantizer` that loads 4-bit checkpoints, and its registration in front of the stock ones."""

from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.quantizers import HfQuantizer
from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING, AUTO_QUANTIZER_MAPPING

from accelerate_awq.model_patches.errors import CheckpointError
from accelerate_awq.model_patches.formats import GEMM
from accelerate_awq.model_patches.linear import AwqLinear, ScaledActivation, awq_layers, is_exact_in_half
from accelerate_awq.model_patches.loading import configs
from accelerate_awq.model_patches.loading.files import Stored, read_headers
from accelerate_awq.model_patches.loading.pages import mapped_checkpoints, release_pages
from accelerate_awq.model_patches.loading.plan import LayerPlan, plan_loading


class Quantizer(HfQuantizer):
    requires_calibration = True
    quantization_config: Any
    origin = ""  # where the 4-bit weights came from, for the report

    def _process_model_before_weight_loading(self, model: PreTrainedModel, **kwargs: Any) -> None:
        if not kwargs.get("checkpoint_files"):
            raise CheckpointError("A 4-bit model is read from files: pass a folder or a hub name, not a state_dict.")
        plan = plan_loading(model, read_headers(kwargs["checkpoint_files"]), configs.schemes(self.quantization_config))
        for path, layer in plan.layers.items():
            model.set_submodule(path, _StoredLinear(layer))
        for path, scales in plan.activation_scales.items():
            model.set_submodule(path, ScaledActivation(model.get_submodule(path), _placeholder(scales)))
        self.origin = ", ".join(sorted({layer.format.name for layer in plan.layers.values()}))
        self._dtypes = {name: parameter.dtype for name, parameter in model.named_parameters()}

    def _process_model_after_weight_loading(self, model: PreTrainedModel, **kwargs: Any) -> PreTrainedModel:
        mapped = mapped_checkpoints()
        # One at a time, so that each layer's stored form is freed before the next is repacked.
        for path in [
            path for path, module in model.named_modules() if isinstance(module, _StoredLinear | ScaledActivation)
        ]:
            module = model.get_submodule(path)
            if isinstance(module, _StoredLinear):
                model.set_submodule(path, module.repacked(path))
                release_pages(module.buffers(), mapped)
            elif not bool((module.get_buffer("scales").isfinite() & (module.scales != 0)).all()):
                raise CheckpointError(f"{path}.scales holds NaN, infinity or 0. Quantise the model again.")
        for name, parameter in model.named_parameters():  # older transformers casts no tensor that it renamed
            parameter.data = parameter.data.to(self._dtypes.get(name, parameter.dtype))
        self._prefer_gemm(model)
        return model

    def _prefer_gemm(self, model: PreTrainedModel) -> None:
        """From here on the model describes and saves itself as `gemm`, if that loses nothing."""
        layers = awq_layers(model).values()
        sizes = {layer.group_size for layer in layers}
        whole_rows = all(layer.group_size == layer.in_features for layer in layers)
        if (len(sizes) == 1 or whole_rows) and all(
            GEMM.fits(x.geometry) and is_exact_in_half(x.scales) for x in layers
        ):
            for layer in layers:
                layer.stored_as = GEMM
            self.quantization_config = gemm_config(model, sizes.pop() if len(sizes) == 1 else -1)
            model.config.quantization_config = self.quantization_config
            if (text := model.config.get_text_config(decoder=True)) is not model.config:
                vars(text).pop("quantization_config", None)
            vars(model)["quantization_method"] = self.quantization_config.quant_method

    def _dequantize(self, model: PreTrainedModel, dtype: torch.dtype | None = None) -> PreTrainedModel:
        for path, layer in awq_layers(model).items():
            dense = nn.Linear(layer.in_features, layer.out_features, layer.bias is not None, device="meta")
            dense.weight = nn.Parameter(layer.unpack().dequantize().to(model.dtype).contiguous())
            if layer.bias is not None:
                dense.bias = nn.Parameter(layer.bias.to(model.dtype))
            model.set_submodule(path, dense)
        return model if dtype is None else model.to(dtype)

    def is_serializable(self, *_: Any, **__: Any) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return False

    @property
    def is_compileable(self) -> bool:
        return True


def gemm_config(model: PreTrainedModel, group_size: int) -> configs.AwqConfig:
    head = model.get_output_embeddings()
    dense = [path for path, module in model.named_modules() if isinstance(module, nn.Linear) and module is not head]
    return configs.AwqConfig(group_size=group_size, modules_to_not_convert=dense or None)


def _placeholder(stored: Stored) -> Tensor:
    """An empty tensor of the stored dtype, which stops transformers from casting what it loads there."""
    return torch.empty(
        stored.shape, dtype=stored.dtype if isinstance(stored.dtype, torch.dtype) else None, device="meta"
    )


class _StoredLinear(nn.Module):
    """Receives a layer's tensors from transformers, as they lie in the files."""

    def __init__(self, plan: LayerPlan) -> None:
        super().__init__()
        self.plan = plan
        for name, stored in plan.tensors.items():
            self.register_buffer(name, _placeholder(stored))

    def repacked(self, path: str) -> AwqLinear:
        tensors = dict(self.named_buffers())
        for name, tensor in tensors.items():
            where = f"{path}.{name} in {self.plan.tensors[name].file}"
            if tensor.is_meta:
                raise CheckpointError(f"{where} was offloaded, which 4-bit layers cannot be. Drop offload_buffers.")
            if tensor.is_floating_point() and not bool(tensor.isfinite().all()):
                raise CheckpointError(f"{where} holds NaN or infinity. Download it again, or quantise the model again.")
        try:
            weight = self.plan.format.read(tensors, self.plan.geometry)
        except ValueError as error:
            file = next(iter(self.plan.tensors.values())).file
            raise CheckpointError(
                f"{path} in {file} is no valid {self.plan.format.name} layer: {error}. "
                "Check that config.json belongs to these weights."
            ) from error
        layer = AwqLinear(weight, tensors.get("bias"), self.plan.format).train(self.training)
        if hook := getattr(self, "_hf_hook", None):
            from accelerate.hooks import add_hook_to_module

            add_hook_to_module(layer, hook)
        return layer


def _take_over(method: str, read: Callable[[dict[str, Any]], Any]) -> None:
    """Handle the checkpoints of `method` that `read` accepts, and pass on the rest to whoever had them."""
    stock_config: Any = AUTO_QUANTIZATION_CONFIG_MAPPING[method]
    stock_quantizer: Any = AUTO_QUANTIZER_MAPPING[method]

    class Config(stock_config):  # type: ignore[misc]
        def __new__(cls, *args: Any, **kwargs: Any) -> Any:
            return stock_config(*args, **kwargs)

        @classmethod
        def from_dict(cls, settings: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
            ours = None if args or kwargs else read(settings)
            return ours if ours is not None else stock_config.from_dict(settings, *args, **kwargs)

    class Chooser(stock_quantizer):  # type: ignore[misc]
        def __new__(cls, config: Any, **kwargs: Any) -> Any:
            wanted = kwargs.get("pre_quantized", True) and not getattr(config, "dequantize", False)
            if wanted and (ours := read(config.to_dict())) is not None:
                return Quantizer(ours, **kwargs)
            if isinstance(config, configs.CompressedTensorsConfig):
                config = stock_config.from_dict(config.to_dict() | config.get_loading_attributes())
            return stock_quantizer(config, **kwargs)

    AUTO_QUANTIZATION_CONFIG_MAPPING[method] = Config
    AUTO_QUANTIZER_MAPPING[method] = cast(Any, Chooser)


def register() -> None:
    _take_over("awq", configs.read_awq)
    _take_over("compressed-tensors", configs.read_compressed)
