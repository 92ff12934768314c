"""Quantisation settings in all their spellings, and what they say about the tensors."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from transformers.utils import quantization_config as stock

from accelerate_awq.model_patches import formats
from accelerate_awq.model_patches.errors import CheckpointError
from accelerate_awq.model_patches.formats import Format

_AWQ_FORMATS: dict[str, tuple[Format, ...]] = {
    "gemm": (formats.GEMM,),
    "gemv": (formats.GEMV,),
    "gemv_fast": (),
    "llm-awq": (formats.GEMV, formats.GEMM),  # its export script labels every layout alike
}


@dataclass(frozen=True)
class Scheme:
    """A way in which the config allows a layer to be stored. A group size of -1 means one group."""

    format: Format
    group_size: int


# transformers compares the *names* of config classes when the caller passes one too, so ours keep the stock names.
class AwqConfig(stock.AwqConfig):
    def to_dict(self) -> dict[str, Any]:
        """The keys that AutoAWQ writes, which every reader knows."""
        version = _text(self.format)
        return {
            "quant_method": "awq",
            "bits": self.bits,
            "group_size": self.group_size,
            "zero_point": self.zero_point,
            "modules_to_not_convert": self.modules_to_not_convert,
            **({"version": "gemv", "backend": version} if version == "llm-awq" else {"version": version}),
        }


class CompressedTensorsConfig(stock.CompressedTensorsConfig):
    """The settings as they were written; the stock class cannot be built without the compressed-tensors package."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self.settings = copy.deepcopy(settings)
        self.quant_method = stock.QuantizationMethod.COMPRESSED_TENSORS
        self.quantization_config = None
        self.dequantize = self.use_optimized_inference = False

    def to_dict(self) -> dict[str, Any]:
        return copy.deepcopy(self.settings)

    def to_diff_dict(self) -> dict[str, Any]:
        return self.to_dict()


class GPTQConfig(stock.GPTQConfig):
    """Likewise."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self.settings = copy.deepcopy(settings)
        self.quant_method = stock.QuantizationMethod.GPTQ

    def to_dict(self) -> dict[str, Any]:
        return copy.deepcopy(self.settings)

    def to_diff_dict(self) -> dict[str, Any]:
        return self.to_dict()


Config = AwqConfig | CompressedTensorsConfig | GPTQConfig


def read_awq(settings: dict[str, Any]) -> AwqConfig | None:
    """Our config for `settings`, or None if the layout is not one that we read."""
    bits = settings.get("bits", settings.get("w_bit", 4))
    if _whole(bits) != 4:
        raise CheckpointError(
            f"The quantization_config in config.json has bits={bits!r}, but only 4-bit AWQ can be read. "
            "Use a 4-bit checkpoint, or quantise the original model with `accelerate-awq quantize`."
        )
    size = _group_size(settings.get("group_size", settings.get("q_group_size", 128)))
    version = _text(settings.get("version") or settings.get("format") or settings.get("checkpoint_format") or "gemm")
    if _text(settings.get("backend")) == "llm-awq":
        version = "llm-awq"
    if version not in _AWQ_FORMATS:
        return None
    return AwqConfig(
        group_size=size,
        zero_point=_text(settings.get("zero_point", True)) != "false",
        modules_to_not_convert=settings.get("modules_to_not_convert"),
        format=version,
    )


def read_compressed(settings: dict[str, Any]) -> CompressedTensorsConfig | None:
    """Our config for `settings`, or None if the model is anything but plain W4A16."""
    settings = settings.get("quantization_config", settings)
    groups = list((settings.get("config_groups") or {}).values())
    sparsity = settings.get("sparsity_config") or {}
    if (
        groups
        and _text(settings.get("quantization_status", "compressed")) == "compressed"
        and not (settings.get("kv_cache_scheme") or settings.get("transform_config"))
        and sparsity.get("format", "dense") == "dense"
        and all(_is_w4a16(group, settings.get("format")) for group in groups)
    ):
        return CompressedTensorsConfig(settings)
    return None


def read_gptq(settings: dict[str, Any]) -> GPTQConfig | None:
    """Our config for `settings`, or None if the model is anything but plain 4-bit GPTQ."""
    extras = any(settings.get(name) for name in ("dynamic", "adapter", "rotation", "is_marlin_format"))
    is_plain = _gptq_format(settings) is not None and _text(settings.get("pack_dtype", "int32")) == "int32"
    return GPTQConfig(settings) if _whole(settings.get("bits")) == 4 and is_plain and not extras else None


READERS: dict[str, Callable[[dict[str, Any]], Config | None]] = {
    "awq": read_awq,
    "compressed-tensors": read_compressed,
    "gptq": read_gptq,
}


def read_settings(settings: Any) -> Config | None:
    """Our config for a model's `quantization_config` of any kind, if we can read its checkpoint."""
    settings = settings.to_dict() if hasattr(settings, "to_dict") else settings
    read = READERS.get(_text(settings.get("quant_method"))) if isinstance(settings, dict) else None
    return read(settings) if read else None


def schemes(config: Config) -> list[Scheme]:
    if isinstance(config, GPTQConfig):
        layout = _gptq_format(config.settings) or formats.GPTQ
        return [Scheme(layout, _group_size(config.settings.get("group_size", 128)))]
    if isinstance(config, AwqConfig):
        # Only gemv_fast has an int16 qweight, so it is recognised under any label.
        allowed = (*_AWQ_FORMATS[_text(config.format)], formats.GEMV_FAST, formats.LLM_AWQ)
        return [Scheme(layout, config.group_size) for layout in allowed]
    found = []
    for group in config.settings["config_groups"].values():
        weights = group["weights"]
        symmetric = _text(weights.get("symmetric", True)) == "true"
        layouts = (formats.SYMMETRIC,) * symmetric + (formats.ASYMMETRIC, formats.ASYMMETRIC_SIGNED)
        found += [Scheme(layout, _group_size(weights.get("group_size") or -1)) for layout in layouts]
    return found


def _is_w4a16(group: Any, default_format: str | None) -> bool:
    weights = group.get("weights") if isinstance(group, dict) else None
    return (
        isinstance(weights, dict)
        and _text(group.get("format") or default_format) == "pack-quantized"
        and not (group.get("input_activations") or group.get("output_activations"))
        and (_whole(weights.get("num_bits")), _text(weights.get("type", "int"))) == (4, "int")
        and _text(weights.get("strategy")) in ("group", "channel", "none")
        and _text(weights.get("actorder")) in ("none", "false", "weight", "static")
    )


def _gptq_format(settings: dict[str, Any]) -> Format | None:
    name = _text(settings.get("checkpoint_format") or settings.get("format") or "gptq")
    return {"gptq": formats.GPTQ, "gptq_v2": formats.GPTQ_V2}.get(name)


def _group_size(given: Any) -> int:
    size = _whole(given)
    if size is None or not (size > 0 or size == -1):
        raise CheckpointError(
            f"The quantization_config in config.json has group_size={given!r}. "
            "Set it to the size that the model was quantised with: a positive whole number, or -1."
        )
    return size


def _text(value: Any) -> str:
    return str(getattr(value, "value", value)).strip().lower()


def _whole(value: Any) -> int | None:
    try:
        return int(float(value)) if float(value).is_integer() else None
    except (TypeError, ValueError):
        return None
