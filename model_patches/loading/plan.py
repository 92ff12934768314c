"""Compare a checkpoint's headers with an empty model, before any weight is allocated."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from accelerate_awq.custom_ops.packing import QuantizedWeight
from accelerate_awq.model_patches import hf_compat
from accelerate_awq.model_patches.errors import CheckpointError
from accelerate_awq.model_patches.experts import SeparateExperts
from accelerate_awq.model_patches.formats import FORMATS, Format, Geometry
from accelerate_awq.model_patches.loading.configs import Scheme
from accelerate_awq.model_patches.loading.files import Stored

CODE_TENSORS = ("qweight", "weight_packed")
_CURE = "Check that config.json belongs to these weights, or download the checkpoint again."


@dataclass(frozen=True)
class LayerPlan:
    format: Format
    geometry: Geometry
    tensors: dict[str, Stored]  # with the bias, if the layer has one

    def read(self, path: str, tensors: Mapping[str, Tensor]) -> QuantizedWeight:
        for name, tensor in tensors.items():
            if tensor.is_floating_point() and not bool(tensor.isfinite().all()):
                where = f"{path}.{name} in {self.tensors[name].file}"
                raise CheckpointError(f"{where} holds NaN or infinity. Download it again, or quantise the model again.")
        try:
            return self.format.read(tensors, self.geometry)
        except ValueError as error:
            raise CheckpointError(
                f"{path} in {next(iter(self.tensors.values())).file} is no valid {self.format.name} layer: {error}. "
                "Check that config.json belongs to these weights."
            ) from error


@dataclass(frozen=True)
class Plan:
    layers: dict[str, LayerPlan]
    activation_scales: dict[str, Stored]
    dense: list[Stored]  # the weights of the other linear layers, but for the head


def plan_loading(model: PreTrainedModel, stored: Mapping[str, Stored], allowed: Sequence[Scheme]) -> Plan:
    """Decide how each layer is read. Raises unless the files fill every weight of the model, and hold no others.

    Experts that the files hold in 4 bits are made separate layers of `model`.
    """
    _separate_experts(model, stored)
    shapes = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
    modules = dict(model.named_modules())
    leaves = {"bias", *(name for layout in FORMATS for name in layout.expected(Geometry(8, 8, 8)))}
    known = {f"{path}.{leaf}": True for path in modules for leaf in leaves} | dict.fromkeys(shapes, True)
    renamed = hf_compat.rename_keys(model, stored, known)
    found = {name: stored[key] for key, (name, _) in renamed.items()}
    reshaped = {name for name, converted in renamed.values() if converted}

    plan = Plan({}, {}, [])
    for path, module in modules.items():
        if isinstance(module, nn.Linear) and f"{path}.weight" not in found:
            tensors = {leaf: found[f"{path}.{leaf}"] for leaf in leaves - {"bias"} if f"{path}.{leaf}" in found}
            if tensors:
                layer = plan.layers[path] = _plan_layer(path, module, tensors, allowed)
                del shapes[f"{path}.weight"]
                shapes |= {f"{path}.{leaf}": tensor.shape for leaf, tensor in layer.tensors.items()}
                if "g_idx" in tensors and f"{path}.bias" in found:  # auto-gptq gives every layer a bias
                    shapes[f"{path}.bias"] = (module.out_features,)
                if f"{path}.bias" in shapes and f"{path}.bias" in found:
                    layer.tensors["bias"] = found[f"{path}.bias"]
        elif isinstance(module, nn.Linear):
            plan.dense.extend([found[f"{path}.weight"]] * (module is not model.get_output_embeddings()))
        elif f"{path}.scales" in found and not list(module.parameters()) and f"{path}.scales" not in shapes:
            plan.activation_scales[path] = found[f"{path}.scales"]
            siblings = modules[path.rpartition(".")[0]].children()
            shapes[f"{path}.scales"] = next(((s.out_features,) for s in siblings if isinstance(s, nn.Linear)), ())

    folder = next(iter(stored.values())).file.parent if stored else Path(str(model.name_or_path))
    _check_names(model, shapes, found, folder)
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


def _separate_experts(model: PreTrainedModel, stored: Mapping[str, Stored]) -> None:
    codes = [key for key in stored if key.endswith(CODE_TENSORS) and ".experts." in key]
    if fused := hf_compat.fused_experts(model) if codes else {}:
        renamed = hf_compat.rename_keys(model, codes, {})
        owners = {name.rsplit(".", 3)[0] for name, _ in renamed.values()}
        for path, experts in fused.items():
            if any(owner.endswith(path) or path.endswith(owner) for owner in owners):
                model.set_submodule(path, SeparateExperts.of(experts, hf_compat.expert_names(model)))


def _plan_layer(path: str, linear: nn.Linear, tensors: dict[str, Stored], allowed: Sequence[Scheme]) -> LayerPlan:
    def geometry(scheme: Scheme) -> Geometry:
        group_size = linear.in_features if scheme.group_size == -1 else scheme.group_size
        return Geometry(linear.in_features, linear.out_features, group_size)

    def faults(scheme: Scheme) -> list[str]:
        return _faults(path, scheme.format, geometry(scheme), tensors)

    for scheme in allowed:
        if not faults(scheme):
            return LayerPlan(scheme.format, geometry(scheme), tensors)

    file = next(iter(tensors.values())).file
    fast = "qweight" in tensors and tensors["qweight"].dtype == torch.int16
    claimed = next((scheme for scheme in allowed if fast and scheme.format.name == "gemv_fast"), allowed[0])
    others = (Scheme(layout, size) for size in (claimed.group_size, 128, 64, 32, 16, -1) for layout in FORMATS)
    actual = next((scheme for scheme in others if not faults(scheme) and _describe(scheme) != _describe(claimed)), None)
    cure = _CURE if actual is None else f"The tensors look like {_describe(actual)}: correct config.json."
    raise CheckpointError(
        f"{path} in {file} does not match config.json, which says {_describe(claimed)}: "
        f"{'; '.join(faults(claimed))}. {cure}"
    )


def _describe(scheme: Scheme) -> str:
    return f"{scheme.format.name} with group_size {scheme.group_size}"


def _faults(path: str, layout: Format, size: Geometry, tensors: Mapping[str, Stored]) -> list[str]:
    if not layout.fits(size):
        return [f"that cannot hold a layer of {size.inputs} inputs and {size.outputs} outputs"]
    expected = layout.expected(size)
    faults = [f"{path}.{name} is missing" for name in expected if name not in tensors]
    for name, tensor in sorted(tensors.items()):
        if name not in expected:
            faults.append(f"{path}.{name} is unexpected")
        elif tensor.shape != expected[name].shape:
            faults.append(f"{path}.{name} has the shape {list(tensor.shape)}, not {list(expected[name].shape)}")
        elif tensor.dtype not in expected[name].dtypes:
            faults.append(f"{path}.{name} is {tensor.dtype}, not {expected[name].dtypes[0]}")
    return faults


def _check_names(
    model: PreTrainedModel, wanted: Mapping[str, object], found: Mapping[str, Stored], folder: Path
) -> None:
    present = set(found)
    for pair in model.all_tied_weights_keys.items():  # either of a tied pair fills both
        if present.intersection(pair):
            present.update(pair)
    from_splits = tuple(hf_compat.split_targets(model))
    missing = [
        name
        for name in wanted
        if name not in present and not name.endswith(from_splits) and not hf_compat.may_be_missing(model, name)
    ]
    unexpected = [name for name in found if name not in wanted and not hf_compat.may_be_unexpected(model, name)]
    experts = [name for name in unexpected if ".experts." in name and name.endswith(CODE_TENSORS)]
    if experts and not any(isinstance(module, SeparateExperts) for module in model.modules()):
        raise CheckpointError(
            f"{folder} holds quantised experts ({listed(experts)}) of a kind that accelerate_awq cannot run. "
            "Use the unquantised model, or an engine that supports them."
        )
    problems = [f"lacks {listed(missing)}"] * bool(missing)
    problems += [f"holds {listed(unexpected)}, for which {type(model).__name__} has no place"] * bool(unexpected)
    if problems:
        raise CheckpointError(f"The checkpoint in {folder} {', and '.join(problems)}. {_CURE}")


def listed(names: Sequence[str], most: int = 3) -> str:
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest
