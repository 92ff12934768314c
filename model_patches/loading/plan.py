"""Compare a checkpoint's headers with an empty model, before any weight is allocated."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from accelerate_awq.custom_ops.weights.packing import QuantizedWeight
from accelerate_awq.model_patches import hf_compat
from accelerate_awq.model_patches.errors import CheckpointError, MissingWeights
from accelerate_awq.model_patches.formats import FORMATS, Format, Geometry
from accelerate_awq.model_patches.formats.gptq import Gptq
from accelerate_awq.model_patches.heads import in_task_head
from accelerate_awq.model_patches.layers.experts import SeparateExperts, separate_experts
from accelerate_awq.model_patches.layers.linear import is_plain_linear
from accelerate_awq.model_patches.layers.stock_experts import stock_experts
from accelerate_awq.model_patches.loading import configs
from accelerate_awq.model_patches.loading.configs import Scheme
from accelerate_awq.model_patches.loading.files import Stored
from accelerate_awq.model_patches.loading.unused_tensors import unused_tensors

CODE_TENSORS = ("qweight", "weight_packed")
_OF_ONE_EXPERT = re.compile(r"\.experts\.\d+\.\w+\.(qweight|weight_packed|weight)$")
_CURE = "Check that config.json belongs to these weights, or download the checkpoint again."


@dataclass(frozen=True)
class LayerPlan:
    format: Format
    geometry: Geometry
    tensors: dict[str, Stored]  # with the bias, if the layer has one
    has_extra_bias: bool = False  # one that the model's own layer lacks

    def read(self, path: str, tensors: Mapping[str, Tensor]) -> tuple[QuantizedWeight, Tensor | None]:
        """The weight and the bias."""
        for name, tensor in tensors.items():
            if tensor.is_floating_point() and not bool(tensor.isfinite().all()):
                where = f"{path}.{name} in {self.tensors[name].file}"
                raise CheckpointError(f"{where} holds NaN or infinity. Download it again, or quantise the model again.")
        bias = None if self.has_extra_bias and not tensors["bias"].any() else tensors.get("bias")
        try:
            return self.format.read(tensors, self.geometry), bias
        except ValueError as error:
            raise CheckpointError(
                f"{path} in {next(iter(self.tensors.values())).file} is no valid {self.format.name} layer: {error}. "
                "Check that config.json belongs to these weights."
            ) from error


@dataclass(frozen=True)
class Plan:
    layers: dict[str, LayerPlan] = field(default_factory=dict)
    unpacked: dict[str, LayerPlan] = field(default_factory=dict)  # routers and embeddings, which need float weights
    activation_scales: dict[str, Stored] = field(default_factory=dict)
    found: dict[str, Stored] = field(default_factory=dict)  # every tensor, by its name in the model
    unused: list[str] = field(default_factory=list)  # those that nothing here uses


def plan_loading(model: PreTrainedModel, stored: Mapping[str, Stored], config: configs.Config) -> Plan:
    """Decide how each layer is read. Raises unless the files fill every weight of the model, and hold no others.

    Experts that the files hold one by one are made separate layers of `model`.
    """
    _separate_experts(model, stored)
    shapes = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
    modules, allowed = dict(model.named_modules()), configs.schemes(config)
    leaves = {name for layout in FORMATS for name in layout.expected(Geometry(8, 8, 8))}
    known = {f"{path}.{leaf}": True for path in modules for leaf in ("bias", *leaves)} | dict.fromkeys(shapes, True)
    renamed = hf_compat.rename_keys(model, stored, known)
    found = {name: stored[key] for key, (name, _) in renamed.items()}
    reshaped = {name for name, converted in renamed.values() if converted}

    plan = Plan(found=found)
    for path, module in modules.items():
        tensors = {leaf: found[f"{path}.{leaf}"] for leaf in leaves if f"{path}.{leaf}" in found}
        if tensors and len(shapes.get(f"{path}.weight", ())) == 2 and f"{path}.weight" not in found:
            outputs, inputs = shapes.pop(f"{path}.weight")[:: -1 if isinstance(module, Conv1D) else 1]
            layer = _plan_layer(path, inputs, outputs, tensors, allowed)
            shapes |= {f"{path}.{leaf}": tensor.shape for leaf, tensor in tensors.items()}
            if isinstance(layer.format, Gptq) and f"{path}.bias" in found and f"{path}.bias" not in shapes:
                shapes[f"{path}.bias"] = (outputs,)  # AutoGPTQ gives every layer a bias
                layer = replace(layer, has_extra_bias=True)
            is_kept = (is_plain_linear(module) or isinstance(module, Conv1D)) and not _fills_another(model, path, found)
            if f"{path}.bias" in shapes and f"{path}.bias" in found and (is_kept or layer.has_extra_bias):
                tensors["bias"] = found[f"{path}.bias"]
            (plan.layers if is_kept else plan.unpacked)[path] = layer
        elif "scales" in tensors and not list(module.parameters()) and f"{path}.scales" not in shapes:
            plan.activation_scales[path] = tensors["scales"]
            siblings = modules[path.rpartition(".")[0]].children()
            shapes[f"{path}.scales"] = next(((s.out_features,) for s in siblings if isinstance(s, nn.Linear)), ())

    plan.unused.extend(unused_tensors(model, [n for n in found if n not in shapes], configs.has_cache_scales(config)))
    folder = next(iter(stored.values())).file.parent if stored else Path(str(model.name_or_path))
    _check_names(model, shapes, plan, folder)
    for name in sorted(shapes.keys() & found.keys() - reshaped):
        if found[name].shape != shapes[name]:
            raise CheckpointError(
                f"{name} in {found[name].file} has the shape {list(found[name].shape)}, "
                f"but config.json makes it {list(shapes[name])}. {_CURE}"
            )
    if not plan.layers:
        raise CheckpointError(
            f"The config.json in {folder} says that the model is quantised, but the weights hold no 4-bit layer. "
            "Remove its quantization_config to load them as they are."
        )
    return plan


def is_stored(name: str, found: Mapping[str, Stored]) -> bool:
    """Whether the files hold this weight, packed or not."""
    return name in found or any(name.removesuffix("weight") + leaf in found for leaf in CODE_TENSORS)


def _fills_another(model: PreTrainedModel, path: str, found: Mapping[str, Stored]) -> bool:
    pairs = (pair for pair in model.all_tied_weights_keys.items() if f"{path}.weight" in pair)
    return not all(is_stored(name, found) for pair in pairs for name in pair)


def _separate_experts(model: PreTrainedModel, stored: Mapping[str, Stored]) -> None:
    """Float weights that transformers merges as it loads them have lost their number, once renamed."""
    keys = [key for key in stored if _OF_ONE_EXPERT.search(key)]
    names = (name for name, _ in hf_compat.rename_keys(model, keys, {}).values() if _OF_ONE_EXPERT.search(name))
    if owners := {name.rsplit(".", 3)[0] for name in names}:
        blocks = stock_experts(model).items()
        separate_experts(model, {p: s for p, s in blocks if any(o.endswith(p) or p.endswith(o) for o in owners)})


def _plan_layer(
    path: str, inputs: int, outputs: int, tensors: dict[str, Stored], allowed: Sequence[Scheme]
) -> LayerPlan:
    def geometry(scheme: Scheme) -> Geometry:
        return Geometry(inputs, outputs, inputs if scheme.group_size == -1 else scheme.group_size, scheme.bits)

    def faults(scheme: Scheme) -> list[str]:
        return _faults(path, scheme.format, geometry(scheme), tensors)

    for scheme in allowed:
        if not faults(scheme):
            return LayerPlan(scheme.format, geometry(scheme), tensors)

    file = next(iter(tensors.values())).file
    fast = "qweight" in tensors and tensors["qweight"].dtype == torch.int16
    claimed = next((scheme for scheme in allowed if fast and scheme.format.name == "gemv_fast"), allowed[0])
    sizes = (claimed.group_size, 128, 64, 32, 16, -1)
    others = (Scheme(layout, size, bits) for bits in (4, 8) for size in sizes for layout in FORMATS)
    actual = next((scheme for scheme in others if not faults(scheme) and _describe(scheme) != _describe(claimed)), None)
    cure = _CURE if actual is None else f"The tensors look like {_describe(actual)}: correct config.json."
    raise CheckpointError(
        f"{path} in {file} does not match config.json, which says {_describe(claimed)}: "
        f"{'; '.join(faults(claimed))}. {cure}"
    )


def plan_layer_of_any_size(path: str, tensors: dict[str, Stored], allowed: Sequence[Scheme]) -> LayerPlan:
    """For a packed layer that the model lacks, so that only its tensors tell its size."""
    own = {leaf: part for leaf, part in tensors.items() if leaf != "bias"}
    codes = next(part for leaf, part in own.items() if leaf in CODE_TENSORS)
    sizes = sorted({size * factor for size in codes.shape for factor in (1, 4, 8)} - {0})
    for scheme, inputs, outputs in product(allowed, sizes, sizes):
        geometry = Geometry(inputs, outputs, inputs if scheme.group_size == -1 else scheme.group_size, scheme.bits)
        if not _faults(path, scheme.format, geometry, own):
            is_extra = "bias" in tensors and isinstance(scheme.format, Gptq)  # AutoGPTQ gives every layer a bias
            return LayerPlan(scheme.format, geometry, tensors, is_extra)
    raise CheckpointError(f"{path} in {codes.file} is packed in no way that config.json allows")


def _describe(scheme: Scheme) -> str:
    return f"{scheme.format.name} with group_size {scheme.group_size}" + " in 8 bits" * (scheme.bits == 8)


def _faults(path: str, layout: Format, size: Geometry, tensors: Mapping[str, Stored]) -> list[str]:
    if not layout.fits(size):
        return [f"that cannot hold a layer of {size.inputs} inputs and {size.outputs} outputs"]
    expected = layout.expected(size)
    faults = [
        f"{path}.{name} is missing" for name in expected if name not in tensors and not expected[name].is_optional
    ]
    for name, tensor in sorted(tensors.items()):
        if name not in expected:
            faults.append(f"{path}.{name} is unexpected")
        elif tensor.shape != expected[name].shape:
            faults.append(f"{path}.{name} has the shape {list(tensor.shape)}, not {list(expected[name].shape)}")
        elif tensor.dtype not in expected[name].dtypes:
            faults.append(f"{path}.{name} is {tensor.dtype}, not {expected[name].dtypes[0]}")
    return faults


def _check_names(model: PreTrainedModel, wanted: Mapping[str, object], plan: Plan, folder: Path) -> None:
    present, unused = set(plan.found), set(plan.unused)
    for pair in model.all_tied_weights_keys.items():  # either of a tied pair fills both
        if any(is_stored(name, plan.found) for name in pair):
            present.update(pair)
    from_splits = tuple(hf_compat.split_targets(model))
    missing = [
        name
        for name in wanted
        if name not in present and not name.endswith(from_splits) and not hf_compat.may_be_missing(model, name)
        if not in_task_head(model, name)
    ]
    unexpected = [name for name in plan.found if name not in wanted and name not in unused]
    experts = [name for name in unexpected if ".experts." in name and name.endswith(CODE_TENSORS)]
    if experts and not any(isinstance(module, SeparateExperts) for module in model.modules()):
        raise CheckpointError(
            f"{folder} holds quantised experts ({listed(experts)}) of a kind that accelerate_awq cannot run. "
            "Use the unquantised model, or an engine that supports them."
        )
    problems = [f"lacks {listed(missing)}"] * bool(missing)
    problems += [f"holds {listed(unexpected)}, for which {type(model).__name__} has no place"] * bool(unexpected)
    if problems:
        kind = CheckpointError if unexpected else MissingWeights
        raise kind(f"The checkpoint in {folder} {', and '.join(problems)}. {_CURE}")


def listed(names: Sequence[str], most: int = 3) -> str:
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest
