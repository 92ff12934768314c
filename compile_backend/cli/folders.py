"""Writing a model into a folder: all of it or none, and no other file there is touched."""

import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from accelerate_awq.model_patches.loading.files import holds_model, model_files
from accelerate_awq.model_patches.loading.plan import listed

_SCRATCH = ".accelerate-awq-partial-"


@contextmanager
def whole_or_nothing(destination: Path, overwrite: bool = False) -> Iterator[Path]:
    """A path in a scratch folder. Its files go to `destination` if the block succeeds, and disappear if it does not."""
    destination = destination.resolve()
    _check_free(destination, overwrite)
    nearest = next(folder for folder in (destination, *destination.parents) if folder.exists())
    try:
        scratch = tempfile.TemporaryDirectory(prefix=_SCRATCH, dir=nearest)
    except OSError as error:
        raise ValueError(f"Cannot write in {nearest} ({error.strerror}). Choose another destination.") from error
    with scratch:
        new = Path(scratch.name, "new")
        yield new
        _check_free(destination, overwrite)
        if destination.exists():
            _replace_model(destination, new, old=Path(scratch.name, "old"))
        else:
            destination.parent.mkdir(parents=True, exist_ok=True)
            new.replace(destination)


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
