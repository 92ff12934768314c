"""Fast 4-bit AWQ inference inside transformers. Importing this package lets `from_pretrained` read AWQ checkpoints."""

import sys
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

__all__ = ["accelerate_awq", "explain", "load", "quantize", "release_graphs"]


def _is_our_command() -> bool:
    """It imports torch only once its arguments are parsed, so that help and mistakes are answered at once."""
    if sys.argv[:1] == ["-m"]:  # while Python looks for the module to run
        return sys.orig_argv[-len(sys.argv)].removeprefix("-m") == __name__
    return bool(sys.argv) and Path(sys.argv[0]).stem == "accelerate-awq"


if TYPE_CHECKING or not _is_our_command():
    from accelerate_awq.api import accelerate_awq, explain, load, quantize, release_graphs
else:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module("accelerate_awq.api"), name)
