"""A checkpoint's JSON files, as old tools wrote them and as people edit them."""

import codecs
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from transformers import AutoConfig, PreTrainedConfig
from transformers.utils import cached_file

from accelerate_awq.model_patches.errors import CheckpointError

# transformers reads these itself, and takes a damaged generation_config.json for a missing one.
_READ_BY_TRANSFORMERS = ("config.json", "generation_config.json", "model.safetensors.index.json")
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
        start = file.read_bytes()[:4]
        if start.startswith(codecs.BOM_UTF8) or b"\0" in start:
            raise CheckpointError(
                f"{file} starts with a byte-order mark or is UTF-16, which transformers cannot read. "
                "Save it as UTF-8 without a byte-order mark."
            )


def read_config(name: str, hub: dict[str, Any], trust_remote_code: bool | None = None) -> PreTrainedConfig:
    try:
        config: PreTrainedConfig = AutoConfig.from_pretrained(name, trust_remote_code=trust_remote_code, **hub)
    except (OSError, ValueError, ImportError):
        raise
    except Exception as error:  # its checks of each field's type have exceptions of their own
        cause = " ".join(str(error).split())
        raise CheckpointError(f"The config.json of {name} is not valid: {cause}. Correct that value.") from error
    return config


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
