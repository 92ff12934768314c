"""The output head behind its screen, for sequences that can only ever choose among the few best tokens."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from accelerate_awq.custom_ops import ops
from accelerate_awq.custom_ops.arguments import Call
from accelerate_awq.custom_ops.devices import device_for
from accelerate_awq.custom_ops.screen import Screen
from accelerate_awq.engine.sequence import Row, Sequence

MIN_BYTES = 32 << 20  # a smaller head is read from the CPU's caches
MIN_SHARE = 0.08  # of the model's bytes
MIN_NEW_TOKENS = 4  # checking that the screen is up to date costs what two tokens save
MAX_ROWS = 16
MAX_TOP_K = 128  # beyond, too many rows pass the screen


@dataclass(frozen=True)
class ScreenedHead:
    """Stands for the head's `norm_linears`."""

    screen: Screen
    top_k: int
    lowered: Tensor | None  # bool [B, 1, vocabulary]: tokens whose scores will be lowered afterwards

    @staticmethod
    def of(rows: list[Row], top_k: int, masks: dict[Sequence, np.ndarray], penalizes: bool) -> "ScreenedHead | None":
        """None if a grammar leaves so few tokens that every row of the head would pass."""
        screen = rows[0].seq.screen
        assert screen is not None
        if not (masks or penalizes):
            return ScreenedHead(screen, top_k, None)
        lowered = np.zeros((len(rows), 1, screen.outputs), dtype=bool)
        for own, (seq, draft) in zip(lowered[:, 0], rows, strict=True):
            if seq in masks:
                own[:] = np.unpackbits((~masks[seq][len(draft)]).view(np.uint8), count=len(own), bitorder="little")
            if seq.sampling.has_penalties:
                own[np.array(seq.token_ids)] = True
            own[[*draft, *(bias.token_id for bias in seq.sampling.biases)]] = True
            if seq in masks and len(own) - np.count_nonzero(own) < top_k:
                return None
        return ScreenedHead(screen, top_k, torch.from_numpy(lowered).to(screen.codes.device))

    def __call__(self, *args: object) -> list[Tensor]:
        head = Call("norm_linears", args)
        norm, layer = (head.x, head.norm_weight, head.eps, head.offset), (*head.weights, *head.biases)
        return [ops.dispatch("screened_head", *norm, *layer, *self.screen, self.lowered, self.top_k)]


def screened_top_k(rows: list[Row]) -> int | None:
    """How many of the best logits these rows need, if their screen can serve them all."""
    screen = rows[0].seq.screen if 0 < len(rows) <= MAX_ROWS else None
    if screen is None or any(row.seq.screen is not screen for row in rows):
        return None
    top_k = max(row.seq.sampling.num_deciding_logits for row in rows)
    return top_k if top_k <= min(MAX_TOP_K, screen.outputs) else None


def screen_obstacle(model: PreTrainedModel, tensors: Iterable[Tensor]) -> str | None:
    head = model.get_output_embeddings()
    if type(head) is not nn.Linear or not head.weight.is_contiguous() or head.weight.dtype == torch.float64:
        return "the head is no plain linear layer"
    if "screened_head" not in (device := device_for(head.weight.device)).kernels.by_op:
        return f"there is no kernel for it on this {device.name} device"
    total = sum({id(tensor): tensor.nbytes for tensor in tensors}.values())
    return "the head is too small to gain" if head.weight.nbytes < max(MIN_BYTES, MIN_SHARE * total) else None
