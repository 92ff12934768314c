"""All that a traced step depends on, as a key that means the same in another process."""

import hashlib
import os
import sys
from functools import cache
from pathlib import Path
from types import FunctionType, MethodType
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from accelerate_awq import custom_ops, model_patches
from accelerate_awq.custom_ops.devices import device_for

_KNOWN_PACKAGES = ("torch", "transformers", "accelerate_awq")
_PLAIN = (type(None), bool, int, float, str, torch.dtype, torch.device)
_IRRELEVANT = {"_modules", "name_or_path", "_name_or_path", "_commit_hash", "_weight_conversions", "rope_deltas"}
_IRRELEVANT |= {name for name in vars(nn.Module()) if "hook" in name}  # a model with hooks is not traced at all


class _ForeignCode(Exception):
    """Code from elsewhere may read anything, so only Dynamo's guards can tell whether its graph still holds."""


def fingerprint(model: PreTrainedModel, purpose: object = None) -> tuple[str, dict[str, Tensor]] | None:
    """A key for the model's structure, settings and code, and its tensors by name. None if there can be none."""
    reader = _Reader()
    try:
        for path, module in model.named_modules(remove_duplicate=False):
            reader.read_module(path, module)
    except _ForeignCode:
        return None
    kernels = device_for(model.device).kernels
    setting = (_our_source(), torch.__version__, transformers.__version__, kernels.description, list(kernels.by_op))
    return hashlib.sha256(repr((purpose, setting, reader.facts)).encode()).hexdigest()[:32], reader.tensors


class _Reader:
    def __init__(self) -> None:
        self.facts: list[Any] = []
        self.tensors: dict[str, Tensor] = {}
        self._seen: dict[int, str] = {}

    def read_module(self, path: str, module: nn.Module) -> None:
        kind = type(module)
        self.facts += (path, kind.__module__, kind.__qualname__, _code(kind.forward))
        if self._is_new(source := sys.modules[kind.__module__], path):
            # Dynamo keeps what it has compiled among a module's globals, under names that start with two underscores.
            own = [item for name, item in list(vars(source).items()) if not name.startswith("__")]
            functions = [_code(item) for item in own if isinstance(item, FunctionType)]
            self.facts += (functions, os.stat(source.__file__).st_mtime_ns if source.__file__ else None)
        self._read(path, vars(module))

    def _is_new(self, item: Any, path: str) -> bool:
        return self._seen.setdefault(id(item), path) is path

    def _read(self, path: str, item: Any) -> None:
        if isinstance(item, _PLAIN):
            self.facts.append(item)
        elif isinstance(item, dict):
            for name, value in item.items():
                if name not in _IRRELEVANT:
                    self.facts.append(str(name))
                    self._read(f"{path}/{name}", value)
        elif isinstance(item, list | tuple | set):
            for index, value in enumerate(sorted(item, key=str) if isinstance(item, set) else item):
                self._read(f"{path}/{index}", value)
        elif isinstance(item, Tensor):
            if type(item) not in (Tensor, nn.Parameter):
                raise _ForeignCode
            self.tensors[path] = item
            self.facts += (self._seen.setdefault(id(item), path), item.shape, item.stride(), item.dtype, item.device)
        elif isinstance(item, PreTrainedConfig):
            if self._is_new(item, path):
                self._read(path, vars(item))
        elif isinstance(item, FunctionType | MethodType):
            self.facts.append(_code(item))
        else:
            self.facts.append(getattr(item, "__qualname__", type(item).__qualname__))


def _code(function: Any) -> tuple[str, str, int]:
    if not isinstance(function, FunctionType | MethodType):
        return type(function).__module__, type(function).__qualname__, 0
    package = getattr(function, "__globals__", {}).get("__name__", "").partition(".")[0]
    if package not in (*_KNOWN_PACKAGES, "huggingface_hub", "kernels", *sys.stdlib_module_names):
        raise _ForeignCode
    return package, function.__qualname__, function.__code__.co_firstlineno


@cache
def _our_source() -> str:
    folders = (Path(__file__).parents[1], *(Path(package.__path__[0]) for package in (custom_ops, model_patches)))
    files = sorted({file for folder in folders for file in folder.rglob("*.py")})
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
