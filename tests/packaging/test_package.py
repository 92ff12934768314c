import ast
import re
import shutil
import sys
import zipfile
from importlib import metadata

import pytest

from support.processes import TESTS, run_python

ROOT = TESTS.parent
FOLDERS = {
    "compile_backend": "accelerate_awq",
    "custom_ops": "accelerate_awq/custom_ops",
    "model_patches": "accelerate_awq/model_patches",
}


def test_the_wheel_holds_every_source_under_one_name(tmp_path):
    pytest.importorskip("build.__main__")
    expected = set()
    for folder, package in FOLDERS.items():
        copied = shutil.copytree(
            ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("__pycache__", "*.egg-info")
        )
        expected |= {f"{package}/{file.relative_to(copied).as_posix()}" for file in copied.rglob("*") if file.is_file()}
    for file in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / file, tmp_path)
    run_python("-m", "build", "--no-isolation", tmp_path)  # the source archive, and the wheel from that

    with zipfile.ZipFile(next((tmp_path / "dist").glob("*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == expected
        described = wheel.read(next(name for name in wheel.namelist() if name.endswith("METADATA"))).decode()
    assert all("extra ==" in line for line in described.splitlines() if line.startswith("Requires-Dist: triton"))


def test_every_package_that_the_source_imports_is_declared():
    sources = (file.read_text() for folder in FOLDERS for file in (ROOT / folder).rglob("*.py"))
    nodes = [node for source in sources for node in ast.walk(ast.parse(source))]
    modules = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    modules |= {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    imported = {module.partition(".")[0] for module in modules} - {*sys.stdlib_module_names, "accelerate_awq"}
    declared = {re.match(r"[\w-]+", line)[0] for line in metadata.requires("accelerate-awq") if '"dev"' not in line}
    assert {"pillow" if name == "PIL" else name for name in imported} - declared == {
        "triton"
    }  # torch's GPU builds bring their own


def test_importing_registers_the_loader_and_nothing_else(tmp_path):
    code = """
import os, sys, threading, torch
from transformers import AttentionInterface, PreTrainedModel
from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING as loaders
from torch._dynamo import config as dynamo
from torch._inductor import config as inductor

def state():
    settings = dynamo.get_config_copy(), inductor.get_config_copy()
    threads = torch.get_num_threads()
    return dict(os.environ), threading.active_count(), list(AttentionInterface()), repr(settings), threads

torch.set_num_threads(os.cpu_count() + 1)
before, stock = state(), dict(loaders)
import accelerate_awq
assert state() == before
assert {name for name in loaders if loaders[name] is not stock[name]} == {"awq", "compressed-tensors"}
assert not torch.cuda.is_initialized()
assert not any(name.startswith("accelerate_awq.custom_ops.triton") for name in sys.modules)
"""
    run_python("-c", code, ACCELERATE_AWQ_CACHE=tmp_path)
    assert not list(tmp_path.iterdir())
