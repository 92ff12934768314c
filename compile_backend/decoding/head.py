"""The output head behind its screen, for requests that can only ever choose among the few best tokens."""

import threading
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from accelerate_awq.custom_ops import ops
from accelerate_awq.custom_ops.devices import device_for
from accelerate_awq.custom_ops.screen import Screen

MIN_BYTES = 32 << 20  # a smaller head is read from the CPU's caches
_MIN_SHARE = 0.08  # of the model's bytes
MAX_ROWS = 16
MAX_RANKS = 128  # beyond, too many rows pass the screen


@dataclass(frozen=True)
class ScreenedHead:
    """Stands for the head's `norm_linears` in a decode step."""

    screen: Screen
    ranks: int
    lowered: Tensor | None  # bool [B, vocabulary]: tokens whose scores will be lowered afterwards

    def __call__(self, x: Tensor, gain: Tensor | None, eps: float, offset: float, *layers: Any) -> list[Tensor]:
        [weight], _, _, [bias], *_ = layers
        lowered = None if self.lowered is None else self.lowered[:, None]
        arguments = (x, gain, eps, offset, weight, bias, *self.screen, lowered, self.ranks)
        return [(device_for(x.device).kernel_for("screened_head", arguments) or ops.screened_head)(*arguments)]


class ScreenKeeper:
    def __init__(self, enabled: bool) -> None:
        self.enabled = enabled
        self._kept: tuple[Hashable, Screen] | None = None
        self._building = threading.Lock()

    def obstacle(self, model: PreTrainedModel) -> str | None:
        head = model.get_output_embeddings()
        if not self.enabled:
            return "screen=False"
        if type(head) is not nn.Linear or not head.weight.is_contiguous() or head.weight.dtype == torch.float64:
            return "the head is no plain linear layer"
        if "screened_head" not in (device := device_for(head.weight.device)).kernels.by_op:
            return f"there is no kernel for it on this {device.name} device"
        tensors = () if self._kept else (*model.parameters(), *model.buffers())  # listing them takes milliseconds
        total = sum(tensor.nbytes for tensor in tensors)
        return "the head is too small to gain" if head.weight.nbytes < max(MIN_BYTES, _MIN_SHARE * total) else None

    def screen_for(self, model: PreTrainedModel) -> Screen | None:
        """Writes through `.data` leave no trace in torch, so every request compares a checksum of the weight."""
        if self.obstacle(model) is not None:
            self._kept = None
            return None
        weight = model.get_output_embeddings().weight.detach()
        raw = weight.flatten().view(torch.uint8)
        pieces = raw[: len(raw) // 4096 * 4096].view(-1, 4096)
        words = pieces.view(torch.int64 if raw.storage_offset() % 8 == 0 else torch.int16)
        sums = words.sum(1, dtype=words.dtype).long()  # weighted by place, so that moved rows count as changed
        checksum = int((sums * torch.arange(1, 2 * len(sums), 2)).sum()), tuple(raw[pieces.numel() :].tolist())
        key = weight.shape, weight.dtype, checksum
        with self._building, torch.inference_mode(False):
            if self._kept is None or self._kept[0] != key:
                self._kept = None
                self._kept = key, Screen.of(weight)
            return self._kept[1]
