"""The memory that a request decodes in. It is kept for the next one, so a recorded graph's addresses stay valid."""

import torch
from torch import Tensor

from accelerate_awq import torch_compat
from accelerate_awq.model_patches.cache import SlotCache


class StepInputs:
    """The decode step's small inputs. They are overwritten in place before each step."""

    def __init__(self, batch: int, capacity: int, device: torch.device) -> None:
        self.kind = (batch, capacity, device)
        with torch.inference_mode(False):
            self.input_ids = torch.zeros((batch, 1), dtype=torch.long, device=device)
            self.position_ids = torch.zeros_like(self.input_ids)  # for the rotary: padding does not count
            self.position = torch.zeros(1, dtype=torch.long, device=device)  # the slot in the cache
            self.attention_mask = torch.ones((batch, capacity), dtype=torch.bool, device=device)

    def set(self, slot: int, input_ids: Tensor, position_ids: Tensor | None, attention_mask: Tensor | None) -> None:
        self.input_ids.copy_(input_ids)
        self.position.fill_(slot)
        self.position_ids.copy_(self.position if position_ids is None else position_ids)
        if attention_mask is not None:
            self.attention_mask[:, : slot + 1] = attention_mask


class Workspace:
    def __init__(self, depth: int) -> None:
        self.cache = SlotCache(depth)
        self._inputs: StepInputs | None = None

    def inputs(self) -> StepInputs:
        """Inputs that fit the cache as it is now, with everything marked for the compiler."""
        buffers = [buffer for layer in self.cache.slots for buffer in layer.buffers]
        kind = (buffers[0].shape[0], buffers[0].shape[2], buffers[0].device)
        if self._inputs is None or self._inputs.kind != kind:
            self._inputs = StepInputs(*kind)
        inputs = self._inputs
        inputs.attention_mask.fill_(True)
        for buffer in buffers:
            torch_compat.mark_step_input(buffer, varying_dims=(0, 2))
        torch_compat.mark_step_input(inputs.input_ids, varying_dims=(0,))
        torch_compat.mark_step_input(inputs.position_ids, varying_dims=(0,))
        torch_compat.mark_step_input(inputs.attention_mask, varying_dims=(0, 1))
        torch_compat.mark_step_input(inputs.position, varying_dims=())
        return inputs
