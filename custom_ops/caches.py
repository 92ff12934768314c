"""Where built and measured things are kept between processes. All of it can be deleted, and is then made again."""

import contextlib
import os
import tempfile
from pathlib import Path


def cache_folder() -> Path:
    if chosen := os.environ.get("ACCELERATE_AWQ_CACHE"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "accelerate_awq"


def read_entry(name: str) -> bytes | None:
    try:
        return (cache_folder() / name).read_bytes()
    except OSError:
        return None


def write_entry(name: str, content: bytes) -> None:
    """Other processes see all of the entry or none of it. A cache that cannot be written is done without."""
    path = cache_folder() / name
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            Path(scratch, path.name).write_bytes(content)
            Path(scratch, path.name).replace(path)
