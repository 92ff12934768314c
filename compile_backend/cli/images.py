"""The options by which commands take images."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from accelerate_awq.cli import options

if TYPE_CHECKING:
    from PIL.Image import Image as Picture
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

    from accelerate_awq.generation.image_prompts import ImagePrompts

ImageOption = Annotated[
    list[Path] | None, typer.Option(metavar="FILE", help="A picture to put before the text. May be repeated.")
]
ImageSettingsOption = Annotated[
    str | None,
    typer.Option(metavar="JSON", help='For the image processor, such as {"do_image_splitting": false}.'),
]


def parse_settings(text: str | None) -> dict[str, Any]:
    problem = """--image-settings is not a JSON object. Give one such as '{"do_image_splitting": false}'."""
    try:
        settings = json.loads(text or "{}")
    except ValueError as error:
        raise ValueError(problem) from error
    if not isinstance(settings, dict):
        raise ValueError(problem)
    return settings


def read_pictures(files: Sequence[Path]) -> list["Picture"]:
    if not files:
        return []
    from accelerate_awq.model_patches.loading.processor import need_image_packages

    need_image_packages()
    from accelerate_awq.model_patches.images.files import BadImage, decode_image, open_image

    pictures = []
    for file in files:
        try:
            pictures.append(decode_image(open_image(file.expanduser().read_bytes())))
        except OSError as error:
            raise ValueError(f"{file} cannot be read ({error.strerror}). Name a file on this machine.") from error
        except BadImage as error:
            raise ValueError(f"{file} {error}") from error
    return pictures


def image_prompts(
    name: str,
    hub: options.Hub,
    settings: dict[str, Any],
    model: "PreTrainedModel",
    tokenizer: "PreTrainedTokenizerBase",
    chat_template: str | None = None,
) -> "ImagePrompts":
    """A `chat_template` that the user has given also takes the place of the processor's."""
    from accelerate_awq.generation.image_prompts import ImagePrompts
    from accelerate_awq.model_patches.images.prompt import placeholder_id
    from accelerate_awq.model_patches.loading.processor import load_processor

    if placeholder_id(model) is None:
        raise ValueError(f"{name} is a {type(model).__name__}, which takes no images as tokens. Name one that does.")
    processor = load_processor(name, **hub)
    processor.chat_template = chat_template or processor.chat_template
    return ImagePrompts(model, tokenizer, processor, settings)
