"""The memory that a request decodes in. It is kept for the next one, so a recorded graph's addresses stay valid."""

import torch
from torch import Tensor

from accelerate_awq import torch_compat
from accelerate_awq.model_patches.cache import SlotCache


class StepInputs:
    """A graph's small inputs. They are overwritten in place before each call, except in rows that pad the batch."""

    def __init__(self, batch: int, tokens: int, mask_width: int, device: torch.device) -> None:
        with torch.inference_mode(False):
            self.input_ids = torch.zeros((batch, tokens), dtype=torch.long, device=device)
            self.position_ids = torch.zeros_like(self.input_ids)  # for the rotary: padding does not count
            self.position = torch.zeros(1, dtype=torch.long, device=device)  # the last token's slot in the cache
            self.attention_mask = torch.ones((batch, mask_width), dtype=torch.bool, device=device)
        for tensor in (self.input_ids, self.position_ids):
            torch_compat.mark_step_input(tensor, varying_dims=(0,) if tokens == 1 else (0, 1))
        torch_compat.mark_step_input(self.attention_mask, varying_dims=(0, 1))
        torch_compat.mark_step_input(self.position, varying_dims=())

    def set(self, start: int, input_ids: Tensor, position_ids: Tensor | None, attention_mask: Tensor | None) -> None:
        """Tokens from slot `start` on. If they are too few, the last is repeated, which no earlier one can see."""
        rows, count = input_ids.shape
        if position_ids is None:
            position_ids = torch.arange(start, start + count, device=input_ids.device)[None]
        for target, given in ((self.input_ids, input_ids), (self.position_ids, position_ids)):
            target[:rows, :count] = given
            if count < target.shape[1]:
                target[:rows, count:] = given[:, -1:]
        self.position.fill_(start + count - 1)
        if attention_mask is not None:
            self.attention_mask[:rows, : start + count] = attention_mask

    def advance(self, tokens: Tensor) -> None:
        self.input_ids[: len(tokens), 0] = tokens
        self.position_ids[: len(tokens)].add_(1)
        self.position.add_(1)


class Workspace:
    def __init__(self, depth: int, pads_batch: bool = False) -> None:
        self.cache = SlotCache(depth, pads_batch)
        self._inputs: dict[tuple[int, int, int, torch.device], StepInputs] = {}

    def inputs(self, tokens: int = 1) -> StepInputs:
        """Inputs that fit the cache as it is now, with everything marked for the compiler."""
        buffers = [buffer for layer in self.cache.slots for buffer in layer.buffers]
        for buffer in buffers:
            torch_compat.mark_step_input(buffer, varying_dims=(0, 2))
        batch, _, capacity, _ = buffers[0].shape
        kind = (batch, tokens, capacity if tokens == 1 else tokens, buffers[0].device)
        if kind not in self._inputs:
            self._inputs[kind] = StepInputs(*kind)
        self._inputs[kind].attention_mask.fill_(True)
        return self._inputs[kind]

    def tensors(self, inputs: StepInputs) -> dict[str, Tensor]:
        layers = enumerate(self.cache.slots)
        return {f"cache {n} {side}": buffer for n, layer in layers for side, buffer in enumerate(layer.buffers)} | vars(
            inputs
        )

    def scratch(self, rows: int, capacity: int) -> "Workspace":
        """A small, empty one for the same model."""
        other = Workspace(len(self.cache.slots))
        for layer, like in zip(other.cache.slots, self.cache.slots, strict=True):
            layer.lazy_initialization(*like.buffers)
            layer.begin(rows, capacity)
        return other
