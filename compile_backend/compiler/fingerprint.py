"""All that a traced step depends on. Each request reads it afresh, which is how a changed model is noticed."""

import hashlib
import os
import sys
from dataclasses import is_dataclass
from enum import Enum
from functools import cache, cached_property, partial
from pathlib import Path, PurePath
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType

import numpy as np
import torch
import transformers
from torch import Tensor, nn
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel
from transformers.quantizers import HfQuantizer

from accelerate_awq import custom_ops, model_patches
from accelerate_awq.custom_ops import torch_compat
from accelerate_awq.custom_ops.devices import device_for
from accelerate_awq.model_patches import hf_compat
from accelerate_awq.model_patches.paged.dynamic_rope import is_dynamic_rope

_KNOWN_PACKAGES = {"torch", "transformers", "accelerate_awq", "huggingface_hub", "kernels", *sys.stdlib_module_names}
_PLAIN = {type(None), bool, int, float, str, torch.dtype, torch.device}
_IRRELEVANT = {name for name in vars(nn.Module()) if "hook" in name}  # a model with hooks is not traced at all
_IRRELEVANT |= {torch_compat.CHILDREN, *hf_compat.BOOKKEEPING}
_SPELLED_OUT = (bytes, complex, range, PurePath)  # whose `repr` is all that there is to them
_PLAIN_PYTHON = ("transformers", "peft")  # whose objects keep all their state in attributes
_OUTSIDE_THE_STEP = (GenerationConfig, HfQuantizer)


class Fingerprint:
    """A model's structure, settings and code as `facts`, and its tensors by name. Their values are no facts."""

    def __init__(self, model: PreTrainedModel, modules: list[tuple[str, nn.Module]]) -> None:
        kernels = device_for(model.device).kernels
        self.facts: list[object] = [kernels.description, *kernels.by_op]
        self.tensors: dict[str, Tensor] = {}
        self.foreign_packages: set[str] = set()  # whose code the model runs
        self.unread: list[str] = []  # the paths of values whose content cannot be read
        self._seen: dict[int, str] = {}
        self._paths = {id(module): path for path, module in modules}
        for path, module in modules:
            self._read_module(path, module)

    @property
    def is_complete(self) -> bool:
        """Code from elsewhere may read anything, and an unread value may hold anything. Dynamo's guards must tell."""
        return not (self.foreign_packages or self.unread)

    @cached_property
    def key(self) -> str:
        """Means the same in another process, if `is_complete`."""
        everything = (_our_source(), torch.__version__, transformers.__version__, self.facts)
        return hashlib.sha256(repr(everything).encode()).hexdigest()

    def _read_module(self, path: str, module: nn.Module) -> None:
        kind = type(module)
        self.facts += (path, kind.__module__, kind.__qualname__)
        if self._is_new(kind, path):
            self._read_code(kind.forward)
            if self._is_new(source := sys.modules.get(kind.__module__), path) and source is not None:
                # Dynamo keeps what it has compiled among a module's globals, under names with two leading underscores.
                for name, item in list(vars(source).items()):
                    if type(item) is FunctionType and not name.startswith("__") and not _places_modules(item):
                        self._read_code(item)
                self.facts.append(_modified(getattr(source, "__file__", None)))
        if is_dynamic_rope(module):
            self._read(path, module.config)
        elif hf_compat.has_trainer_forward(module):  # which a step leaves out
            self._read(path, {name: value for name, value in vars(module).items() if name != "forward"})
        else:
            self._read(path, vars(module))

    def _is_new(self, item: object, path: str) -> bool:
        return self._seen.setdefault(id(item), path) is path

    def _read(self, path: str, item: object) -> None:
        facts = self.facts
        if isinstance(item, dict):
            for name, value in item.items():
                if name in _IRRELEVANT:
                    continue
                if type(value) in _PLAIN:
                    facts += (name, value)
                elif isinstance(value, Tensor) or not isinstance(value, dict) or value:
                    facts.append(name)
                    self._read(f"{path}/{name}", value)
        elif isinstance(item, Tensor):
            if type(item) not in (Tensor, nn.Parameter):
                self.foreign_packages.add(type(item).__module__.partition(".")[0])
            self.tensors[path] = item
            facts += (self._seen.setdefault(id(item), path), item.shape, item.stride(), item.dtype, item.device)
        elif isinstance(item, tuple(_PLAIN)):
            facts.append(item)
        elif isinstance(item, list | tuple):
            self._read(path, dict(enumerate(item)))
        elif isinstance(item, set | frozenset):
            self._read(path, sorted(item, key=str))
        elif isinstance(item, PreTrainedConfig):
            if self._is_new(item, path):
                self._read(path, vars(item))
        else:
            self._read_object(path, item)

    def _read_object(self, path: str, item: object) -> None:
        """By its content, if its kind says where all of that is. Otherwise it is `unread`."""
        kind, facts = type(item), self.facts
        facts += (kind.__module__, kind.__qualname__)
        if isinstance(item, _OUTSIDE_THE_STEP) or _package(kind) == "accelerate_awq":
            return
        if isinstance(item, np.generic | np.ndarray) and not item.dtype.hasobject:
            facts += (item.dtype.str, item.shape, hashlib.sha256(item.tobytes()).digest())
        elif isinstance(item, _SPELLED_OUT):
            facts.append(repr(item))
        elif isinstance(item, Enum):
            self._read(path, item.value)
        elif isinstance(item, nn.Module) and id(item) in self._paths:
            facts.append(self._paths[id(item)])
        elif isinstance(item, MethodType):
            self._read(f"{path}/function", item.__func__)
            self._read(f"{path}/self", item.__self__)
        elif _is_known_by_name(item):
            facts += (item.__module__, getattr(item, "__qualname__", None))
            self._note_package(_package(item))
        elif not self._is_new(item, path):
            facts.append(self._seen[id(item)])
        elif isinstance(item, nn.Module) and not torch_compat.forward_hooks(item):  # one that is no child of the model
            for own_path, module in all_modules(item, path):
                self._read_module(own_path, module)
        elif type(item) is partial:
            self._read(path, [item.func, item.args, item.keywords])
        elif isinstance(item, FunctionType):
            self._read_code(item)
            cells = [cell.cell_contents for cell in item.__closure__ or ()]
            self._read(path, [cells, item.__defaults__, item.__kwdefaults__])
        elif (is_dataclass(item) or _package(kind) in _PLAIN_PYTHON) and hasattr(item, "__dict__"):
            self._note_package(_package(kind))
            self._read(path, vars(item))
        else:
            self.unread.append(path.lstrip("/").replace("/", "."))

    def _note_package(self, package: str) -> None:
        if package not in _KNOWN_PACKAGES:
            self.foreign_packages.add(package)

    def _read_code(self, function: object) -> None:
        if not isinstance(function, FunctionType | MethodType) or not hasattr(function, "__code__"):
            self._read_object("a forward method", function)
            return
        if isinstance(wrapped := getattr(function, "__wrapped__", None), FunctionType):
            self._read_code(wrapped)
        package = getattr(function, "__globals__", {}).get("__name__", "").partition(".")[0]
        self.facts += (package, function.__qualname__, function.__code__.co_firstlineno)
        if package not in _KNOWN_PACKAGES:
            self.facts.append(function.__code__)
            self.foreign_packages.add(package)


def all_modules(module: nn.Module, path: str = "") -> list[tuple[str, nn.Module]]:
    """`named_modules` with duplicates, in a fraction of its time."""
    found = [(path, module)]
    for name, child in getattr(module, torch_compat.CHILDREN).items():
        if child is not None:
            found += all_modules(child, f"{path}.{name}" if path else name)
    return found


def _is_known_by_name(item: object) -> bool:
    """A class, or a function in C that is bound to no object."""
    if isinstance(item, BuiltinFunctionType):
        return isinstance(item.__self__, ModuleType | type | None)
    return isinstance(item, type)


def _places_modules(function: FunctionType) -> bool:
    """Gemma 4's source imports one of these. It only adds hooks, and a model with hooks is not traced."""
    return function.__module__ == "accelerate.hooks"


def _package(item: object) -> str:
    return str(getattr(item, "__module__", None)).partition(".")[0]


@cache
def _modified(file: str | None) -> int | None:
    return os.stat(file).st_mtime_ns if file and os.path.exists(file) else None


@cache
def _our_source() -> str:
    folders = (Path(__file__).parents[1], *(Path(package.__path__[0]) for package in (custom_ops, model_patches)))
    files = sorted({file for folder in folders for file in folder.rglob("*.py")})
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
