"""Rewrite a 4-bit checkpoint as AWQ's `gemm`, one file at a time, without building the model's weights."""

import json
import math
import shutil
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers import PreTrainedModel

from accelerate_awq.custom_ops.weights.packing import QuantizedWeight
from accelerate_awq.model_patches.errors import CheckpointError, MissingWeights
from accelerate_awq.model_patches.formats import GEMM
from accelerate_awq.model_patches.loading import configs
from accelerate_awq.model_patches.loading.files import Stored, read_headers, read_tensors, weight_files
from accelerate_awq.model_patches.loading.gemm_config import config_for, float_layers, warn_of_group_size
from accelerate_awq.model_patches.loading.mtp_tensors import MtpTensors, float_matrices
from accelerate_awq.model_patches.loading.plan import CODE_TENSORS, LayerPlan, Plan, plan_loading
from accelerate_awq.model_patches.loading.pretrained import auto_classes, check_folder
from accelerate_awq.model_patches.loading.sentence_config import copy_sentence_config
from accelerate_awq.model_patches.loading.settings import (
    WEIGHT_ENDINGS,
    quantization_settings,
    read_config,
    read_json,
    readable,
)
from accelerate_awq.model_patches.loading.unused_tensors import CACHE_SCALE

_REWRITTEN = ("config.json", "quant_config.json", "quantize_config.json", "recipe.yaml")


@dataclass
class Conversion:
    origin: str
    layers: int
    group_size: int
    rounded: dict[str, float] = field(default_factory=dict)  # tensors that 16 bits changed, and by what share at most
    dropped: list[str] = field(default_factory=list)  # tensors that generating text does not need


def convert_folder(source: Path, destination: Path, trust_remote_code: bool | None = None) -> Conversion:
    model, plan, stored, schemes = _plan(source, trust_remote_code)
    origin = ", ".join(sorted({layer.format.name for layer in plan.layers.values()}))
    result = Conversion(origin, len(plan.layers), _common_group(plan))
    warn_of_group_size(result.group_size)
    mtp = MtpTensors.among(stored, schemes) or MtpTensors()
    mtp_tensors = mtp.for_checkpoint([configs.Scheme(GEMM, result.group_size)])
    result.dropped = _unconvertible(plan, mtp, result)
    owned = {part.key for layer in (*plan.layers.values(), *plan.unpacked.values()) for part in layer.tensors.values()}
    owned.update(result.dropped, mtp.stored)
    layers_in = defaultdict(list)
    for layer in plan.layers.values():
        layers_in[_codes(layer).file].append(layer)

    destination.mkdir()
    files, size = sorted({part.file for part in stored.values()}), 0
    places: dict[str, str] = {}
    for number, file in enumerate(files, 1):
        tensors = read_tensors({key: part for key, part in stored.items() if part.file == file and key not in owned})
        if file == files[-1]:
            tensors |= mtp_tensors
        for layer in layers_in[file]:
            tensors |= _as_gemm(layer, result)
        for layer in plan.unpacked.values():
            tensors |= _as_floats(layer, model.dtype, result) if _codes(layer).file == file else {}
        name = f"model-{number:05}-of-{len(files):05}.safetensors" if len(files) > 1 else "model.safetensors"
        save_file({key: tensor.contiguous() for key, tensor in tensors.items()}, destination / name, {"format": "pt"})
        places |= dict.fromkeys(tensors, name)
        size += sum(tensor.nbytes for tensor in tensors.values())
    if len(files) > 1:
        index = {"metadata": {"total_size": size}, "weight_map": places}
        (destination / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))

    settings = _settings(model, plan, mtp_tensors, result)
    config = read_json(source / "config.json") | {"quantization_config": settings.to_dict()}
    for part in (config, config.get("text_config", {})) if settings.lm_head else ():
        part["tie_word_embeddings"] = False
    config.get("text_config", {}).pop("quantization_config", None)
    config.pop("transformers_weights", None)  # it names the source's file
    (destination / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    with readable(str(source)) as folder:
        for file in Path(folder).iterdir():
            if file.is_file() and file.name not in _REWRITTEN and not file.name.endswith(WEIGHT_ENDINGS):
                shutil.copyfile(file, destination / file.name)
    copy_sentence_config(str(source), destination)
    return result


def _plan(
    source: Path, trust_remote_code: bool | None
) -> tuple[PreTrainedModel, Plan, dict[str, Stored], list[configs.Scheme]]:
    """With all of the files' tensors. Of those that transformers merges, as float experts, a plan has only one."""
    check_folder(str(source))
    config = read_config(str(source), {}, trust_remote_code)
    settings = quantization_settings(str(source), config, {}) or getattr(config, "quantization_config", None)
    if (ours := configs.read_settings(settings)) is None:
        setting = configs.foreign_setting(settings)
        cure = f"Its config has {setting}." if setting else "For an unquantised model, use `accelerate-awq quantize`."
        raise CheckpointError(f"{source} is no plain 4-bit AWQ, compressed-tensors or GPTQ checkpoint. {cure}")
    stored = read_headers(weight_files(source) or _shards_without_index(source))
    faults = []
    for auto_class in auto_classes(config):
        with torch.device("meta"):
            model = auto_class.from_config(config, trust_remote_code=trust_remote_code)
        try:
            return model, plan_loading(model, stored, ours), stored, configs.schemes(ours)
        except MissingWeights as error:
            faults.append(error)
    raise faults[0]


def _unconvertible(plan: Plan, mtp: MtpTensors, result: Conversion) -> list[str]:
    """Scales for a rounded cache, which `gemm` cannot announce, and unused parts that are packed in another way."""
    keys = [key for name in plan.unused if (key := plan.found[name].key) not in mtp.stored]
    is_same = {(layer.format, layer.geometry.group_size) for layer in plan.layers.values()} == {
        (GEMM, result.group_size)
    }
    if not is_same and any(key.endswith(CODE_TENSORS) for key in keys):
        return keys
    return list(filter(CACHE_SCALE.search, keys))


def _settings(
    model: PreTrainedModel, plan: Plan, mtp_tensors: dict[str, Tensor], result: Conversion
) -> configs.AwqConfig:
    def in_files(path: str) -> str:
        names = (f"{path}.{leaf}" for leaf in ("weight", *CODE_TENSORS, "down_proj"))
        return next((plan.found[name].key.rpartition(".")[0] for name in names if name in plan.found), path)

    dense = [path for path in float_layers(model) if path not in plan.layers]
    unused = [part for name in plan.unused if (part := plan.found[name]).key not in result.dropped]
    others = [
        part.key.removesuffix(".weight") for part in unused if part.key.endswith(".weight") and len(part.shape) == 2
    ]
    others += float_matrices(mtp_tensors)
    packed = [part.key.rpartition(".")[0] for part in plan.found.values() if part.key.endswith(CODE_TENSORS)]
    has_packed_head = any(model.get_submodule(path) is model.get_output_embeddings() for path in plan.layers)
    spellings = [(dense, list(plan.layers)), ([*map(in_files, dense), *others], packed)]
    return config_for(result.group_size, spellings, has_packed_head)


def _shards_without_index(source: Path) -> list[Path]:
    """transformers cannot open these. They are unambiguous as long as no tensor stands in two of them."""
    files = sorted(source.glob("model*.safetensors")) or sorted(source.glob("pytorch_model*.bin"))
    first: dict[str, Path] = {}
    for file in files:
        for key in read_headers([file]):
            if first.setdefault(key, file) != file:
                raise CheckpointError(
                    f"Both {first[key].name} and {file.name} in {source} hold {key}, and no index says which counts. "
                    "Move the stray file away, or download model.safetensors.index.json."
                )
    return files


def _common_group(plan: Plan) -> int:
    """`gemm` has one group size. A larger group is the same as several smaller ones with equal scales."""
    sizes = [layer.geometry for layer in plan.layers.values()]
    whole_rows = all(size.groups == 1 for size in sizes) and len({size.inputs for size in sizes}) > 1
    return -1 if whole_rows else math.gcd(*(size.group_size for size in sizes))


def _as_gemm(layer: LayerPlan, result: Conversion) -> dict[str, Tensor]:
    path, weight, bias = _read_layer(layer)
    if weight.order is not None:
        size = layer.geometry
        trait = "a short last group" if size.inputs % size.group_size else "reordered groups (desc_act or actorder)"
        raise CheckpointError(
            f"{path} has {'8 bits' if size.bits == 8 else trait}, which gemm cannot hold. Load it as it is."
        )
    if not GEMM.fits(layer.geometry):
        raise CheckpointError(
            f"{path} has {weight.out_features} outputs, and gemm needs a multiple of 8. Load it as it is."
        )
    if result.group_size not in (-1, weight.group_size):
        parts = (
            part.repeat_interleave(weight.group_size // result.group_size, 0) for part in (weight.zeros, weight.scales)
        )
        weight = QuantizedWeight(weight.qweight, next(parts), next(parts), result.group_size)
    tensors = GEMM.write(weight) | ({} if bias is None else {"bias": bias})
    for name, exact in tensors.items():
        if exact.is_floating_point():
            tensors[name] = exact.half()
            if not math.isfinite(error := _error(tensors[name], exact)):
                raise CheckpointError(f"{path}.{name} has values beyond float16, which gemm needs. Load it as it is.")
            if error:
                result.rounded[f"{path}.{name}"] = error
    return {f"{path}.{name}": tensor for name, tensor in tensors.items()}


def _as_floats(layer: LayerPlan, dtype: torch.dtype, result: Conversion) -> dict[str, Tensor]:
    path, weight, _ = _read_layer(layer)
    rounded = (exact := weight.dequantize()).to(dtype)
    if error := _error(rounded, exact):
        result.rounded[f"{path}.weight"] = error
    return {f"{path}.weight": rounded}


def _read_layer(layer: LayerPlan) -> tuple[str, QuantizedWeight, Tensor | None]:
    path = _codes(layer).key.rpartition(".")[0]
    weight, bias = layer.read(path, read_tensors(layer.tensors))
    if bias is not None and layer.has_extra_bias:
        raise CheckpointError(f"{path} has a bias that config.json does not announce. Load it as it is.")
    return path, weight, bias


def _error(rounded: Tensor, exact: Tensor) -> float:
    return float((rounded.float() - exact.float()).abs().max() / exact.float().abs().max().clamp(min=1e-30))


def _codes(layer: LayerPlan) -> Stored:
    return next(part for name, part in layer.tensors.items() if name in CODE_TENSORS)
