"""Finished blocks, kept in the cache folder until the whole run has succeeded."""

import contextlib
import hashlib
import time
from collections.abc import Iterable
from pathlib import Path
from types import TracebackType

import torch
from safetensors.torch import load, save
from torch import Tensor

from accelerate_awq.custom_ops.runtime.disk_cache import entry_path, read_entry, write_entry

_FOLDER = "quantising"
_KEPT_SECONDS = 14 * 24 * 3600  # for a run that nobody resumes


class Progress:
    """A block's key covers all that went into it and into those before, so nothing stale is ever taken up."""

    def __init__(self) -> None:
        self.resumed = 0
        self._hash = hashlib.sha256(b"".join(file.read_bytes() for file in sorted(Path(__file__).parent.glob("*.py"))))
        self._entries: list[str] = []

    def depend_on(self, settings: object, tensors: Iterable[Tensor]) -> None:
        self._hash.update(repr(settings).encode())
        for tensor in tensors:
            self._hash.update(tensor.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().data)

    def read(self) -> dict[str, Tensor] | None:
        self._entries.append(f"{_FOLDER}/{self._hash.hexdigest()[:32]}")
        content = read_entry(self._entries[-1]) or b""
        if hashlib.sha256(content[32:]).digest() != content[:32]:
            return None
        self.resumed += 1
        return load(content[32:])

    def write(self, tensors: dict[str, Tensor]) -> None:
        content = save(tensors)
        write_entry(self._entries[-1], hashlib.sha256(content).digest() + content)

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        if kind is not None or not self._entries:
            return
        for file in entry_path(self._entries[0]).parent.glob("*"):
            with contextlib.suppress(OSError):
                if f"{_FOLDER}/{file.name}" in self._entries or time.time() - file.stat().st_mtime > _KEPT_SECONDS:
                    file.unlink()
