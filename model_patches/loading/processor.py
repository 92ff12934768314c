"""A checkpoint's processor, which turns pictures into what its tower takes."""

import os
from importlib.util import find_spec
from typing import Any

import torch
from transformers import AutoProcessor

from accelerate_awq.model_patches.loading.settings import optional_file, read_json, readable

_PACKAGES = {"PIL": "pillow", "torchvision": "torchvision"}


def need_image_packages() -> None:
    missing = [package for module, package in _PACKAGES.items() if find_spec(module) is None]
    if missing:  # without the pin, pip would change torch to suit the latest torchvision
        command = f"pip install '.[images]' torch=={torch.__version__}"
        raise ImportError(f"Images need {' and '.join(missing)}, from this package's `images` extra: {command}")


def load_processor(name: str, revision: str | None = None, trust_remote_code: bool | None = None) -> Any:
    """Raises `ImportError` or `ValueError`, with the cure."""
    need_image_packages()
    name = os.path.expanduser(name)
    adapter = optional_file(name, "adapter_config.json", {"revision": revision})
    if adapter is not None and not _has_processor(name, revision):
        name = str(read_json(adapter).get("base_model_name_or_path"))
        revision = None
    if not _has_processor(name, revision):
        raise ValueError(f"{name} has no processor. Copy the original model's *processor_config.json files into it.")
    try:
        with readable(name) as place:
            processor = AutoProcessor.from_pretrained(place, revision=revision, trust_remote_code=trust_remote_code)
    except (OSError, TypeError, AttributeError) as error:
        raise ValueError(f"The processor of {name} does not load: {error}") from error
    if not hasattr(processor, "image_processor") or not getattr(processor, "image_token", None):
        raise ValueError(f"The {type(processor).__name__} of {name} has no token for an image.")
    return processor


def _has_processor(name: str, revision: str | None) -> bool:
    files = ("processor_config.json", "preprocessor_config.json")
    return any(optional_file(name, file, {"revision": revision}) is not None for file in files)
