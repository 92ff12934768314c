"""Nothing in the cache folder is used if another user could have written it."""

import os
import stat
import tempfile

import pytest

from accelerate_awq.custom_ops.runtime.disk_cache import entry_path, read_entry, write_entry
from accelerate_awq.custom_ops.runtime.notices import FallbackWarning

NAME = "graphs/key"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("ACCELERATE_AWQ_CACHE", str(tmp_path / "above/cache"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    before = os.umask(0)
    write_entry(NAME, b"first")
    os.umask(before)
    return tmp_path / "above/cache"


def test_it_is_made_private_whatever_the_umask(folder):
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    assert read_entry(NAME) == b"first"


@pytest.mark.parametrize("part", [NAME, "graphs", ".", ".."])
@pytest.mark.parametrize("exposure", ["mode", "owner", "group"])
def test_an_exposed_entry_is_made_again_elsewhere_with_one_warning(folder, part, exposure):
    path = folder / part
    if exposure != "mode" and os.geteuid():
        pytest.skip("only root can give a file away")
    path.chmod({"mode": 0o777, "owner": 0o755, "group": 0o775}[exposure])
    os.chown(path, 54321 if exposure == "owner" else -1, 54321 if exposure == "group" else -1)
    with pytest.warns(FallbackWarning, match="Another user could have written"):
        assert read_entry(NAME) is None
    write_entry(NAME, b"second")
    assert (read_entry(NAME), (folder / NAME).read_bytes()) == (b"second", b"first")


def test_a_sticky_folder_above_is_no_exposure(folder):
    folder.parent.chmod(0o1777)
    assert read_entry(NAME) == b"first"


def test_the_other_place_is_checked_too(folder):
    folder.chmod(0o777)
    with pytest.warns(FallbackWarning):
        write_entry(NAME, b"second")
    entry_path(NAME).chmod(0o666)
    assert read_entry(NAME) is None
