"""`accelerate-awq bench` reports what it should. How fast anything is, is not tested."""

import importlib
import json
import sys

import pytest

from accelerate_awq.benchmark import shapes, table
from accelerate_awq.benchmark.workloads import Prompt, sharegpt
from support.processes import TESTS, run_command, run_python

SHORT = ("--prefill", "8,40", "--decode", 4, "--rounds", 1, "--device", "cpu")


def test_a_shape_as_json_with_a_chart(tmp_path, capsys, monkeypatch):
    pytest.importorskip("matplotlib")
    monkeypatch.setitem(shapes.SHAPES, "toy", ("qwen2", (128, 256, 2, 4, 2), 512, False))
    assert run_command("bench", "--shape", "toy", "--batch", "1,2", *SHORT, "--json", "--plot", tmp_path / "a.png") == 0
    report = json.loads(capsys.readouterr().out)
    assert [(row["batch"], row["prefill_length"]) for row in report["rows"]] == [(1, 8), (1, 40), (2, 8), (2, 40)]
    assert all(row["decode_tokens_per_s"] > 0 < row["unquantised"]["prefill_tokens_per_s"] for row in report["rows"])
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


def test_a_model_as_a_table_whose_twin_does_not_fit(qwen, capsys, monkeypatch):
    monkeypatch.setattr(table, "free_bytes", lambda device: 0)
    assert run_command("bench", qwen.path, *SHORT) == 0
    output = capsys.readouterr().out
    assert "unquantised  does not fit" in output
    assert output.splitlines()[-3].split()[:3] == ["batch", "prefill", "decode"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((), "either a MODEL or a --shape"),
        (("--shape", "gpt-5"), "Choose from qwen2.5-0.5b"),
        (("--shape", "qwen2.5-7b", "--batch", "1,x"), "positive whole numbers"),
        (("--shape", "qwen2.5-7b", "--plot", "no/such/folder.png"), "a folder that exists"),
    ],
)
def test_mistakes_are_named_before_any_work(arguments, message):
    assert message in run_command("bench", *arguments)


def test_a_stage_for_a_card_keeps_its_rows_and_the_next_runs_however_it_ends(tmp_path, monkeypatch, capsys):
    monkeypatch.syspath_prepend(TESTS.parent / "bench")
    on_gpu = importlib.import_module("on_gpu")
    row = {"shape": "7b", "phase": "decode", "case": "batch 1", "peer": "compiled", "ours": [2.0], "theirs": []}
    row["our run"] = {"replays": 127, "fallbacks": ["it rains"]}
    endings = {
        "doctor": "os.kill(os.getpid(), signal.SIGKILL)",
        "tests": "signal.signal(signal.SIGINT, lambda *_: print(42)); signal.pause()",
        "profile": "pass",
    }

    def command_for(stage, out, *_):
        save = f"pathlib.Path({str(out / f'{stage}.jsonl')!r}).write_text({json.dumps(row) + chr(10)!r})"
        return [sys.executable, "-c", f"import os, pathlib, signal; {save}; {endings[stage]}"]

    monkeypatch.setattr(on_gpu, "command_for", command_for)
    monkeypatch.setattr(on_gpu, "SECONDS", 3)
    monkeypatch.setattr(sys, "argv", ["on_gpu.py", "--rehearse", "--out", str(tmp_path), *endings])
    assert on_gpu.main() == 1
    stages = json.loads((tmp_path / "results.json").read_text())["stages"].values()
    assert [(x["status"].split()[0], x["rows"]) for x in stages] == [(x, [row]) for x in ("failed", "ran", "passed")]
    assert "42" in (tmp_path / "tests.log").read_text()  # it was interrupted first, and could say what had failed
    assert "2 tokens/s with graphs; 16-bit, compiled: stopped\n    fallback: it rains" in capsys.readouterr().out


def test_the_checkout_can_be_imported_without_being_installed(tmp_path):
    pytest.importorskip("tomllib")
    code = f"""
import importlib.metadata, importlib.util, pathlib, sys
sys.path.insert(0, {str(TESTS.parent / "bench")!r})
import on_gpu
assert importlib.util.find_spec("accelerate_awq") is None
on_gpu.make_importable(pathlib.Path({str(tmp_path)!r}))
folder = pathlib.Path(importlib.util.find_spec("accelerate_awq").origin).parent
assert (folder / "custom_ops" / "triton" / "norm.py").exists()
print(*importlib.metadata.distribution("accelerate-awq").entry_points.names)
"""
    assert run_python("-I", "-S", "-c", code).stdout == "awq\n"


def test_a_conversation_with_a_null_is_no_prompt(tmp_path):
    entries = [[{"from": "human", "value": text}, {"from": "gpt", "value": "Yes"}] for text in (None, "Why?")]
    (tmp_path / "chats.json").write_text(json.dumps([{"conversations": turns} for turns in entries]))
    assert sharegpt(tmp_path / "chats.json") == [Prompt("Why?", 2)]
