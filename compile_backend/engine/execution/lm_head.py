"""The output head, which turns the hidden states at the end of a step's graph into logits.

Its dense form reads the whole weight. Its screened form reads a 6-bit copy, the screen, and then only those rows of
the weight that may be among the best. That serves requests which can only ever choose among the few best tokens.
"""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from accelerate_awq.compiler.passes.head import HeadInputs
from accelerate_awq.custom_ops import ops
from accelerate_awq.custom_ops.devices import device_for
from accelerate_awq.custom_ops.weights.layouts import DENSE
from accelerate_awq.custom_ops.weights.screen import Screen
from accelerate_awq.engine.request import OutputKind, Request

MIN_NEW_TOKENS = 4  # checking that the screen is up to date costs what two tokens save

_MAX_ROWS = 16
_MAX_TOP_K = 128  # beyond, too many rows pass the screen
_CAPTURED_TOP_KS = (1, 32, 64, _MAX_TOP_K)  # each needs a CUDA graph of its own


class LMHead(Protocol):
    @property
    def key(self) -> Hashable:
        """What a CUDA graph of it holds, beside the model and the sampler's settings."""

    def __call__(self, inputs: HeadInputs) -> Tensor:
        """Logits `[rows, 1, vocabulary]`."""


class DenseHead:
    key = None

    def __call__(self, inputs: HeadInputs) -> Tensor:
        layer: tuple[object, ...] = [inputs.weight], [], [], [inputs.bias], DENSE, 0, [inputs.weight.shape[0]]
        return ops.dispatch("norm_linears", inputs.hidden, inputs.norm_weight, inputs.eps, inputs.offset, *layer)[0]


DENSE_HEAD = DenseHead()


@dataclass(frozen=True)
class ScreenedHead:
    """Gives -inf for logits that cannot be among the best `top_k`."""

    screen: Screen
    top_k: int
    forbidden: Tensor | None  # bool [rows, vocabulary]: by a grammar
    lowered_ids: list[Tensor]  # each [rows, any]: at least the tokens whose logits will be lowered afterwards

    @staticmethod
    def of(
        screen: Screen, num_rows: int, top_k: int, bitmasks: dict[int, np.ndarray], lowered_ids: list[Tensor]
    ) -> "ScreenedHead | None":
        """None where the dense form is as fast."""
        device = device_for(screen.codes.device)
        if device.captures_graphs:
            top_k = next(count for count in _CAPTURED_TOP_KS if count >= top_k)
        if num_rows > min(_MAX_ROWS, device.kernels.screened_rows) or top_k > screen.outputs:
            return None
        if not bitmasks:
            return ScreenedHead(screen, top_k, None, lowered_ids)
        forbidden = np.zeros((num_rows, screen.outputs), dtype=bool)
        for row, bitmask in bitmasks.items():
            forbidden[row] = np.unpackbits((~bitmask).view(np.uint8), count=screen.outputs, bitorder="little")
            if screen.outputs - np.count_nonzero(forbidden[row]) < top_k:  # every row of the weight would pass
                return None
        return ScreenedHead(screen, top_k, torch.from_numpy(forbidden).to(screen.codes.device), lowered_ids)

    @property
    def key(self) -> Hashable:
        return self.top_k, *(tensor.data_ptr() for tensor in self.screen)

    def __call__(self, inputs: HeadInputs) -> Tensor:
        return ops.dispatch("screened_head", *inputs, *self.screen, self._lowered(inputs.hidden), self.top_k)

    def _lowered(self, hidden: Tensor) -> Tensor | None:
        """The tokens that do not count among the best. Marked on the device, as the host may not know the last yet."""
        lowered = self.forbidden
        for ids in self.lowered_ids:
            if lowered is None:
                lowered = hidden.new_zeros((len(hidden), self.screen.outputs), dtype=torch.bool)
            lowered.scatter_(1, ids.clamp(0, self.screen.outputs - 1), True)
        return None if lowered is None else lowered[:, None]


def can_screen(request: Request) -> bool:
    is_long = request.stop.max_new_tokens >= MIN_NEW_TOKENS
    return request.output is not OutputKind.LOGITS and is_long and request.sampling.num_deciding_logits <= _MAX_TOP_K
