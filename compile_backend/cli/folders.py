"""Writing a model into a folder: all of it or none, and no other file there is touched."""

import errno
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from accelerate_awq.model_patches.loading.files import holds_model, model_files
from accelerate_awq.model_patches.loading.plan import listed

_SCRATCH = ".accelerate-awq-partial-"
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextmanager
def whole_or_nothing(destination: Path, overwrite: bool = False) -> Iterator[Path]:
    """A path in a scratch folder. Its files go to `destination` if the block succeeds, and disappear if it does not."""
    destination = destination.resolve()
    nearest = next(folder for folder in (destination, *destination.parents) if folder.exists())
    for folder in {nearest, destination.parent}:
        _clear_scratch(folder)
    _check_free(destination, overwrite)
    try:
        scratch = tempfile.TemporaryDirectory(prefix=_SCRATCH, dir=nearest)
    except OSError as error:
        raise ValueError(f"Cannot write in {nearest} ({error.strerror}). Choose another destination.") from error
    with scratch, _naming_full_disk(destination), FileLock(Path(scratch.name, "lock")):
        new = Path(scratch.name, "new")
        yield new
        _check_free(destination, overwrite)
        if destination.exists():
            _replace_model(destination, new, old=Path(scratch.name, "old"))
        else:
            destination.parent.mkdir(parents=True, exist_ok=True)
            new.replace(destination)


def _clear_scratch(folder: Path) -> None:
    """A run holds its lock until it ends, however it ends."""
    for scratch in folder.glob(f"{_SCRATCH}*"):
        if not scratch.is_dir() or scratch.is_symlink():
            continue
        with suppress(OSError):  # a timeout is one
            with FileLock(scratch / "lock", timeout=0):
                was_replacing = (scratch / "old").exists()
            if was_replacing:
                print(
                    f"Warning: a run was killed while replacing a model, whose files are in {scratch}.", file=sys.stderr
                )
            else:
                shutil.rmtree(scratch)


@contextmanager
def _naming_full_disk(destination: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # safetensors and tokenizers have their own, with the number in the text
        match = re.search(r"os error (\d+)", str(error))
        if (number := int(match[1]) if match else getattr(error, "errno", 0)) not in _NO_ROOM:
            raise
        cure = "Free some space, or choose another destination."
        raise OSError(f"{destination} was not written ({os.strerror(number)}). {cure}") from error


def _replace_model(destination: Path, new: Path, old: Path) -> None:
    """config.json leaves first and arrives last, so the folder never loads as a mix of the two models."""
    leaving = model_files(destination)
    arriving = [file.relative_to(new) for file in new.rglob("*") if file.is_file()]
    clashing = {name for name in arriving if os.path.lexists(destination / name) and destination / name not in leaving}
    moves = [(file, old / file.relative_to(destination)) for file in sorted(leaving, key=_is_config, reverse=True)]
    moves += [(new / name, destination / name) for name in sorted(set(arriving) - clashing, key=_is_config)]
    with ExitStack() as undo:
        for source, target in moves:
            target.parent.mkdir(parents=True, exist_ok=True)
            source.replace(target)
            undo.callback(target.replace, source)
        undo.pop_all()
    if clashing:
        names = listed(sorted(map(str, clashing)))
        print(f"Warning: kept {names} in {destination}, and did not copy the source's.", file=sys.stderr)


def _is_config(file: Path) -> bool:
    return file.name == "config.json"


def _check_free(destination: Path, overwrite: bool) -> None:
    if not destination.exists():
        return
    if destination.is_dir() and all(entry.name.startswith(_SCRATCH) for entry in destination.iterdir()):
        return
    if not overwrite:
        raise ValueError(f"{destination} already exists. Choose another name, or pass --overwrite to replace it.")
    if not holds_model(destination):
        raise ValueError(f"{destination} holds no model, so --overwrite leaves it alone. Choose another name.")


def refuse_overlap(source: str, destination: Path) -> None:
    if Path(source).expanduser().exists() and Path(source).expanduser().resolve().is_relative_to(destination.resolve()):
        raise ValueError(f"{destination} already exists and holds the source. Choose another name.")
