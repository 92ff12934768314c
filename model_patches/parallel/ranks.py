"""The process group, and what its ranks tell each other outside the graph."""

import atexit
import json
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
            raise ValueError(f"This rank needs {device}, but the host has {count}. Start fewer ranks.")
        torch.accelerator.set_device_index(device)
    if not dist.is_initialized():
        if "RANK" not in os.environ:
            raise ValueError(
                "Tensor parallel needs a process for each device. Start with `accelerate-awq launch` or torchrun."
            )
        backends = {"cpu": "gloo", device.type: dist.get_default_backend_for_device(device)}
        backend = ",".join(f"{kind}:{name}" for kind, name in backends.items())
        if file := os.environ.get("ACCELERATE_AWQ_RENDEZVOUS"):  # from `launch`; torch's own store opens a port
            rank, count = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
            dist.init_process_group(backend, store=dist.FileStore(file, count), rank=rank, world_size=count)
        else:
            dist.init_process_group(backend)
        atexit.register(lambda: dist.destroy_process_group() if dist.is_initialized() else None)
    return device


def is_tensor_parallel(model: nn.Module) -> bool:
    return "shards" in vars(model)


def all_gather(item: Item) -> list[Item]:
    """Each rank's `item`. It travels as JSON, so nothing that arrives is run."""
    own, count = _encoded(item), dist.get_world_size()
    sizes = [own.new_zeros(1, dtype=torch.long) for _ in range(count)]
    dist.all_gather(sizes, own.new_tensor([len(own)], dtype=torch.long))
    longest = max(map(int, sizes))
    found = [own.new_empty(longest) for _ in range(count)]
    dist.all_gather(found, torch.nn.functional.pad(own, (0, longest - len(own)), value=ord(" ")))
    return list(map(_decoded, found))


def broadcast(item: Item) -> Item:
    """Rank 0's `item`, which travels as JSON."""
    own = _encoded(item)
    size = int(broadcast_tensor(own.new_tensor([len(own)], dtype=torch.long)))
    return _decoded(broadcast_tensor(own if dist.get_rank() == 0 else own.new_empty(size)))


def broadcast_tensor(tensor: Tensor) -> Tensor:
    dist.broadcast(tensor := tensor.contiguous(), 0)
    return tensor


def share_seed() -> None:
    torch.manual_seed(broadcast(int(torch.randint(1 << 62, ()))))


def _encoded(item: object) -> Tensor:
    data = torch.frombuffer(bytearray(json.dumps(item).encode()), dtype=torch.uint8)
    # A group that the caller has made may have no backend for the CPU.
    return data if "cpu:" in dist.get_backend_config() else data.to(torch.accelerator.current_accelerator())


def _decoded(data: Tensor) -> Any:
    return json.loads(data.cpu().numpy().tobytes())
