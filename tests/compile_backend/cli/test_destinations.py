"""`quantize` and `convert` write a whole model or nothing, and touch no other file."""

import json
from pathlib import Path

import pytest
import torch
from filelock import FileLock

from accelerate_awq import load
from support.models import number_tokenizer, tiny
from support.processes import run_command

THE_USER_S = {"README.md", "notes.txt", ".git/HEAD", "runs/config.json", "model-backup.safetensors", "adapter.bin"}


def contents(folder):
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.fixture
def occupied(tmp_path):
    """An older model in shards, among the user's own files."""
    tiny("mistral").save_pretrained(folder := tmp_path / "occupied", max_shard_size="400KB")
    (folder / "vocab.json").write_text("{}")
    for name in THE_USER_S:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(f"my {name}")
    return folder


@pytest.fixture(params=["quantize", "convert"])
def command(request, tmp_path, qwen):
    if request.param == "convert":
        source = qwen.copy_to(tmp_path)
    else:
        tiny("llama").save_pretrained(source := tmp_path / "source")
    number_tokenizer().save_pretrained(source)
    (source / "README.md").write_text("the source's")
    return request.param, source, *["--method", "rtn"] * (request.param == "quantize")


def test_overwriting_replaces_the_model_and_nothing_else(command, occupied, tmp_path):
    assert run_command(*command, tmp_path / "fresh") == 0
    assert run_command(*command, occupied, "--overwrite") == 0
    assert contents(occupied) == contents(tmp_path / "fresh") | {name: f"my {name}".encode() for name in THE_USER_S}
    assert {entry.name for entry in occupied.iterdir() if entry.is_dir()} == {".git", "runs"}


def test_an_interruption_while_the_files_move_brings_the_old_model_back(command, occupied, monkeypatch):
    before, replace = contents(occupied), Path.replace

    def interrupt(file, target):
        if (file.parent.name, file.name) == ("new", "tokenizer.json"):
            raise OSError(5, "Input/output error")
        return replace(file, target)

    monkeypatch.setattr(Path, "replace", interrupt)
    assert "Input/output error" in run_command(*command, occupied, "--overwrite")
    assert contents(occupied) == before


def test_another_program_s_config_json_is_no_model(command, tmp_path):
    (folder := tmp_path / "site").mkdir()
    (folder / "config.json").write_text('{"port": 80}')
    assert "holds no model" in run_command(*command, folder, "--overwrite")
    assert contents(folder) == {"config.json": b'{"port": 80}'}


def test_an_index_or_a_link_leads_to_no_file_outside(qwen, occupied, tmp_path):
    (outside := tmp_path / "outside.safetensors").write_text("mine")
    (occupied / "tokenizer.model").symlink_to(outside)
    index = {"metadata": {}, "weight_map": {"a": "../outside.safetensors", "b": "notes.txt"}}
    (occupied / "model.safetensors.index.json").write_text(json.dumps(index))
    assert run_command("convert", qwen.path, occupied, "--overwrite") == 0
    assert (outside.read_text(), (occupied / "notes.txt").read_text()) == ("mine", "my notes.txt")


def test_the_current_folder_is_filled_in_place(qwen, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert run_command("convert", qwen.path, ".") == 0
    assert qwen.error(load(".", dtype=torch.float32, device_map="cpu")) < 0.002


def test_a_full_disk_gives_one_message_and_keeps_the_old_model(command, occupied):
    resource = pytest.importorskip("resource")
    before, limits = contents(occupied), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        message = run_command(*command, occupied, "--overwrite")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert message.startswith(f"Error: {occupied} was not written (File too large). Free some space")
    assert contents(occupied) == before


@pytest.mark.parametrize("destination", ["", "new"])
def test_the_scratch_of_a_killed_run_is_cleared_and_that_of_a_running_one_is_not(qwen, tmp_path, capsys, destination):
    killed, running, replacing = (tmp_path / f".accelerate-awq-partial-{name}" for name in "abc")
    for file in (killed / "lock", killed / "new/model.safetensors", running / "lock", replacing / "old/config.json"):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.touch()
    with FileLock(running / "lock"):
        assert run_command("convert", qwen.path, tmp_path / destination) == 0
    assert set(tmp_path.glob(".accelerate*")) == {running, replacing}
    assert f"files are in {replacing}" in capsys.readouterr().err
