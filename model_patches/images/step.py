"""A text decoder that takes a prefill chunk's image features. All around it sees only the placeholders' ids."""

from functools import cache
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from accelerate_awq.model_patches import hf_compat
from accelerate_awq.model_patches.images.tower import LAYER_FEATURES
from accelerate_awq.model_patches.paged.forward_batch import ImageInputs
from accelerate_awq.model_patches.proxies import shallow_copy, with_child


def with_image_inputs(model: PreTrainedModel, decoder_path: str, images: ImageInputs) -> PreTrainedModel:
    decoder = model.get_submodule(decoder_path)
    base: type = type(decoder)
    changes = {"__class__": _taking_images(base), "image_inputs": images}
    return with_child(model, decoder_path, shallow_copy(decoder, changes))


@cache
def _taking_images(base: Any) -> type:
    def forward(self: Any, *args: Any, inputs_embeds: Tensor, **kwargs: Any) -> Any:
        images: ImageInputs = self.image_inputs
        shape = inputs_embeds.shape
        merged = torch.where(images.is_image.view(shape[0], shape[1], 1), images.embeds.view(shape), inputs_embeds)
        if images.layer_features:
            kwargs[LAYER_FEATURES] = [features.view(shape) for features in images.layer_features]
        return base.forward(self, *args, inputs_embeds=merged, **kwargs)

    methods = {"forward": forward, hf_compat.ADD_LAYER_FEATURES: _add_layer_features}
    return type(base.__name__, (base,), {**methods, "__module__": base.__module__})


def _add_layer_features(self: object, hidden_states: Tensor, is_image: object, features: Tensor) -> Tensor:
    """The model's own method picks the images' rows, which gives shapes that depend on values. Ours have zeros."""
    return hidden_states + features
