"""Fast 4-bit AWQ inference inside transformers. Importing this package lets `from_pretrained` read AWQ checkpoints."""

from accelerate_awq.api import accelerate_awq, explain, load, quantize
from accelerate_awq.model_patches.loading.registry import register as _register_loader

__all__ = ["accelerate_awq", "explain", "load", "quantize"]

_register_loader()
