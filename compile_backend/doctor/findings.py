"""The doctor's report as data."""

import platform
from dataclasses import dataclass, field
from importlib import metadata
from typing import Any

import torch


@dataclass(frozen=True)
class Check:
    name: str
    problem: str | None = None
    figures: dict[str, Any] = field(default_factory=dict)


def versions() -> dict[str, str]:
    found = {"python": platform.python_version(), "system": platform.platform()}
    for package in ("accelerate-awq", "torch", "transformers", "accelerate"):
        found[package] = metadata.version(package)
    try:
        import triton  # its distribution has another name for each kind of GPU

        found["triton"] = triton.__version__
    except ImportError:
        found["triton"] = "not installed"
    builds = {"cuda": torch.version.cuda, "rocm": torch.version.hip}
    return found | {name: version for name, version in builds.items() if version}
