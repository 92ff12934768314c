"""Which files are a checkpoint's, and what they hold, which is learnt without reading any tensor."""

import contextlib
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from transformers import PreTrainedConfig
from transformers.modeling_utils import str_to_torch_dtype
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, WEIGHTS_INDEX_NAME, WEIGHTS_NAME
from transformers.utils.hub import get_checkpoint_shard_files

from accelerate_awq.custom_ops.runtime.notices import first_line
from accelerate_awq.model_patches.errors import CheckpointError
from accelerate_awq.model_patches.loading.settings import optional_file, read_json

_ENTRY_FILES = (SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME, WEIGHTS_NAME, WEIGHTS_INDEX_NAME)  # the first one counts
PROCESSOR_FILES = (
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "chat_template.json",
)
_MODEL_FILES = (
    *_ENTRY_FILES,
    *("model-?????-of-?????.safetensors", "pytorch_model-?????-of-?????.bin"),
    *("config.json", "generation_config.json", "quant_config.json", "quantize_config.json", "recipe.yaml"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "tekken.json"),
    *("tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "vocab.json", "vocab.txt", "merges.txt"),
    *("chat_template.jinja", "additional_chat_templates/*.jinja"),
    *PROCESSOR_FILES,
    *("modules.json", "sentence_bert_config.json", "config_sentence_transformers.json"),
    *("?_Pooling/config.json", "?_Normalize/config.json", "?_Dense/config.json", "?_Dense/model.safetensors"),
)


class Stored(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype | str
    file: Path
    key: str  # its name in the file


def read_headers(files: Iterable[str | Path]) -> dict[str, Stored]:
    tensors: dict[str, Stored] = {}
    for file in map(Path, files):
        try:
            with file.open("rb") as stream:
                is_pointer = stream.read(64).startswith(b"version https://git-lfs")
            if not is_pointer:
                tensors |= _safetensors_header(file) if file.suffix == ".safetensors" else _pickle_header(file)
        except Exception as error:  # the parsers raise all sorts on damaged input
            problem = "is missing" if not file.exists() else f"is truncated or damaged ({first_line(error)})"
            raise CheckpointError(f"{file} {problem}. Download or copy it again.") from error
        if is_pointer:
            raise CheckpointError(f"{file} is a Git LFS pointer, not the weights. Run `git lfs pull` in its folder.")
    return tensors


def read_tensors(stored: Mapping[str, Stored]) -> dict[str, torch.Tensor]:
    """Each file is opened once, and mapped if its format allows that."""
    tensors: dict[str, torch.Tensor] = {}
    for file in {part.file for part in stored.values()}:
        keys = {name: part.key for name, part in stored.items() if part.file == file}
        if file.suffix == ".safetensors":
            with safe_open(file, framework="pt") as opened:
                tensors |= {name: opened.get_tensor(key) for name, key in keys.items()}
        else:
            loaded = torch.load(file, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
            tensors |= {name: loaded[key].clone() for name, key in keys.items()}
    return {name: tensors[name] for name in stored}


def weight_files(folder: Path) -> list[Path]:
    """The files that `from_pretrained` would read in `folder` by default, or else those of AutoGPTQ."""
    named = read_json(config).get("transformers_weights") if (config := folder / "config.json").is_file() else None
    names = [named] if named else chain(_ENTRY_FILES, _old_names(str(folder), {}))
    entry = next(filter(Path.is_file, map(folder.joinpath, names)), None)
    if entry is None or not entry.name.endswith(".index.json"):
        return [entry] if entry else []
    try:
        return list(map(Path, get_checkpoint_shard_files(str(folder), str(entry))[0]))
    except (KeyError, AttributeError, TypeError, ValueError) as error:
        raise CheckpointError(f"{entry} is no index of shards ({first_line(error)}). Download it again.") from error


def old_weights_name(name: str, config: PreTrainedConfig, hub: dict[str, Any]) -> str | None:
    """What AutoGPTQ called the weights, if there are none that `from_pretrained` would find."""
    if getattr(config, "transformers_weights", None):
        return None
    old = next((file for file in _old_names(name, hub) if optional_file(name, file, hub)), None)
    return None if old is None or any(optional_file(name, file, hub) for file in _ENTRY_FILES) else old


def _old_names(name: str, hub: dict[str, Any]) -> Iterator[str]:
    if (file := optional_file(name, "quantize_config.json", hub)) is not None:
        settings = read_json(file)
        usual = f"gptq_model-{settings.get('bits')}bit-{settings.get('group_size')}g"
        for base in dict.fromkeys((Path(str(settings.get("model_file_base_name") or usual)).name, usual)):
            yield from (f"{base}.safetensors", f"{base}.safetensors.index.json") * (base != "model")
    if len(local := list(Path(name, hub.get("subfolder") or "").glob("gptq_model-*.safetensors"))) == 1:
        yield local[0].name


def holds_model(folder: Path) -> bool:
    """Many programs have a config.json. A model's names its type."""
    try:
        return "model_type" in read_json(folder / "config.json")
    except (OSError, CheckpointError):
        return False


def model_files(folder: Path) -> set[Path]:
    """The weights, settings, tokenizer and processor in `folder`, and nothing that lies outside it."""
    found = {file for pattern in _MODEL_FILES for file in folder.glob(pattern)}
    with contextlib.suppress(CheckpointError):  # a damaged model can be replaced too
        found |= {file for file in weight_files(folder) if file.suffix in (".safetensors", ".bin")}
    inside = (file for file in found if file.parent.resolve().is_relative_to(folder.resolve()))
    return {file for file in inside if file.is_file() or file.is_symlink()}


def _safetensors_header(file: Path) -> dict[str, Stored]:
    with safe_open(file, framework="pt") as opened:  # this also checks the header against the file's length
        tensors = {}
        for name in opened.keys():  # noqa: SIM118 (not a dict)
            part = opened.get_slice(name)
            dtype = str_to_torch_dtype.get(part.get_dtype(), part.get_dtype())
            tensors[name] = Stored(tuple(part.get_shape()), dtype, file, name)
        return tensors


def _pickle_header(file: Path) -> dict[str, Stored]:
    tensors = torch.load(file, map_location="meta", weights_only=True, mmap=zipfile.is_zipfile(file))
    return {name: Stored(tuple(tensor.shape), tensor.dtype, file, name) for name, tensor in tensors.items()}
