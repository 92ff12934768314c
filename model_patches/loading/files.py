"""What a checkpoint's files hold, learnt without reading any tensor."""

import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import safe_open

from accelerate_awq.custom_ops.notices import first_line
from accelerate_awq.model_patches.errors import CheckpointError

_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}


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


def weight_files(folder: Path) -> list[Path]:
    """The files that `from_pretrained` would read in `folder` by default."""
    return sorted(folder.glob("model*.safetensors")) or sorted(folder.glob("pytorch_model*.bin"))


def _safetensors_header(file: Path) -> dict[str, Stored]:
    with safe_open(file, framework="pt") as opened:  # this also checks the header against the file's length
        slices = {name: opened.get_slice(name) for name in opened.keys()}  # noqa: SIM118 (not a dict)
        return {
            name: Stored(tuple(part.get_shape()), _DTYPES.get(part.get_dtype(), part.get_dtype()), file, name)
            for name, part in slices.items()
        }


def _pickle_header(file: Path) -> dict[str, Stored]:
    tensors = torch.load(file, map_location="meta", weights_only=True, mmap=zipfile.is_zipfile(file))
    return {name: Stored(tuple(tensor.shape), tensor.dtype, file, name) for name, tensor in tensors.items()}
