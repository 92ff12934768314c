"""A model's methods that transformers gets wrong for 4-bit layers, whose weights are buffers that no cast changes."""

from functools import partial

from torch import nn
from transformers import PreTrainedModel

from accelerate_awq.model_patches.layers.experts import ExpertStack
from accelerate_awq.model_patches.layers.packed import packed_modules


def install_methods(model: PreTrainedModel) -> None:
    """As partials, which a copy of the model binds to itself."""
    vars(model).update({name: partial(_cast, model, name) for name in ("half", "float")})
    vars(model).update(num_parameters=partial(_num_parameters, model))


def _cast(model: PreTrainedModel, name: str) -> PreTrainedModel:
    """transformers refuses these two for any quantised model."""
    is_ours = next(packed_modules(model), None) is not None
    return getattr(nn.Module if is_ours else type(model), name)(model)


def _num_parameters(model: PreTrainedModel, only_trainable: bool = False, exclude_embeddings: bool = False) -> int:
    count = type(model).num_parameters(model, only_trainable, exclude_embeddings)
    if only_trainable:
        return count
    for layer in packed_modules(model):
        copies = len(layer.words) if isinstance(layer, ExpertStack) else 1
        count += copies * layer.in_features * layer.out_features
    return count
