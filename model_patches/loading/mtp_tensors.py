"""A checkpoint's layer for multi-token prediction, which transformers drops. It stays with the model, and is saved."""

import copy
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel
from transformers.utils import cached_file

from accelerate_awq.model_patches import hf_compat
from accelerate_awq.model_patches.errors import CheckpointError
from accelerate_awq.model_patches.formats import GEMM
from accelerate_awq.model_patches.layers.linear import AwqLinear, awq_layers
from accelerate_awq.model_patches.loading import configs
from accelerate_awq.model_patches.loading.configs import Scheme
from accelerate_awq.model_patches.loading.files import Stored, read_headers, read_tensors, weight_files
from accelerate_awq.model_patches.loading.gemm_config import config_for
from accelerate_awq.model_patches.loading.plan import CODE_TENSORS, LayerPlan, plan_layer_of_any_size
from accelerate_awq.model_patches.loading.unused_tensors import CACHE_SCALE, draft_block_tensors

_ATTRIBUTE = "mtp_tensors"
_SIDE_FILES = "*mtp*.safetensors"  # which an index may not list


@dataclass(eq=False)
class MtpTensors:
    """By their names in the files, which are mapped and not read. Each one's name says whether it is packed."""

    stored: dict[str, Stored] = field(default_factory=dict)
    tensors: dict[str, Tensor] = field(default_factory=dict)
    schemes: Sequence[Scheme] = ()  # the ways in which its checkpoint may pack a layer
    damage: str | None = None  # why a file of its own could not be read

    def __deepcopy__(self, memo: object) -> "MtpTensors":
        return self

    @staticmethod
    def among(stored: Mapping[str, Stored], schemes: Sequence[Scheme]) -> "MtpTensors | None":
        """From a checkpoint's headers."""
        damage = None
        try:
            if stored:
                files = {part.file for part in stored.values()}
                stored = {**read_headers(sorted(set(min(files).parent.glob(_SIDE_FILES)) - files)), **stored}
        except CheckpointError as error:
            damage = str(error)
        own = {key: stored[key] for key in draft_block_tensors(list(stored)) if not CACHE_SCALE.search(key)}
        return MtpTensors(own, read_tensors(own), schemes, damage) if own or damage else None

    @staticmethod
    def of(model: PreTrainedModel) -> "MtpTensors | None":
        found: MtpTensors | None = vars(model).get(_ATTRIBUTE)
        return found

    def attach(self, model: PreTrainedModel) -> None:
        vars(model).update({_ATTRIBUTE: self, "save_pretrained": partial(_save_pretrained, model)})

    def layers(self) -> tuple[dict[str, Tensor], dict[str, AwqLinear]]:
        """The tensors that are not packed, and the layers that are. Raises `CheckpointError`."""
        if self.damage is not None:
            raise CheckpointError(self.damage)
        plans = self._plans()
        return self._outside(plans), {path: self._layer(path, plan) for path, plan in plans.items()}

    def for_checkpoint(self, schemes: Sequence[Scheme]) -> dict[str, Tensor]:
        """For a checkpoint that packs in these ways. A layer that none of them can hold is unpacked."""
        try:
            misfits = {path: plan for path, plan in self._plans().items() if not _allows(schemes, plan)}
            tensors = self._outside(misfits)
            for path, plan in misfits.items():
                layer = self._layer(path, plan)
                as_gemm = LayerPlan(GEMM, layer.geometry, {})
                is_gemm = _allows(schemes, as_gemm) and layer.order is None and GEMM.fits(layer.geometry)
                state = layer.state_dict() if is_gemm else layer.dequantized(layer.scales.dtype).state_dict()
                tensors |= {f"{path}.{leaf}": tensor for leaf, tensor in state.items()}
        except CheckpointError:  # what is damaged stays as it was found
            return dict(self.tensors)
        return tensors

    def _plans(self) -> dict[str, LayerPlan]:
        by_owner: defaultdict[str, dict[str, Stored]] = defaultdict(dict)
        for key, part in self.stored.items():
            path, _, leaf = key.rpartition(".")
            by_owner[path][leaf] = part
        packed = {path: parts for path, parts in by_owner.items() if parts.keys() & set(CODE_TENSORS)}
        return {path: plan_layer_of_any_size(path, parts, self.schemes) for path, parts in packed.items()}

    def _outside(self, plans: Mapping[str, LayerPlan]) -> dict[str, Tensor]:
        return {key: tensor for key, tensor in self.tensors.items() if key.rpartition(".")[0] not in plans}

    def _layer(self, path: str, plan: LayerPlan) -> AwqLinear:
        return AwqLinear(*plan.read(path, {leaf: self.tensors[part.key] for leaf, part in plan.tensors.items()})).eval()


def keep_mtp_tensors(model: PreTrainedModel, hub: Mapping[str, Any] | None = None) -> MtpTensors | None:
    """Look for them in the files of an unquantised model, with the `hub` options that it was loaded with.

    A 4-bit model has got its own as it was loaded.
    """
    has_files = hf_compat.came_from_files(model) and model.name_or_path and model.get_output_embeddings() is not None
    if MtpTensors.of(model) is None and has_files and not getattr(model, "is_quantized", False):
        options = {**(hub or {}), "local_files_only": True, "force_download": False}
        try:
            config = cached_file(str(model.name_or_path), "config.json", **options)
            files = [] if config is None else weight_files(Path(config).parent)
            found = MtpTensors.among(read_headers(file for file in files if file.suffix == ".safetensors"), ())
        except (OSError, ValueError):  # the files are gone or have changed
            found = None
        if found is not None:
            found.attach(model)
    return MtpTensors.of(model)


def float_matrices(tensors: Mapping[str, Tensor]) -> list[str]:
    """The layers that another engine must be told are not packed, with blocks of fused experts."""
    linear = [key for key, x in tensors.items() if key.endswith(".weight") and x.ndim == 2]
    fused_experts = [key for key, x in tensors.items() if ".experts." in key and x.ndim == 3]
    return [key.rpartition(".")[0] for key in (*linear, *fused_experts)]


def _allows(schemes: Sequence[Scheme], plan: LayerPlan) -> bool:
    size = plan.geometry
    sizes = (size.group_size, -1) if size.groups == 1 else (size.group_size,)
    return any(Scheme(plan.format, group_size, size.bits) in schemes for group_size in sizes)


def _save_pretrained(model: PreTrainedModel, *args: Any, **kwargs: Any) -> Any:
    kept = MtpTensors.of(model)
    assert kept is not None
    kept.tensors = {key: tensor.clone() for key, tensor in kept.tensors.items()}  # their file may be overwritten
    settings = getattr(model.config, "quantization_config", None)
    tensors = kept.for_checkpoint(configs.schemes(settings) if isinstance(settings, configs.Config) else ())

    def add_tensors(module: object, state: dict[str, Tensor], *_: object) -> None:
        state.update({key: tensor for key, tensor in tensors.items() if key not in state})

    if kwargs.get("state_dict") is not None:
        kwargs["state_dict"] = tensors | kwargs["state_dict"]
    if isinstance(settings, configs.AwqConfig):
        model.config.quantization_config = _naming_floats(settings, model, tensors)
    try:
        with model.register_state_dict_post_hook(add_tensors):
            return type(model).save_pretrained(model, *args, **kwargs)
    finally:
        if settings is not None:
            model.config.quantization_config = settings


def _naming_floats(
    settings: configs.AwqConfig, model: PreTrainedModel, tensors: Mapping[str, Tensor]
) -> configs.AwqConfig:
    packed = [*awq_layers(model), *(key.rpartition(".")[0] for key in tensors if key.endswith(CODE_TENSORS))]
    spelling = float_matrices(tensors), packed
    own = config_for(settings.group_size, [spelling], has_packed_head=False).modules_to_not_convert
    changed = copy.copy(settings)
    changed.modules_to_not_convert = (
        list(dict.fromkeys([*(settings.modules_to_not_convert or ()), *(own or ())])) or None
    )
    return changed
