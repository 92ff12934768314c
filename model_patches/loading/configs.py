"""Quantisation settings in all their spellings, and what they say about the tensors."""

import copy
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


def read_awq(settings: dict[str, Any]) -> AwqConfig | None:
    """Our config for `settings`, or None if the layout is not one that we read."""
    bits = settings.get("bits", settings.get("w_bit", 4))
    group_size = settings.get("group_size", settings.get("q_group_size", 128))
    if _whole(bits) != 4:
        raise CheckpointError(
            f"The quantization_config in config.json has bits={bits!r}, but only 4-bit AWQ can be read. "
            "Use a 4-bit checkpoint, or quantise the original model with `accelerate-awq quantize`."
        )
    size = _whole(group_size)
    if size is None or not (size > 0 or size == -1):
        raise CheckpointError(
            f"The quantization_config in config.json has group_size={group_size!r}. "
            "Set it to the size that the model was quantised with: a positive whole number, or -1."
        )
    version = _text(settings.get("version") or settings.get("format") or settings.get("checkpoint_format") or "gemm")
    if _text(settings.get("backend")) == "llm-awq":
        version = "llm-awq"
    if version not in _AWQ_FORMATS:
        return None
    return AwqConfig(
        group_size=size,
        zero_point=settings.get("zero_point", True),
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
        and settings.get("quantization_status", "compressed") == "compressed"
        and not (settings.get("kv_cache_scheme") or settings.get("transform_config"))
        and sparsity.get("format", "dense") == "dense"
        and all(_is_w4a16(group, settings.get("format")) for group in groups)
    ):
        return CompressedTensorsConfig(settings)
    return None


def schemes(config: AwqConfig | CompressedTensorsConfig) -> list[Scheme]:
    if isinstance(config, AwqConfig):
        # Only gemv_fast has an int16 qweight, so it is recognised under any label.
        allowed = (*_AWQ_FORMATS[_text(config.format)], formats.GEMV_FAST, formats.LLM_AWQ)
        return [Scheme(layout, config.group_size) for layout in allowed]
    found = []
    for group in config.settings["config_groups"].values():
        weights = group["weights"]
        symmetric = weights.get("symmetric", True)
        layouts = (formats.SYMMETRIC,) * symmetric + (formats.ASYMMETRIC, formats.ASYMMETRIC_SIGNED)
        found += [Scheme(layout, weights.get("group_size") or -1) for layout in layouts]
    return found


def _is_w4a16(group: Any, default_format: str | None) -> bool:
    weights = group.get("weights") if isinstance(group, dict) else None
    return (
        isinstance(weights, dict)
        and (group.get("format") or default_format) == "pack-quantized"
        and not (group.get("input_activations") or group.get("output_activations"))
        and (weights.get("num_bits"), weights.get("type", "int")) == (4, "int")
        and weights.get("strategy") in ("group", "channel", None)
        and weights.get("actorder") in (None, False, "weight", "static")
    )


def _text(value: Any) -> str:
    return str(getattr(value, "value", value)).strip().lower()


def _whole(value: Any) -> int | None:
    try:
        return int(float(value)) if float(value).is_integer() else None
    except (TypeError, ValueError):
        return None
