"""The files in which sentence-transformers says how a checkpoint's hidden states become one vector for a text."""

import json
import os
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from accelerate_awq.model_patches.errors import CheckpointError
from accelerate_awq.model_patches.loading.settings import optional_file, read_json

Json = dict[str, Any]

_MODULES = "modules.json"
_TRANSFORMER = "sentence_bert_config.json"
_MODEL = "config_sentence_transformers.json"
_WEIGHTS = ("model.safetensors", "pytorch_model.bin")


class Stage(NamedTuple):
    """One of the modules after the transformer."""

    kind: str  # such as "Pooling". A class from another package keeps its whole name
    settings: Json
    weights: Path | None


@dataclass(frozen=True)
class SentenceConfig:
    transformer: Json
    model: Json
    stages: list[Stage]

    @staticmethod
    def find(name: str, revision: str | None = None) -> "SentenceConfig | None":
        def file(path: str) -> Path | None:
            return optional_file(os.path.expanduser(name), path, {"revision": revision})

        def settings(path: str) -> Json:
            return {} if (found := file(path)) is None else read_json(found)

        listing = file(_MODULES)
        if listing is None:
            return None
        modules = _read_modules(listing)
        if modules[0] != ("Transformer", ""):
            raise CheckpointError(f"The first module in {listing} is not the folder's own transformer.")
        stages = []
        for kind, folder in modules[1:]:
            weights = next(filter(None, (file(f"{folder}/{each}") for each in _WEIGHTS)), None)
            stages.append(Stage(kind, settings(f"{folder}/config.json"), weights))
        return SentenceConfig(settings(_TRANSFORMER), settings(_MODEL), stages)


def copy_sentence_config(name: str, destination: Path, revision: str | None = None) -> None:
    name = os.path.expanduser(name)
    hub = {"revision": revision}
    listing = optional_file(name, _MODULES, hub)
    if listing is None:
        return
    paths = [_MODULES, _TRANSFORMER, _MODEL]
    for _, folder in _read_modules(listing):
        if folder:
            paths += [f"{folder}/{file}" for file in ("config.json", *_WEIGHTS)]
    for path in paths:
        if (found := optional_file(name, path, hub)) is not None:
            (destination / path).parent.mkdir(exist_ok=True)
            shutil.copyfile(found, destination / path)


def _read_modules(listing: Path) -> list[tuple[str, str]]:
    """The class and the folder of each."""
    cure = "Correct it, or download it again."
    try:
        modules = [(_short_name(str(each["type"])), str(each["path"])) for each in json.loads(listing.read_bytes())]
    except (ValueError, TypeError, KeyError) as error:
        raise CheckpointError(f"{listing} is not a list of modules with a type and a path. {cure}") from error
    if not modules or any(folder == ".." or Path(folder).name != folder for _, folder in modules):
        raise CheckpointError(f"{listing} lists no module, or one that is not in a folder beside it. {cure}")
    return modules


def _short_name(kind: str) -> str:
    return kind.rpartition(".")[2] if kind.startswith("sentence_transformers.") else kind
