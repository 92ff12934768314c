"""Where built and measured things are kept between processes. All of it can be deleted, and is then made again.

Some entries are code, so one that another user could have written is never used.
"""

import atexit
import contextlib
import os
import shutil
import stat
import sys
import tempfile
import warnings
from functools import cache
from pathlib import Path

from accelerate_awq.custom_ops.runtime.notices import FallbackWarning

_warned: set[Path] = set()  # the cache folders that have been passed over


def cache_folder() -> Path:
    if chosen := os.environ.get("ACCELERATE_AWQ_CACHE"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "accelerate_awq"


def entry_path(name: str) -> Path:
    """The entry's place: in the cache folder or, if another user could write it there, in a private folder."""
    folder = cache_folder()
    path = _prepared(folder, name)
    exposed = _exposed_part(path)
    if exposed is None:
        return path
    private = Path(tempfile.gettempdir(), f"accelerate_awq-{os.geteuid()}")
    if _exposed_part(_prepared(private, name)) is not None:
        private = _folder_of_this_process()
    if folder not in _warned:
        _warned.add(folder)
        problem = f"Another user could have written {exposed}, so what it holds is built again in {private}."
        hint = "Delete it, or set ACCELERATE_AWQ_CACHE to a folder that only you can write."
        warnings.warn(f"{problem} {hint}", FallbackWarning, stacklevel=2)
    return _prepared(private, name)


def read_entry(name: str) -> bytes | None:
    try:
        return entry_path(name).read_bytes()
    except OSError:
        return None


def write_entry(name: str, content: bytes) -> None:
    """Other processes see all of the entry or none of it. A cache that cannot be written is done without."""
    path = entry_path(name)
    with contextlib.suppress(OSError), tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        file = Path(scratch, path.name)
        file.write_bytes(content)
        file.chmod(0o644)
        file.replace(path)


def _prepared(folder: Path, name: str) -> Path:
    """The entry's path without links. Its folders are made now, so that nobody else makes them after the check."""
    path = folder / name
    with contextlib.suppress(OSError):
        for parent in reversed(path.parents):
            if not parent.exists():
                parent.mkdir(0o755 if folder in parent.parents else 0o700, exist_ok=True)
    return Path(os.path.realpath(path))


def _exposed_part(path: Path) -> Path | None:
    """The file, or a folder above it, that someone but this user and root could change."""
    if sys.platform == "win32":  # where a profile is private by its access lists
        return None
    for part in (*reversed(path.parents), path):
        try:
            status = part.lstat()
        except OSError:  # then nothing under it can be read either
            return None
        if status.st_uid not in (0, os.geteuid()):
            return part
        is_shared = status.st_mode & stat.S_IWOTH or (status.st_mode & stat.S_IWGRP and not _is_own(status.st_gid))
        # In a sticky folder such as /tmp others can add an entry, but not replace a folder of ours.
        is_sticky = status.st_mode & stat.S_ISVTX and part not in (path, path.parent)
        if is_shared and not is_sticky:
            return part
    return None


@cache
def _is_own(group_id: int) -> bool:
    """Whether this user is the group's only member, as where the usual umask is 002."""
    import grp
    import pwd

    try:
        group, user = grp.getgrgid(group_id), pwd.getpwuid(os.geteuid()).pw_name
    except KeyError:
        return False
    return group.gr_name == user and set(group.gr_mem) <= {user}


@cache
def _folder_of_this_process() -> Path:
    folder = tempfile.mkdtemp(prefix="accelerate_awq-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)
