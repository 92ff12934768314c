"""Fail if the source uses another package's private name outside the two files that are kept for that."""

import ast
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from torch import nn
from transformers import GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.quantizers import HfQuantizer

FOLDERS = ("compile_backend", "custom_ops", "model_patches")
ALLOWED = ("custom_ops/torch_compat.py", "model_patches/hf_compat.py")
PRIVATE = re.compile(r"_[a-zA-Z]\w*")
OF_NAMED_TUPLES = {"_asdict", "_fields", "_replace"}
INHERITED = {
    name
    for base in (nn.Module(), PreTrainedModel, GenerationMixin, PreTrainedConfig, HfQuantizer)
    for name in dir(base)
}


def used(node: ast.AST) -> Iterator[str]:
    if isinstance(node, ast.Attribute):
        yield node.attr
    elif isinstance(node, ast.Constant) and isinstance(node.value, str):  # for getattr and the like
        yield node.value
    elif isinstance(node, ast.keyword) and node.arg:
        yield node.arg
    elif isinstance(node, ast.alias):
        yield from node.name.split(".")
    elif isinstance(node, ast.ImportFrom) and node.module:
        yield from node.module.split(".")
    elif isinstance(node, ast.ClassDef):
        yield from (method.name for method in node.body if isinstance(method, ast.FunctionDef))


def defined(node: ast.AST) -> Iterator[str]:
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
        yield node.name
    elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self":
        yield node.attr


def foreign_names(source: str) -> list[tuple[int, str]]:
    """Private names that the file does not define, or that would override one of a base class of ours."""
    nodes = list(ast.walk(ast.parse(source)))
    own = {name for node in nodes for name in defined(node)}
    if any(isinstance(node, ast.ClassDef) and node.bases for node in nodes):
        own -= INHERITED
    known = own | OF_NAMED_TUPLES
    return [
        (node.lineno, name) for node in nodes for name in used(node) if PRIVATE.fullmatch(name) and name not in known
    ]


if __name__ == "__main__":
    files = sorted(file for folder in FOLDERS for file in Path(folder).rglob("*.py") if file.as_posix() not in ALLOWED)
    found = [f"{file}:{line}: {name}" for file in files for line, name in foreign_names(file.read_text())]
    sys.exit("\n".join([*found, f"Move these private names to {' or '.join(ALLOWED)}."]) if found else 0)
