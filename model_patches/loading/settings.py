"""A checkpoint's JSON files, as old tools wrote them and as people edit them."""

import json
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from transformers import AutoConfig, GenerationConfig, PreTrainedConfig
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, cached_file

from accelerate_awq.model_patches.errors import CheckpointError

WEIGHT_ENDINGS = (".safetensors", ".bin", ".pt", ".pth", ".gguf", ".index.json")
# transformers reads these itself, and takes a damaged generation_config.json for a missing one.
_READ_BY_TRANSFORMERS = ("config.json", "generation_config.json", SAFE_WEIGHTS_INDEX_NAME)
_SIDE_FILES = {"quant_config.json": "awq", "quantize_config.json": "gptq"}


def read_json(file: Path) -> dict[str, Any]:
    try:
        found = json.loads(file.read_bytes())  # given bytes, it takes UTF-16 and a byte-order mark too
    except ValueError as error:
        raise CheckpointError(f"{file} is not a JSON object ({error}). Correct it, or download it again.") from error
    if not isinstance(found, dict):
        raise CheckpointError(f"{file} is not a JSON object. Correct it, or download it again.")
    return found


def check_json_files(folder: Path) -> None:
    for file in filter(Path.is_file, map(folder.joinpath, _READ_BY_TRANSFORMERS)):
        read_json(file)
    if (index := folder / SAFE_WEIGHTS_INDEX_NAME) in marked_files(folder):
        raise CheckpointError(
            f"{index} starts with a byte-order mark or is UTF-16, which transformers cannot read. "
            "Save it as UTF-8 without a byte-order mark."
        )


def encoding_of(file: Path) -> str:
    """UTF-8, 16 or 32, with or without a byte-order mark."""
    with file.open("rb") as stream:
        return json.detect_encoding(stream.read(4))


def marked_files(folder: Path) -> list[Path]:
    """The JSON files that transformers cannot read, because an editor on Windows has saved them."""
    return [file for file in folder.glob("*.json") if file.is_file() and encoding_of(file) != "utf-8"]


@contextmanager
def readable(name: str, subfolder: str | None = None) -> Iterator[str]:
    """`name`, or if it has marked files, a copy in plain UTF-8 of all but its weights."""
    if not (marked := marked_files(folder := Path(name, subfolder or ""))):
        yield name
        return
    with tempfile.TemporaryDirectory() as scratch:
        (copy := Path(scratch, subfolder or "")).mkdir(parents=True, exist_ok=True)
        for file in folder.iterdir():
            if file in marked:
                (copy / file.name).write_text(file.read_text(encoding_of(file)), "utf-8")
            elif file.is_file() and not file.name.endswith(WEIGHT_ENDINGS):
                shutil.copyfile(file, copy / file.name)
        yield scratch


def read_config(name: str, hub: dict[str, Any], trust_remote_code: bool | None = None) -> PreTrainedConfig:
    try:
        with readable(name, hub.get("subfolder")) as place:
            config: PreTrainedConfig = AutoConfig.from_pretrained(place, trust_remote_code=trust_remote_code, **hub)
    except (OSError, ValueError, ImportError):
        raise
    except Exception as error:  # its checks of each field's type have exceptions of their own
        cause = " ".join(str(error).split())
        raise CheckpointError(f"The config.json of {name} is not valid: {cause}. Correct that value.") from error
    config.name_or_path = name
    return config


def read_generation_config(name: str, hub: dict[str, Any]) -> GenerationConfig:
    if (file := optional_file(name, "generation_config.json", hub)) is not None:
        return GenerationConfig.from_dict(read_json(file))
    return GenerationConfig.from_model_config(read_json(Path(name, hub.get("subfolder") or "", "config.json")))


@contextmanager
def naming_unknown_values(name: str, config: Any) -> Iterator[None]:
    """A model looks its activation and the like up by name, and of a misspelt one says no more than `KeyError`."""
    try:
        yield
    except KeyError as error:
        fields = _fields(config.to_dict()) if isinstance(config, PreTrainedConfig) else ()
        for field, value in fields:
            if isinstance(value, str) and error.args == (value,):
                raise CheckpointError(
                    f"The config.json of {name} gives {field} as {value!r}, which transformers does not know. "
                    "Correct its spelling and capitals, or upgrade transformers."
                ) from error
        raise


def _fields(settings: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for field, value in settings.items():
        yield from _fields(value) if isinstance(value, dict) else [(field, value)]


def quantization_settings(name: str, config: PreTrainedConfig, hub: dict[str, Any]) -> dict[str, Any] | None:
    """What `config.quantization_config` should be, where `from_pretrained` would miss that the model is quantised."""
    if given := getattr(config, "quantization_config", None):
        method = given.get("quant_method") if isinstance(given, dict) else None
        is_misspelt = isinstance(method, str) and type(method) is str and method != method.strip().lower()
        return given | {"quant_method": str(method).strip().lower()} if is_misspelt else None
    for file, usual in _SIDE_FILES.items():
        if (path := optional_file(name, file, hub)) is not None:
            settings = read_json(path)
            return settings | {"quant_method": str(settings.get("quant_method") or usual).lower()}
    return None


def optional_file(name: str, file: str, hub: dict[str, Any]) -> Path | None:
    try:
        found = cached_file(name, file, **hub)
    except OSError:  # from_pretrained reports a model that cannot be reached
        return None
    return None if found is None else Path(found)
