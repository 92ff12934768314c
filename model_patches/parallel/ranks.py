"""The process group, and what its ranks tell each other outside the graph."""

import atexit
import os
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

Item = TypeVar("Item")


def join(device: torch.device) -> torch.device:
    """Join the group, unless the caller has. Returns this rank's device of the same type."""
    if device.type != "cpu" and device.index is None:
        device = torch.device(device.type, int(os.environ.get("LOCAL_RANK", 0)))
    if device.type != "cpu":
        if (device.index or 0) >= (count := torch.accelerator.device_count()):
            raise ValueError(f"This rank needs {device}, but the host has {count}. Lower --nproc-per-node.")
        torch.accelerator.set_device_index(device)
    if not dist.is_initialized():
        if "RANK" not in os.environ:
            raise ValueError(
                "Tensor parallel needs a process for each device. Start with `torchrun --nproc-per-node N`."
            )
        backends = {"cpu": "gloo", device.type: dist.get_default_backend_for_device(device)}
        dist.init_process_group(",".join(f"{kind}:{name}" for kind, name in backends.items()))
        atexit.register(lambda: dist.destroy_process_group() if dist.is_initialized() else None)
    return device


def is_split(model: nn.Module) -> bool:
    return "shards" in vars(model)


def follows(model: nn.Module) -> bool:
    """Whether another rank decides for this one."""
    return is_split(model) and dist.get_rank() > 0


def from_all(item: Item) -> list[Item]:
    found: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(found, item)
    return found


def first_ones(item: Item) -> Item:
    """Rank 0's `item`."""
    box = [item]
    dist.broadcast_object_list(box, 0)
    return box[0]


def first_ones_tensor(tensor: Tensor) -> Tensor:
    dist.broadcast(tensor := tensor.contiguous(), 0)
    return tensor


def share_seed() -> None:
    torch.manual_seed(first_ones(int(torch.randint(1 << 62, ()))))
