"""`accelerate-awq bench` reports what it should. How fast anything is, is not tested."""

import json

import pytest

from accelerate_awq.benchmark import shapes, table
from support.processes import run_command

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
