"""Loading one rank's part. The files are mapped, and each layer is cut before the next is read."""

import os
from typing import Any

import torch
import torch.distributed as dist
from transformers import PreTrainedModel

from accelerate_awq.model_patches.loading.pretrained import load_pretrained
from accelerate_awq.model_patches.loading.quantizer import Quantizer
from accelerate_awq.model_patches.loading.stored import loading_shards
from accelerate_awq.model_patches.parallel import ranks
from accelerate_awq.model_patches.parallel.shards import Shards


def load_shard(name_or_path: str | os.PathLike[str], device_map: Any = None, **options: Any) -> PreTrainedModel:
    try:
        device = torch.device(device_map or torch.accelerator.current_accelerator(check_available=True) or "cpu")
    except (RuntimeError, TypeError) as error:
        raise ValueError("With tensor_parallel a device_map is one device, such as cpu. Or leave it out.") from error
    device = ranks.join(device)
    shards = Shards(dist.get_rank(), dist.get_world_size())
    token = loading_shards.set(shards)
    try:
        model: Any = load_pretrained(name_or_path, device_map="cpu", **options)
    finally:
        loading_shards.reset(token)
    if not isinstance(getattr(model, "hf_quantizer", None), Quantizer):
        raise ValueError(
            f"{name_or_path} is no 4-bit checkpoint that can be split. Run `accelerate-awq quantize` first."
        )
    shards.connect(model)
    vars(model).pop("hf_device_map", None)
    return model.to(device)
