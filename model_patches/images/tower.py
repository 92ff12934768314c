"""What a model makes of one image. Its own `forward` runs on the placeholders, and is stopped at the text decoder."""

import inspect
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from transformers import PreTrainedModel

from accelerate_awq.model_patches import hf_compat
from accelerate_awq.model_patches.images.float32 import without_emulation
from accelerate_awq.model_patches.images.prompt import TOKEN_TYPES, Image, UnsupportedImages, placeholder_id
from accelerate_awq.model_patches.proxies import shallow_copy, with_child
from accelerate_awq.model_patches.training import for_inference

LAYER_FEATURES = "deepstack_visual_embeds"  # the decoder's argument
_LAYER_KINDS = ("full_attention", "sliding_attention")
_UNDERSTOOD = {"inputs_embeds", "attention_mask", LAYER_FEATURES, "visual_pos_masks"}

DecoderArguments = dict[str, Any]


class Features(NamedTuple):
    embeds: Tensor  # [tokens, width], in the place of the placeholders' embeddings
    layer_features: tuple[Tensor, ...]  # of the same shape, to be added after each of the first layers

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for x in (self.embeds, *self.layer_features))


class _Reached(Exception):
    def __init__(self, arguments: DecoderArguments) -> None:
        self.arguments = arguments


def decoder_path(model: PreTrainedModel) -> str:
    decoder = model.get_decoder()
    return next(path for path, module in model.named_modules() if module is decoder)


def encode(model: PreTrainedModel, image: Image) -> Features:
    return _features(_decoder_arguments(model, image, shows_image=True))


def probe(model: PreTrainedModel, image: Image) -> tuple[Features, tuple[str, ...]]:
    """As `encode`, with the kinds of layer in which an image's tokens see each other.

    Raises `UnsupportedImages` if the image changes anything else that the decoder is given.
    """
    with_image = _decoder_arguments(model, image, shows_image=True)
    without = _decoder_arguments(model, image, shows_image=False)
    for name, given in with_image.items():
        if name not in _UNDERSTOOD and not _is_same(given, without.get(name)):
            raise UnsupportedImages(f"its decoder takes images through {name}")
    if with_image.get("inputs_embeds") is None or without.get("inputs_embeds") is None:
        raise UnsupportedImages("its decoder is not given embeddings")
    if not torch.equal(with_image["inputs_embeds"][0, [0, -1]], without["inputs_embeds"][0, [0, -1]]):
        raise UnsupportedImages("an image changes the embeddings of the text")
    if with_image.get(LAYER_FEATURES) is not None and not hf_compat.adds_layer_features(model.get_decoder()):
        raise UnsupportedImages("its decoder adds an image's features to its layers in a way of its own")
    masks = with_image.get("attention_mask")
    if not isinstance(masks, dict):
        masks = dict.fromkeys(_LAYER_KINDS, masks)
    both_ways = tuple(sorted(kind for kind, mask in masks.items() if _attends_both_ways(mask)))
    if not set(both_ways) <= set(_LAYER_KINDS):
        raise UnsupportedImages("its images attend both ways in another kind of layer")
    return _features(with_image), both_ways


def _decoder_arguments(model: PreTrainedModel, image: Image, shows_image: bool) -> DecoderArguments:
    """For a text of the image's placeholders between two other tokens."""
    placeholder = placeholder_id(model)
    assert placeholder is not None
    other = 0 if placeholder else 1
    input_ids = torch.tensor([[other, *[placeholder] * image.num_tokens, other]], device=model.device)
    given = {"input_ids": input_ids, "attention_mask": torch.ones_like(input_ids)}
    taken = inspect.signature(type(model).forward).parameters
    if "position_ids" in taken:
        given["position_ids"] = torch.arange(input_ids.shape[1], device=model.device)[None]
    if shows_image:
        given |= {name: tensor.to(model.device) for name, tensor in image.tensors.items()}
        given |= {name: (input_ids == placeholder).long() for name in TOKEN_TYPES if name in taken}

    def stop(*_: object, **arguments: object) -> NoReturn:
        raise _Reached(arguments)

    path = decoder_path(model)
    if not path:
        raise UnsupportedImages("its text decoder is not a module of its own")
    proxy = with_child(for_inference(model), path, shallow_copy(model.get_decoder(), {"forward": stop}))
    try:
        with without_emulation(model.device, model.dtype):
            proxy.forward(**given, use_cache=False)
    except _Reached as reached:
        return reached.arguments
    raise UnsupportedImages("it does not call its text decoder")


def _features(arguments: DecoderArguments) -> Features:
    embeds = arguments["inputs_embeds"][0, 1:-1]
    return Features(embeds, tuple(x.to(embeds) for x in arguments.get(LAYER_FEATURES) or ()))


def _is_same(first: object, second: object) -> bool:
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return torch.equal(first, second)
    return first is second or (isinstance(first, int | float | str) and first == second)


def _attends_both_ways(mask: object) -> bool:
    if mask is None or getattr(mask, "ndim", None) == 2:  # the decoder makes it causal
        return False
    if not isinstance(mask, Tensor):
        raise UnsupportedImages(f"its mask is a {type(mask).__name__}")
    ahead = (mask if mask.dtype == torch.bool else mask == 0)[0, 0].triu(1)
    if not ahead.any():
        return False
    within_image = torch.zeros_like(ahead)
    within_image[1:-1, 1:-1] = True
    if not torch.equal(ahead, within_image.triu(1)):
        raise UnsupportedImages("with an image, its mask is neither causal nor open within the image")
    return True
