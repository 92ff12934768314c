"""Turn a float model's decoder layers into 4-bit ones."""

from torch import nn
from transformers import PreTrainedModel

from accelerate_awq.custom_ops.notices import long_step
from accelerate_awq.model_patches.linear import AwqLinear
from accelerate_awq.model_patches.loading.quantizer import Quantizer, gemm_config
from accelerate_awq.model_patches.quantize.rounding import round_to_nearest

METHODS = ("rtn",)
GROUP_SIZES = (128, 64, 32)


def check_settings(method: str, group_size: int | None) -> None:
    if method not in METHODS:
        raise ValueError(f"The method {method!r} is not available. Use 'rtn', which rounds to the nearest 4-bit value.")
    if group_size is not None and not (type(group_size) is int and (group_size > 0 or group_size == -1)):
        raise ValueError(f"The group size is {group_size!r}. Use 128, 64 or 32, -1 for whole rows, or leave it out.")


def quantize_model(model: PreTrainedModel, method: str, group_size: int | None) -> None:
    """All or nothing: the model changes only once every layer has been rounded."""
    check_settings(method, group_size)
    if getattr(model, "is_quantized", False):
        raise ValueError("This model is already quantised. Run it as it is, or start from the unquantised model.")
    linears = _decoder_linears(model)
    if group_size is None:
        group_size = max(GROUP_SIZES, key=lambda size: sum(x.in_features % size == 0 for x in linears.values()))
        linears = {path: linear for path, linear in linears.items() if linear.in_features % group_size == 0}
    if not linears:
        raise ValueError(
            f"{type(model).__name__} has no nn.Linear in its decoder layers whose widths the AWQ format can hold. "
            "Run it unquantised."
        )
    for path, linear in linears.items():
        _check_layer(path, linear, group_size)

    with long_step(f"Quantising {len(linears)} layers"):
        layers = {path: _quantized(path, linear, group_size) for path, linear in linears.items()}
    for path, layer in layers.items():
        model.set_submodule(path, layer)
    quantizer = Quantizer(gemm_config(model, group_size))
    quantizer.origin = method
    model.config.quantization_config = quantizer.quantization_config
    method_name = quantizer.quantization_config.quant_method
    vars(model).update(hf_quantizer=quantizer, is_quantized=True, quantization_method=method_name)


def _decoder_linears(model: PreTrainedModel) -> dict[str, nn.Linear]:
    """The linear layers inside the decoder's stack, which leaves out the head and any vision tower."""
    stacks = [module for module in model.get_decoder().modules() if isinstance(module, nn.ModuleList)]
    inside = {module for stack in stacks for module in stack.modules()}
    return {
        path: module
        for path, module in model.named_modules()
        if module in inside and isinstance(module, nn.Linear) and module.out_features % 8 == 0
        if path.rpartition(".")[2] not in ("gate", "router")  # a rounded router picks other experts
    }


def _check_layer(path: str, linear: nn.Linear, group_size: int) -> None:
    if linear.weight.is_meta or hasattr(linear, "_hf_hook"):
        raise ValueError(f"{path} is offloaded or spread by a device_map. Load the model on one device to quantise it.")
    if linear.in_features % group_size:
        fitting = [size for size in GROUP_SIZES if linear.in_features % size == 0] or [-1]
        raise ValueError(
            f"The group size {group_size} does not divide the {linear.in_features} inputs of {path}. "
            f"Use {fitting[0]}, or leave it out."
        )


def _quantized(path: str, linear: nn.Linear, group_size: int) -> AwqLinear:
    weight = round_to_nearest(linear.weight.detach(), linear.in_features if group_size == -1 else group_size)
    bias = None if linear.bias is None else linear.bias.detach().half()
    if not all(tensor is None or bool(tensor.isfinite().all()) for tensor in (weight.scales, bias)):
        raise ValueError(f"{path} holds NaN, infinity or values beyond float16. Check the model that you started from.")
    return AwqLinear(weight, bias).train(linear.training)
