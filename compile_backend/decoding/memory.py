"""Refusing a request whose cache cannot fit, before the system kills the process for it."""

import contextlib
from pathlib import Path

import psutil
import torch
from transformers import PreTrainedModel

from accelerate_awq.model_patches.parallel.ranks import is_split

_ALWAYS_FITS = 64 << 20
_CGROUPS = (  # a container's limit, its use, and the statistic for the part of that which the kernel can drop
    ("/sys/fs/cgroup", "memory.max", "memory.current", "inactive_file"),
    ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


def free_bytes(device: torch.device) -> int:
    if device.type in ("cuda", "xpu"):
        module = torch.get_device_module(device)
        return int(module.mem_get_info(device)[0] + module.memory_reserved(device) - module.memory_allocated(device))
    free = psutil.virtual_memory().available
    for folder, limit, used, droppable in _CGROUPS:
        with contextlib.suppress(OSError, ValueError, KeyError):
            statistics = dict(line.split() for line in Path(folder, "memory.stat").read_text().splitlines())
            room = int(Path(folder, limit).read_text()) - int(Path(folder, used).read_text())
            free = min(free, room + int(statistics[droppable]))
    return int(free)


def cache_bytes(model: PreTrainedModel, rows: int, tokens: int) -> int:
    """0 for a model whose config does not say."""
    config = model.config.get_text_config(decoder=True)
    try:
        heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
        if getattr(config, "multi_query", False):
            heads = config.num_kv_heads if getattr(config, "new_decoder_architecture", False) else 1
        width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        return int(2 * config.num_hidden_layers * rows * heads * tokens * width * model.dtype.itemsize)
    except (AttributeError, TypeError):
        return 0


def check_room(model: PreTrainedModel, rows: int, tokens: int, held: int) -> None:
    """`held` bytes of an earlier cache will be used again."""
    logits = rows * getattr(model.config.get_text_config(decoder=True), "vocab_size", 0) * 4
    needed = cache_bytes(model, rows, tokens) * (vars(model)["shards"].cache_share if is_split(model) else 1) + logits
    if needed - held > _ALWAYS_FITS and needed > (free := free_bytes(model.device) + held):
        raise torch.OutOfMemoryError(
            f"{rows} x {tokens} tokens need {needed / 1e9:.1f} GB for their cache and logits, and {model.device} has "
            f"{free / 1e9:.1f} GB free. Use a smaller batch, a shorter prompt or fewer new tokens."
        )
