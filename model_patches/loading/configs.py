"""Quantisation settings in all their spellings, and what they say about the tensors."""

import copy
import re
from collections.abc import Callable, Iterator, Sequence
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
_BITS = (4, 8)
_AUTO_ROUND_PACKINGS = {
    **dict.fromkeys(("auto", "auto_round:auto_gptq", "auto_round:gptq"), "gptq"),
    **dict.fromkeys(("auto_round", "auto_round:gptqmodel"), "gptq_v2"),
    **dict.fromkeys(("auto_round:auto_awq", "auto_round:awq"), "gemm"),
}


@dataclass(frozen=True)
class Scheme:
    """A way in which the config allows a layer to be stored. A group size of -1 means one group."""

    format: Format
    group_size: int
    bits: int = 4


# transformers compares the *names* of config classes when the caller passes one too, so ours keep the stock names.
class AwqConfig(stock.AwqConfig):
    lm_head = False  # whether it is quantised
    dynamic: dict[str, dict[str, Any]] | None = None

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
            **{name: given for name in ("lm_head", "dynamic") if (given := getattr(self, name))},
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
    _refuse(_gptqmodel_extra(settings, (4,)))
    bits = settings.get("bits", settings.get("w_bit", 4))
    if _whole(bits) != 4:
        raise CheckpointError(
            f"The quantization_config in config.json has bits={bits!r}, but only 4-bit AWQ can be read. "
            "Use a 4-bit checkpoint, or quantise the original model with `accelerate-awq quantize`."
        )
    size = _group_size(settings.get("group_size", settings.get("q_group_size", 128)))
    if (version := _awq_version(settings)) not in _AWQ_FORMATS:
        return None
    config = AwqConfig(
        group_size=size,
        zero_point=_text(settings.get("zero_point", True)) != "false",
        modules_to_not_convert=settings.get("modules_to_not_convert"),
        format=version,
    )
    config.lm_head, config.dynamic = _text(settings.get("lm_head")) == "true", settings.get("dynamic")
    return config


def read_compressed(settings: dict[str, Any]) -> CompressedTensorsConfig | None:
    """Our config for `settings`, or None if the model is anything but W4A16, with or without 8-bit layers."""
    settings = settings.get("quantization_config", settings)
    if _beyond_w4a16(settings):
        return None
    _refuse(_compressed_extra(settings))
    return CompressedTensorsConfig(settings)


def read_gptq(settings: dict[str, Any]) -> GPTQConfig | None:
    """Our config for `settings`, or None if the model is anything but 4-bit GPTQ, with or without 8-bit layers."""
    if _beyond_gptq(settings):
        _refuse(_first_set(settings, _RUN_TIME_EXTRAS))
        return None
    _refuse(_gptqmodel_extra(settings, _BITS))
    return GPTQConfig(settings)


def read_auto_round(settings: dict[str, Any]) -> Config | None:
    """AutoRound's tensors are those of GPTQ or AWQ, and so is our config for them."""
    if _beyond_auto_round(settings):
        return None
    usual, packing = _in_gptqmodel_s_words(settings), _AUTO_ROUND_PACKINGS[_packing(settings)]
    return read_awq(usual) if packing == "gemm" else read_gptq(usual | {"checkpoint_format": packing})


READERS: dict[str, Callable[[dict[str, Any]], Config | None]] = {
    "awq": read_awq,
    "compressed-tensors": read_compressed,
    "gptq": read_gptq,
    "auto-round": read_auto_round,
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
    if method == "auto-round":
        return _beyond_auto_round(settings) or _beyond_gptq(_in_gptqmodel_s_words(settings))
    if method == "awq":
        return None if _awq_version(settings) in _AWQ_FORMATS else _named("version", _awq_version(settings))
    return _beyond_gptq(settings) if method == "gptq" else method and _named("quant_method", method)


def schemes(config: Config) -> list[Scheme]:
    if isinstance(config, GPTQConfig):
        layout = _gptq_format(config.settings) or formats.GPTQ
        return [Scheme(layout, _group_size(size), _whole(bits) or 4) for bits, size in _sizes(config.settings)]
    if isinstance(config, AwqConfig):
        # Only gemv_fast has an int16 qweight, so it is recognised under any label.
        allowed = (*_AWQ_FORMATS[_text(config.format)], formats.GEMV_FAST, formats.LLM_AWQ)
        return [Scheme(layout, _group_size(size)) for _, size in _sizes(config.to_dict()) for layout in allowed]
    found = []
    for group in config.settings["config_groups"].values():
        weights = group["weights"]
        symmetric = _text(weights.get("symmetric", True)) == "true"
        layouts = (formats.SYMMETRIC,) * symmetric + (formats.ASYMMETRIC, formats.ASYMMETRIC_SIGNED)
        size, bits = _group_size(weights.get("group_size") or -1), _whole(weights["num_bits"]) or 4
        found += [Scheme(layout, size, bits) for layout in layouts]
    return found


def has_cache_scales(config: Config) -> bool:
    return isinstance(config, CompressedTensorsConfig) and bool(_first_set(config.settings, ("kv_cache_scheme",)))


def note_changes(config: Config, unpacked: Sequence[str]) -> None:
    """Make `config` true of the loaded model, which has no scales for its cache, and these layers as floats."""
    if isinstance(config, AwqConfig):
        config.modules_to_not_convert = [*(config.modules_to_not_convert or ()), *unpacked] or None
    elif isinstance(config, CompressedTensorsConfig):
        config.settings |= {"kv_cache_scheme": None} if has_cache_scales(config) else {}
        config.settings |= {"ignore": [*(config.settings.get("ignore") or ()), *unpacked]} if unpacked else {}
    elif unpacked:
        skipped: dict[str, object] = {f"-:{re.escape(path)}$": {} for path in unpacked}
        config.settings["dynamic"] = skipped | (config.settings.get("dynamic") or {})  # the first match counts


def _refuse(setting: str | None) -> None:
    """transformers drops the settings that it does not know, so its own loaders would compute these wrongly too."""
    if setting:
        raise CheckpointError(
            f"The quantization_config in config.json has {setting}, which changes the arithmetic and which "
            "accelerate_awq does not implement. Use the tool that wrote the checkpoint, or one made without it."
        )


def _gptqmodel_extra(settings: dict[str, Any], known_bits: tuple[int, ...]) -> str | None:
    """GPTQModel writes these for AWQ as for GPTQ."""

    def extra(given: dict[str, Any]) -> str | None:
        if _text(given.get("pack_dtype") or "int32") != "int32":
            return _named("pack_dtype", given["pack_dtype"])
        return _first_set(given, (*_RUN_TIME_EXTRAS, "is_marlin_format"))

    for rule in _rules(settings):
        if found := extra(rule) if _whole(rule.get("bits", 4)) in known_bits else _named("bits", rule["bits"]):
            return f"a rule in dynamic with {found}"
    return extra(settings)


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
            ("num_bits", _whole(weights.get("num_bits")), ("4", "8")),
            ("type", weights.get("type", "int"), ("int",)),
            ("strategy", weights.get("strategy"), ("group", "channel", "none")),
            ("actorder", weights.get("actorder"), ("none", "false", "weight", "static", "true", "group", "dynamic")),
        ]
    found.append(("num_bits", min(_whole(group["weights"].get("num_bits")) or 0 for group in groups.values()), ("4",)))
    return next((_named(name, value) for name, value, known in found if _text(value) not in known), None)


def _beyond_gptq(settings: dict[str, Any]) -> str | None:
    if _whole(settings.get("bits")) not in _BITS or all(_whole(bits) != 4 for bits, _ in _sizes(settings)):
        return _named("bits", settings.get("bits"))
    return None if _gptq_format(settings) else _named("format", settings.get("checkpoint_format") or settings["format"])


def _beyond_auto_round(settings: dict[str, Any]) -> str | None:
    if _packing(settings) not in _AUTO_ROUND_PACKINGS:
        return _named("packing_format", _packing(settings))
    for layer in (settings, *(settings.get("extra_config") or {}).values()):
        if (_whole(layer.get("act_bits")) or 16) < 16:
            return _named("act_bits", layer["act_bits"])
        if (bits := _whole(layer.get("bits")) or 4) < 16:
            if bits not in _BITS:
                return _named("bits", bits)
            if _text(layer.get("data_type") or "int") not in ("int", "int_sym", "int_asym"):
                return _named("data_type", layer["data_type"])
        if rotation := _first_set(layer, ("rotation_config", "spinquant_config", "hadamard_config")):
            return rotation
    return None


def _packing(settings: dict[str, Any]) -> str:
    return _text(settings.get("packing_format") or settings.get("backend") or "auto")


def _in_gptqmodel_s_words(settings: dict[str, Any]) -> dict[str, Any]:
    """AutoRound's `extra_config` has a layer's name or a pattern for a key, and 16 bits for what it leaves out."""
    shared = ("bits", "group_size", "sym")
    dynamic: dict[str, object] = {}
    for name, layer in (settings.get("extra_config") or {}).items():
        pattern = f"{re.escape(name)}$" if re.fullmatch(r"[\w.]+", name) else f".*(?:{name})"
        rule = {key: layer[key] for key in shared if key in layer}
        dynamic |= {f"+:{pattern}": rule} if (_whole(layer.get("bits")) or 4) < 16 else {f"-:{pattern}": {}}
    usual = {key: settings[key] for key in shared if key in settings} | {"quant_method": "gptq", "desc_act": False}
    return usual | {"dynamic": dynamic or None, "lm_head": "+:lm_head$" in dynamic}


def _rules(settings: dict[str, Any]) -> list[dict[str, Any]]:
    """GPTQModel's `dynamic` rules, but for those that skip layers. The tensors show which one a layer follows."""
    return [rule for pattern, rule in (settings.get("dynamic") or {}).items() if not pattern.startswith("-:")]


def _sizes(settings: dict[str, Any]) -> Iterator[tuple[object, object]]:
    """The bits and the group size of ordinary layers, and then those of each rule."""
    for rule in ({}, *_rules(settings)):
        yield rule.get("bits", settings.get("bits")), rule.get("group_size", settings.get("group_size", 128))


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
