"""The images of one call of `generate`. The engine takes them, so transformers is not shown their pixels."""

from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from accelerate_awq.engine import Engine, Unsupported
from accelerate_awq.generation.arguments import Arguments
from accelerate_awq.generation.fallback_reasons import ABOUT_IMAGES
from accelerate_awq.model_patches import hf_compat
from accelerate_awq.model_patches.hf_compat import CACHE_ARGUMENT
from accelerate_awq.model_patches.images.prompt import (
    TOKEN_TYPES,
    Image,
    PromptImages,
    UnsupportedImages,
    place_images,
    placeholder_id,
    placeholder_runs,
    split_images,
    tower_arguments,
)

Call = dict[str, Any]  # the arguments of `forward`
RowImages = list[PromptImages | None]

_TEXT_TENSORS = {"inputs", "input_ids", "attention_mask", "eos_token_id", "pad_token_id", "bos_token_id", *TOKEN_TYPES}
# With these, the first `forward` may not be of the whole prompt as it was given, or another model needs the pixels.
_KEEP_THE_PIXELS = ("assistant_model", "custom_generate", "prefill_chunk_size", "token_healing")


class CallImages:
    def __init__(self, engine: Engine, model: PreTrainedModel, arguments: Arguments) -> None:
        """Takes the images out of `arguments`. Raises `Unsupported`, with nothing changed."""
        kwargs = arguments.kwargs
        self._placeholder = placeholder_id(model)
        if self._placeholder is None or hf_compat.prepares_own_inputs(model):
            raise Unsupported("the model does not put them in the place of tokens")
        tensors = tower_arguments(model, kwargs)
        _check_settings(arguments, tensors)
        input_ids, mask = _prompts(arguments)
        self._type_names = [name for name in TOKEN_TYPES if kwargs.get(name) is not None]
        for name in self._type_names:
            token_types = kwargs[name].cpu()
            if token_types.shape != mask.shape or (token_types != (input_ids == self._placeholder))[mask].any():
                raise Unsupported(f"{name} marks other tokens than theirs")

        rows = [row[own].tolist() for row, own in zip(input_ids, mask, strict=True)]
        try:
            placed = self._placed(model, rows, tensors)
        except UnsupportedImages as error:
            raise Unsupported(str(error)) from error
        self._rows = [None if images is None else engine.accept_images(images) for images in placed]
        for name in {*tensors, *self._type_names} - ABOUT_IMAGES:  # the others are needed for the positions
            del kwargs[name]

    def for_engine(self, call: Call) -> tuple[Call, RowImages]:
        """Of the call that has the prompt. The positions that are returned have, throughout, the last one's offset."""
        input_ids = call["input_ids"]
        mask = call.get("attention_mask")
        mask = torch.ones_like(input_ids, dtype=torch.bool, device="cpu") if mask is None else mask.cpu().bool()
        given = call.get("position_ids")
        given = torch.arange(mask.shape[1], device="cpu")[None] if given is None else given.cpu()
        axes = (given[-3:] if given.ndim == 3 else given).expand(3, *mask.shape)
        positions = axes[0].clone()
        rows = self._expanded(len(input_ids))
        for row, images in enumerate(rows):
            if images is None:
                continue
            token_ids = input_ids[row].cpu()[mask[row]].tolist()
            if placeholder_runs(token_ids, self._placeholder)[-1].stop != images.stop:
                raise Unsupported("the prompt has padding, and came without an attention mask")
            if not torch.equal(axes[:, row, mask[row]], images.positions(0, len(token_ids))):
                raise Unsupported("the positions are not those that the model gives an image")
            positions[row] = mask[row].cumsum(0) - 1 + images.position_offset
        return call | {"position_ids": positions}, rows

    def for_upstream(self, call: Call) -> Call:
        """The call that has the prompt, with the images back in it."""
        input_ids = call["input_ids"]
        images = [image for row in self._expanded(len(input_ids)) if row is not None for image in row.images]
        tensors = {name: torch.cat([image.tensors[name] for image in images]) for name in images[0].tensors}
        tensors |= {name: (input_ids == self._placeholder).long() for name in self._type_names}
        restored = {name: given for name, given in call.items() if name != "mm_encoder_outputs"}
        return restored | {name: tensor.to(input_ids.device) for name, tensor in tensors.items()}

    def _expanded(self, num_rows: int) -> RowImages:
        """transformers repeats each row for its beams or samples."""
        return [images for images in self._rows for _ in range(num_rows // len(self._rows))]

    def _placed(self, model: PreTrainedModel, rows: list[list[int]], tensors: dict[str, Tensor]) -> RowImages:
        runs = [placeholder_runs(row, self._placeholder) for row in rows]
        if not any(runs):
            raise UnsupportedImages("the prompt has no placeholder for them")
        images = split_images(tensors, [run for own in runs for run in own])
        by_digest = {image.digest: image for image in images}  # copies share the tower's work, also with no cache
        waiting = [by_digest[image.digest] for image in images]
        placed: RowImages = []
        for row, own_runs in zip(rows, runs, strict=True):
            own: list[Image] = waiting[: len(own_runs)]
            del waiting[: len(own_runs)]
            placed.append(place_images(model, row, own, bool(self._type_names)) if own_runs else None)
        return placed


def _check_settings(arguments: Arguments, tensors: dict[str, Tensor]) -> None:
    kwargs = arguments.kwargs
    if "pixel_values" not in tensors:
        raise Unsupported("its tower does not take pixel_values")
    for name, given in kwargs.items():
        is_known_tensor = name in tensors or name in _TEXT_TENSORS
        is_tower_setting = name in tensors and not isinstance(given, Tensor)
        if is_tower_setting or (isinstance(given, Tensor) and not is_known_tensor):
            raise Unsupported(f"they come with {name}")
    for name in _KEEP_THE_PIXELS:
        if arguments.setting(name):
            raise Unsupported(f"they come with {name}")
    cache = kwargs.get(CACHE_ARGUMENT, kwargs.get("past_key_values"))
    if cache is not None and cache.get_seq_length():
        raise Unsupported("they continue a cache")


def _prompts(arguments: Arguments) -> tuple[Tensor, Tensor]:
    """The ids and the mask, on the CPU."""
    kwargs = arguments.kwargs
    input_ids = arguments.args[0] if arguments.args else kwargs.get("input_ids", kwargs.get("inputs"))
    if not isinstance(input_ids, Tensor) or input_ids.ndim != 2:
        raise Unsupported("they come without token ids")
    mask = kwargs.get("attention_mask")
    mask = torch.ones_like(input_ids) if mask is None else mask
    if mask.shape != input_ids.shape:
        raise Unsupported("the attention mask is not as long as the text")
    return input_ids.cpu(), mask.cpu().bool()
