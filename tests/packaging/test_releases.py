"""A program that was written against a release keeps working. The files in releases/ are never edited."""

import json
from pathlib import Path

import pytest

from support.surface import surface

RELEASES = sorted(Path(__file__).with_name("releases").glob("*.json"))


def breaks(released, current):
    """What has gone or changed, what has moved to another position, and what has become required."""
    for part, entries in released.items():
        for name, before in entries.items():
            now = current[part].get(name, [])
            yield from (f"{name} has lost {item}" for item in before if item not in now)
            if part in ("callables", "commands"):
                by_position = [[x for x in each if "keyword-only" not in x and "--" not in x] for each in (before, now)]
                if by_position[0] != by_position[1][: len(by_position[0])]:
                    yield f"{name} has another order"
                yield from (f"{name} now needs {item}" for item in now if item not in before and " = " not in item)


@pytest.fixture(scope="module")
def current():
    pytest.importorskip("fastapi")
    return surface()


@pytest.mark.parametrize("release", RELEASES, ids=lambda file: file.stem)
def test_names_arguments_flags_routes_and_schemas_stay(current, release):
    assert list(breaks(json.loads(release.read_text()), current)) == []


@pytest.mark.parametrize(
    ("now", "expected"),
    [
        (["a", "b = 1", "c = 2"], []),
        (["a", "b = 2"], ["f has lost b = 1", "f has another order"]),
        (["a", "c = 2", "b = 1"], ["f has another order"]),
        (["a", "b = 1", "--c"], ["f now needs --c"]),
    ],
)
def test_each_kind_of_break_is_noticed(now, expected):
    assert list(breaks({"commands": {"f": ["a", "b = 1"]}}, {"commands": {"f": now}})) == expected
