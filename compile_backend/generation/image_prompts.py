"""From a chat with pictures to tokens and tensors, by the model's own processor. A user's text stays text."""

import copy
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from transformers import ImagesKwargs, PreTrainedModel, PreTrainedTokenizerBase

from accelerate_awq.generation.chat_template import ChatTemplate, Message, TemplateRefusal, image_mark
from accelerate_awq.model_patches.images.prompt import TOKEN_TYPES

if TYPE_CHECKING:
    from PIL.Image import Image as Picture


class Processed(NamedTuple):
    """What the processor makes of pictures that have no text around them."""

    token_ids: list[int]  # the placeholders, and whatever the model expects around and among them
    tensors: dict[str, Tensor]
    type_names: list[str]  # the arguments in which it marks the placeholders


class ImagePrompts:
    def __init__(
        self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, processor: Any, options: Mapping[str, Any]
    ) -> None:
        """`options` are keywords of the image processor."""
        known = getattr(processor.image_processor, "valid_kwargs", ImagesKwargs).__annotations__
        unknown = options.keys() - known
        if unknown:
            raise ValueError(f"The image processor has no option {min(unknown)!r}. Choose from {', '.join(known)}.")
        self.model = model
        self._processor = processor
        self._options = options
        self._image_token: str = processor.image_token
        self.template = ChatTemplate(tokenizer)
        if not self._shows_an_image():  # some tokenizers have the template of the text model
            tokenizer = copy.copy(tokenizer)
            tokenizer.chat_template = processor.chat_template
            self.template = ChatTemplate(tokenizer)
        if not self._shows_an_image():
            raise ValueError(f"The chat template does not write {self._image_token} for an image. Give one that does.")

    def process(self, pictures: Sequence["Picture"]) -> Processed:
        text = self._image_token * len(pictures)
        outputs = self._processor(
            text=[text], images=[list(pictures)], add_special_tokens=False, return_tensors="pt", **self._options
        )
        tensors = {
            name: given.to(self.model.dtype) if given.is_floating_point() else given
            for name, given in outputs.items()
            if isinstance(given, Tensor) and name not in ("input_ids", "attention_mask", *TOKEN_TYPES)
        }
        return Processed(outputs["input_ids"][0].tolist(), tensors, [name for name in TOKEN_TYPES if name in outputs])

    def check_places(self, pieces: Sequence[str], num_images: int) -> None:
        if sum(piece.count(self._image_token) for piece in pieces) != num_images:
            raise TemplateRefusal("The model's chat template leaves out an image. Put each in a user's message.")

    def expanded(self, pieces: Sequence[str], images: Sequence[Processed]) -> list[str]:
        """The template's token for each image becomes the processor's text, whose ends may join their neighbours."""
        self.check_places(pieces, len(images))
        decode = self._processor.tokenizer.decode
        texts = (decode(image.token_ids, clean_up_tokenization_spaces=False) for image in images)
        expanded = []
        for piece in pieces:
            first, *rest = piece.split(self._image_token)
            expanded.append(first + "".join(next(texts) + text for text in rest))
        return expanded

    def generate_inputs(self, messages: Sequence[Message], pictures: Sequence["Picture"]) -> dict[str, Tensor]:
        """The contents of `messages` have an `image_mark` for each picture."""
        images = [self.process([picture]) for picture in pictures]
        input_ids = torch.tensor([self.template.encode(self.expanded(self.template.render(messages), images))])
        together = images[0] if len(images) == 1 else self.process(pictures)  # which pads them to one size
        token_types = dict.fromkeys(together.type_names, input_ids.eq(self.model.config.image_token_id).long())
        return {"input_ids": input_ids, "attention_mask": torch.ones_like(input_ids), **together.tensors, **token_types}

    def _shows_an_image(self) -> bool:
        try:
            self.check_places(self.template.render([{"role": "user", "content": f"{image_mark(0)}?"}]), 1)
        except TemplateRefusal:
            return False
        return True
