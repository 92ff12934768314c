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
_RUN_TIME_EXTRAS = ("rotation", "activation", "adapter")  # of GPTQModel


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
    _refuse(_gptqmodel_extra(settings))
    bits = settings.get("bits", settings.get("w_bit", 4))
    if _whole(bits) != 4:
        raise CheckpointError(
            f"The quantization_config in config.json has bits={bits!r}, but only 4-bit AWQ can be read. "
            "Use a 4-bit checkpoint, or quantise the original model with `accelerate-awq quantize`."
        )
    size = _group_size(settings.get("group_size", settings.get("q_group_size", 128)))
    if (version := _awq_version(settings)) not in _AWQ_FORMATS:
        return None
    return AwqConfig(
        group_size=size,
        zero_point=_text(settings.get("zero_point", True)) != "false",
        modules_to_not_convert=settings.get("modules_to_not_convert"),
        format=version,
    )


def read_compressed(settings: dict[str, Any]) -> CompressedTensorsConfig | None:
    """Our config for `settings`, or None if the model is anything but W4A16."""
    settings = settings.get("quantization_config", settings)
    if _beyond_w4a16(settings):
        return None
    _refuse(_compressed_extra(settings))
    return CompressedTensorsConfig(settings)


def read_gptq(settings: dict[str, Any]) -> GPTQConfig | None:
    """Our config for `settings`, or None if the model is anything but 4-bit GPTQ."""
    if _beyond_gptq(settings):
        _refuse(_first_set(settings, _RUN_TIME_EXTRAS))
        return None
    _refuse(_gptqmodel_extra(settings))
    return GPTQConfig(settings)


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


def foreign_setting(settings: Any) -> str | None:
    """The setting for which `read_settings` leaves a checkpoint to another package."""
    method = _text(settings.get("quant_method")) if isinstance(settings, dict) else None
    if method == "compressed-tensors":
        return _beyond_w4a16(settings.get("quantization_config", settings))
    if method == "awq":
        return None if _awq_version(settings) in _AWQ_FORMATS else _named("version", _awq_version(settings))
    return _beyond_gptq(settings) if method == "gptq" else method and _named("quant_method", method)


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


def _refuse(setting: str | None) -> None:
    """transformers drops the settings that it does not know, so its own loaders would compute these wrongly too."""
    if setting:
        raise CheckpointError(
            f"The quantization_config in config.json has {setting}, which changes the arithmetic and which "
            "accelerate_awq does not implement. Use the tool that wrote the checkpoint, or one made without it."
        )


def _gptqmodel_extra(settings: dict[str, Any]) -> str | None:
    """GPTQModel writes these for AWQ as for GPTQ. A `dynamic` rule may skip layers, or say what the tensors show."""
    if _text(settings.get("pack_dtype") or "int32") != "int32":
        return _named("pack_dtype", settings["pack_dtype"])
    same = {"bits": 4, "group_size": _whole(settings.get("group_size", 128))}
    for pattern, rule in (settings.get("dynamic") or {}).items():
        if not pattern.startswith("-:"):
            changed = (_named(name, rule[name]) for name in same if _whole(rule.get(name, same[name])) != same[name])
            if found := next(changed, None) or _first_set(rule, _RUN_TIME_EXTRAS):
                return f"a rule in dynamic with {found}"
    return _first_set(settings, (*_RUN_TIME_EXTRAS, "is_marlin_format"))


def _compressed_extra(settings: dict[str, Any]) -> str | None:
    """A transform that was folded into the weights leaves nothing to do at run time."""
    for transform in ((settings.get("transform_config") or {}).get("config_groups") or {}).values():
        places = {_text(use.get("location")) for use in transform.get("apply") or [{}]}
        if not places <= {"weight_input", "weight_output"}:
            return "a transform_config"
    return (
        None
        if _text((settings.get("sparsity_config") or {}).get("format", "dense")) == "dense"
        else "a sparsity_config"
    )


def _beyond_w4a16(settings: dict[str, Any]) -> str | None:
    if not (groups := settings.get("config_groups")):
        return "no config_groups"
    # Some releases of llm-compressor leave the status at "frozen" when they pack.
    status = settings.get("quantization_status", "compressed")
    found: list[tuple[str, object, tuple[str, ...]]] = [("quantization_status", status, ("compressed", "frozen"))]
    for group in groups.values():
        if not isinstance(group, dict) or not isinstance(weights := group.get("weights"), dict):
            return "a group without weights"
        if extra := _first_set(group, ("input_activations", "output_activations")):
            return extra
        found += [
            ("format", group.get("format") or settings.get("format"), ("pack-quantized",)),
            ("num_bits", _whole(weights.get("num_bits")), ("4",)),
            ("type", weights.get("type", "int"), ("int",)),
            ("strategy", weights.get("strategy"), ("group", "channel", "none")),
            ("actorder", weights.get("actorder"), ("none", "false", "weight", "static")),
        ]
    unknown = (_named(name, value) for name, value, known in found if _text(value) not in known)
    return next(unknown, None) or _first_set(settings, ("kv_cache_scheme",))


def _beyond_gptq(settings: dict[str, Any]) -> str | None:
    if _whole(settings.get("bits")) != 4:
        return _named("bits", settings.get("bits"))
    return None if _gptq_format(settings) else _named("format", settings.get("checkpoint_format") or settings["format"])


def _first_set(settings: dict[str, Any], names: tuple[str, ...]) -> str | None:
    given = (name for name in names if settings.get(name) and _text(settings[name]) not in ("none", "false"))
    return next((name if isinstance(settings[name], dict) else _named(name, settings[name]) for name in given), None)


def _named(name: str, value: object) -> str:
    return f"{name}={getattr(value, 'value', value)!r}"


def _awq_version(settings: dict[str, Any]) -> str:
    if _text(settings.get("backend")) == "llm-awq":
        return "llm-awq"
    return _text(settings.get("version") or settings.get("format") or settings.get("checkpoint_format") or "gemm")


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
