"""Run Python in a process of its own, and the command line in this one."""

import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

from accelerate_awq.cli import main

TESTS = Path(__file__).parents[1]


def environment(**variables):
    inherited = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    path = os.pathsep.join(filter(None, [str(TESTS), os.environ.get("PYTHONPATH")]))
    return inherited | {"PYTHONPATH": path} | {name: str(value) for name, value in variables.items()}


def run_python(*arguments, check=True, **variables):
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(command, env=environment(**variables), capture_output=True, text=True, check=False)
    assert result.returncode == 0 or not check, result.stdout[-2000:] + result.stderr[-4000:]
    return result


def run_command(*arguments):
    """What `accelerate-awq` exits with: a status, or the message that Python prints before it exits with 1."""
    with mock.patch.object(sys, "argv", ["accelerate-awq", *map(str, arguments)]), pytest.raises(SystemExit) as stop:
        main()
    return stop.value.code
