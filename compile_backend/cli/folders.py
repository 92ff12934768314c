"""Folders that appear only once they are complete."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def whole_or_nothing(destination: Path, overwrite: bool = False) -> Iterator[Path]:
    """A path in a scratch folder. It becomes `destination` if the block succeeds, and disappears if it does not."""
    destination = destination.resolve()
    _check_free(destination, overwrite)
    nearest = next(parent for parent in destination.parents if parent.exists())
    try:
        scratch = tempfile.TemporaryDirectory(prefix=f".{destination.name}.", dir=nearest)
    except OSError as error:
        raise ValueError(f"Cannot write in {nearest} ({error.strerror}). Choose another destination.") from error
    with scratch:
        folder, old = Path(scratch.name, "new"), Path(scratch.name, "old")
        yield folder
        _check_free(destination, overwrite)
        destination.parent.mkdir(parents=True, exist_ok=True)
        try:
            if destination.exists():
                destination.replace(old)
            folder.replace(destination)
        finally:
            if old.exists() and not destination.exists():
                old.replace(destination)


def _check_free(destination: Path, overwrite: bool) -> None:
    if not destination.exists() or (destination.is_dir() and not any(destination.iterdir())):
        return
    if not overwrite:
        raise ValueError(f"{destination} already exists. Choose another name, or pass --overwrite to replace it.")
    if not (destination / "config.json").is_file():
        raise ValueError(f"{destination} holds no model, so --overwrite leaves it alone. Choose another name.")


def refuse_overlap(source: str, destination: Path) -> None:
    if Path(source).expanduser().exists() and Path(source).expanduser().resolve().is_relative_to(destination.resolve()):
        raise ValueError(f"{destination} already exists and holds the source. Choose another name.")
