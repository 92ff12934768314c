"""From the padded tensors that transformers gives to `forward`, to where each row's new tokens go."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from accelerate_awq.engine import Unsupported


class Placement(NamedTuple):
    mask: Tensor  # bool [rows, cached and new columns], on the CPU
    position_offsets: list[int]  # of each row's new positions from its tokens' indices


def place(call: Mapping[str, Any], num_cached: int, num_new: int, num_logits: int, counts_padding: bool) -> Placement:
    """Raises `Unsupported` if the rows would change by leaving out their padding."""
    mask = call.get("attention_mask")
    if mask is None:
        mask = torch.ones((len(call["input_ids"]), num_cached + num_new), dtype=torch.bool, device="cpu")
    mask = mask.to("cpu", torch.bool, copy=True)
    if mask.shape[1] != num_cached + num_new:
        raise Unsupported("the attention mask is not as long as the text")
    if not mask[:, -num_logits:].all():
        raise Unsupported("logits are wanted for padding")
    if counts_padding and has_holes(mask):
        raise Unsupported("the attention mask has holes, which a sliding window or a recurrent state counts")
    return Placement(mask, _position_offsets(call.get("position_ids"), mask, num_new))


def has_holes(mask: Tensor) -> bool:
    """Whether any padding follows a token."""
    return bool((mask[:, :-1] > mask[:, 1:]).any())


def _position_offsets(position_ids: Tensor | None, mask: Tensor, num_new: int) -> list[int]:
    if position_ids is None:
        position_ids = torch.arange(mask.shape[1], device="cpu")[None]
    elif position_ids.ndim == 3:  # the last three axes are time, height and width, which agree for text
        position_ids = position_ids[-3:]
    offsets = position_ids[..., -num_new:].cpu() - (mask.cumsum(1)[:, -num_new:] - 1)
    last = offsets.reshape(-1, *offsets.shape[-2:])[0, :, -1:]
    if ((offsets != last) & mask[:, -num_new:]).any():
        raise Unsupported("the positions of its tokens do not follow one another")
    return last.flatten().tolist()
