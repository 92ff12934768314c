"""Long prompts, run eagerly in chunks so that activations do not grow with their length."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from accelerate_awq.custom_ops import ops
from accelerate_awq.custom_ops.chips import has_bfloat16_matmul
from accelerate_awq.custom_ops.layouts import DENSE
from accelerate_awq.model_patches import hf_compat
from accelerate_awq.model_patches.attention import with_float32_attention
from accelerate_awq.model_patches.rotaries import moving_rotaries
from accelerate_awq.model_patches.stand_ins import shallow_copy

CPU_CHUNK, ACCELERATOR_CHUNK = 256, 8192  # tokens in all rows together
MAX_KEPT_LOGITS = 64
MIN_WIDENED_TOKENS = 32


class _Head(nn.Module):
    """The output head as the decode step computes it, which on a CPU takes a third of torch's time."""

    def __init__(self, head: nn.Linear) -> None:
        super().__init__()
        self.weight, self.bias = head.weight, head.bias

    def forward(self, x: Tensor) -> Tensor:
        return ops.norm_linears(x, None, 0.0, 0.0, [self.weight], [], [], [self.bias], DENSE, 0, [len(self.weight)])[0]


def prefill(model: PreTrainedModel, start: int, kwargs: dict[str, Any]) -> Any:
    """`model.forward(**kwargs)` for token ids that follow `start` cached ones, when only the last few logits count."""
    input_ids = kwargs["input_ids"]
    rows, length = input_ids.shape
    chunk = max((CPU_CHUNK if input_ids.is_cpu else ACCELERATOR_CHUNK) // rows, MAX_KEPT_LOGITS)
    if length >= MIN_WIDENED_TOKENS:
        model = with_fastest_attention(model)
    if type(head := getattr(model, "lm_head", None)) is nn.Linear and input_ids.is_cpu:
        model = shallow_copy(model)
        vars(model)["_modules"] = model._modules | {"lm_head": _Head(head)}
    if length <= chunk or moving_rotaries(model):  # those turn a token by other angles in a longer piece of text
        return model.forward(**kwargs)
    for stop in reversed(range(length, 0, -chunk)):
        part = {
            name: kwargs[name][..., max(stop - chunk, 0) : stop]
            for name in ("input_ids", "position_ids")
            if kwargs.get(name) is not None
        }
        if (mask := kwargs.get("attention_mask")) is not None:
            part["attention_mask"] = mask[:, : start + stop]
        if stop < length:
            model.base_model.forward(
                **{key: given for key, given in (kwargs | part).items() if key != "logits_to_keep"}
            )
    return model.forward(**kwargs | part)


def with_fastest_attention(model: PreTrainedModel) -> PreTrainedModel:
    if model.device.type != "cpu" or hf_compat.attention_name(model) != "sdpa":
        return model
    is_slow = model.dtype == torch.float16 or (model.dtype == torch.bfloat16 and not has_bfloat16_matmul())
    return with_float32_attention(model) if is_slow else model
