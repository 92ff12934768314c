"""The output head behind its screen, for sequences that can only ever choose among the few best tokens."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from accelerate_awq.custom_ops import ops
from accelerate_awq.custom_ops.devices import device_for
from accelerate_awq.custom_ops.ops.arguments import OpCall
from accelerate_awq.custom_ops.weights.screen import Screen
from accelerate_awq.engine.memory import free_bytes
from accelerate_awq.engine.sequence import Row, Sequence

MIN_BYTES = 32 << 20  # a smaller head is read from the CPU's caches
MIN_SHARE = 0.08  # of the model's bytes
MIN_NEW_TOKENS = 4  # checking that the screen is up to date costs what two tokens save
MAX_ROWS = 16
MAX_TOP_K = 128  # beyond, too many rows pass the screen

_RECORDED_TOP_KS = (1, 32, 64, MAX_TOP_K)  # each needs a recording of its own
_ROOM = 2  # times the head's size must be free, so that its copy never takes what the cache needs


@dataclass(frozen=True)
class ScreenedHead:
    """Stands for the head's `norm_linears`."""

    screen: Screen
    top_k: int
    forbidden: Tensor | None  # bool [rows, vocabulary]: by a grammar
    lowered_ids: list[Tensor]  # each [rows, any]: at least the tokens whose scores will be lowered afterwards

    @staticmethod
    def of(
        rows: list[Row], top_k: int, masks: dict[Sequence, np.ndarray], lowered_ids: list[Tensor]
    ) -> "ScreenedHead | None":
        """None if a grammar leaves so few tokens that every row of the head would pass."""
        screen = rows[0].seq.screen
        assert screen is not None
        if not masks:
            return ScreenedHead(screen, top_k, None, lowered_ids)
        forbidden = np.zeros((len(rows), screen.outputs), dtype=bool)
        for own, (seq, draft) in zip(forbidden, rows, strict=True):
            if seq in masks:
                own[:] = np.unpackbits((~masks[seq][len(draft)]).view(np.uint8), count=len(own), bitorder="little")
                if len(own) - np.count_nonzero(own) < top_k:
                    return None
        return ScreenedHead(screen, top_k, torch.from_numpy(forbidden).to(screen.codes.device), lowered_ids)

    @property
    def key(self) -> tuple[int, ...]:
        """What a recording of it holds, beside the sampler's settings."""
        return self.top_k, *(tensor.data_ptr() for tensor in self.screen)

    def __call__(self, *args: object) -> list[Tensor]:
        head = OpCall("norm_linears", args)
        norm, layer = (head.x, head.norm_weight, head.eps, head.offset), (*head.weights, *head.biases)
        return [ops.dispatch("screened_head", *norm, *layer, *self.screen, self._lowered(head.x), self.top_k)]

    def _lowered(self, x: Tensor) -> Tensor | None:
        """Marked on the device, as the host may not know the last token yet."""
        lowered, outputs = self.forbidden, self.screen.outputs
        for ids in self.lowered_ids:
            lowered = x.new_zeros((len(x), outputs), dtype=torch.bool) if lowered is None else lowered
            lowered.scatter_(1, ids.clamp(0, outputs - 1), True)
        return None if lowered is None else lowered[:, None]


def screened_top_k(rows: list[Row]) -> int | None:
    """How many of the best logits these rows need, if their screen can serve them all."""
    screen = rows[0].seq.screen if rows else None
    if screen is None or any(row.seq.screen is not screen for row in rows):
        return None
    device, top_k = device_for(screen.codes.device), max(row.seq.sampling.num_deciding_logits for row in rows)
    if device.captures_graphs:
        top_k = next((count for count in _RECORDED_TOP_KS if count >= top_k), top_k)
    is_few = len(rows) <= min(MAX_ROWS, device.kernels.screened_rows)
    return top_k if is_few and top_k <= min(MAX_TOP_K, screen.outputs) else None


def screen_that_pays(head: nn.Linear) -> Screen | str:
    """Or why there is none."""
    weight, device = head.weight.detach(), head.weight.device
    if not weight.is_cpu and free_bytes(device) < _ROOM * weight.nbytes:
        return "the device has little memory to spare"
    screen, kernel = Screen.of(weight), device_for(device).kernels.by_op["screened_head"]
    args = (weight.new_empty((1, 1, weight.shape[1])), None, 0.0, 0.0, weight, head.bias, *screen, None, 1)
    if not kernel.accepts(*args):
        return "the kernel for a screen does not take this head"
    return screen if kernel.pays(*args) else "that is faster on this device"


def screen_obstacle(model: PreTrainedModel, tensors: Iterable[Tensor]) -> str | None:
    head = model.get_output_embeddings()
    if type(head) is not nn.Linear or not head.weight.is_contiguous() or head.weight.dtype == torch.float64:
        return "the head is no plain linear layer"
    if "screened_head" not in (device := device_for(head.weight.device)).kernels.by_op:
        return f"there is no kernel for it on this {device.name} device"
    total = sum({id(tensor): tensor.nbytes for tensor in tensors}.values())
    return "the head is too small to gain" if head.weight.nbytes < max(MIN_BYTES, MIN_SHARE * total) else None
