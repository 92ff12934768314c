"""Rewrite a 4-bit checkpoint as AWQ's `gemm`, one file at a time, without building the model's weights."""

import json
import math
import shutil
import zipfile
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from accelerate_awq.custom_ops.packing import QuantizedWeight
from accelerate_awq.model_patches.errors import CheckpointError
from accelerate_awq.model_patches.formats import GEMM
from accelerate_awq.model_patches.loading import configs
from accelerate_awq.model_patches.loading.files import Stored, read_headers, weight_files
from accelerate_awq.model_patches.loading.plan import CODE_TENSORS, LayerPlan, Plan, plan_loading
from accelerate_awq.model_patches.loading.pretrained import auto_class, check_folder
from accelerate_awq.model_patches.loading.settings import quantization_settings, read_config, read_json

_REWRITTEN = ("config.json", "quant_config.json", "quantize_config.json", "recipe.yaml")
_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".gguf", ".index.json")


@dataclass
class Conversion:
    origin: str
    layers: int
    group_size: int
    rounded: dict[str, float] = field(default_factory=dict)  # tensors that float16 changed, and by what share at most


def convert_folder(source: Path, destination: Path) -> Conversion:
    plan, stored = _plan(source)
    origin = ", ".join(sorted({layer.format.name for layer in plan.layers.values()}))
    result = Conversion(origin, len(plan.layers), _common_group(plan))
    owned = {part.key for layer in plan.layers.values() for part in layer.tensors.values()}
    layers_in = defaultdict(list)
    for layer in plan.layers.values():
        layers_in[_codes(layer).file].append(layer)

    destination.mkdir()
    files, size = sorted({part.file for part in stored.values()}), 0
    places: dict[str, str] = {}
    for number, file in enumerate(files, 1):
        tensors = {key: _read(part) for key, part in stored.items() if part.file == file and key not in owned}
        for layer in layers_in[file]:
            tensors |= _as_gemm(layer, result)
        name = f"model-{number:05}-of-{len(files):05}.safetensors" if len(files) > 1 else "model.safetensors"
        save_file({key: tensor.contiguous() for key, tensor in tensors.items()}, destination / name, {"format": "pt"})
        places |= dict.fromkeys(tensors, name)
        size += sum(tensor.nbytes for tensor in tensors.values())
    if len(files) > 1:
        index = {"metadata": {"total_size": size}, "weight_map": places}
        (destination / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))

    dense = [part.key.removesuffix(".weight") for part in plan.dense]
    settings = configs.AwqConfig(group_size=result.group_size, modules_to_not_convert=dense or None).to_dict()
    config = read_json(source / "config.json") | {"quantization_config": settings}
    config.get("text_config", {}).pop("quantization_config", None)
    config.pop("transformers_weights", None)  # it names the source's file
    (destination / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    for file in source.iterdir():
        if file.is_file() and file.name not in _REWRITTEN and not file.name.endswith(_WEIGHTS):
            shutil.copyfile(file, destination / file.name)
    return result


def _plan(source: Path) -> tuple[Plan, dict[str, Stored]]:
    check_folder(str(source))
    config = read_config(str(source), {})
    settings = quantization_settings(str(source), config, {}) or getattr(config, "quantization_config", None)
    if (ours := configs.read_settings(settings)) is None:
        setting = configs.foreign_setting(settings)
        cure = f"Its config has {setting}." if setting else "For an unquantised model, use `accelerate-awq quantize`."
        raise CheckpointError(f"{source} is no plain 4-bit AWQ, compressed-tensors or GPTQ checkpoint. {cure}")
    with torch.device("meta"):
        model = auto_class(config).from_config(config)
    stored = read_headers(weight_files(source) or _shards_without_index(source))
    return plan_loading(model, stored, configs.schemes(ours)), stored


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
    path = _codes(layer).key.rpartition(".")[0]
    given = {name: _read(part) for name, part in layer.tensors.items()}
    weight = layer.read(path, given)
    if weight.order is not None:
        raise CheckpointError(f"{path} has reordered groups (desc_act), which gemm cannot hold. Load it as it is.")
    if not GEMM.fits(layer.geometry):
        raise CheckpointError(
            f"{path} has {weight.out_features} outputs, and gemm needs a multiple of 8. Load it as it is."
        )
    if result.group_size not in (-1, weight.group_size):
        parts = (
            part.repeat_interleave(weight.group_size // result.group_size, 0) for part in (weight.zeros, weight.scales)
        )
        weight = QuantizedWeight(weight.words, next(parts), next(parts), result.group_size)
    tensors = GEMM.write(weight) | {name: given[name] for name in given.keys() & {"bias"}}
    for name, exact in tensors.items():
        if exact.is_floating_point():
            tensors[name] = exact.half()
            error = float((tensors[name].float() - exact.float()).abs().max() / exact.abs().max().clamp(min=1e-30))
            if not math.isfinite(error):
                raise CheckpointError(f"{path}.{name} has values beyond float16, which gemm needs. Load it as it is.")
            if error:
                result.rounded[f"{path}.{name}"] = error
    return {f"{path}.{name}": tensor for name, tensor in tensors.items()}


def _codes(layer: LayerPlan) -> Stored:
    return next(part for name, part in layer.tensors.items() if name in CODE_TENSORS)


def _read(part: Stored) -> Tensor:
    if part.file.suffix == ".safetensors":
        with safe_open(part.file, framework="pt") as opened:
            return opened.get_tensor(part.key)
    tensors = torch.load(part.file, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(part.file))
    return tensors[part.key].clone()
