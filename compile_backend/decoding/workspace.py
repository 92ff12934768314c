"""The memory that a request decodes in. It is kept for the next one, so a recorded graph's addresses stay valid."""

import torch
from torch import Tensor

from accelerate_awq.custom_ops import torch_compat
from accelerate_awq.model_patches.cache import SlotCache

_MAX_INPUTS = 64  # where no recorded graph needs their addresses


class StepInputs:
    """A graph's small inputs. They are overwritten in place before each call, except in rows that pad the batch."""

    def __init__(
        self, axes: tuple[int, ...], batch: int, tokens: int, mask_width: int, device: torch.device, paged: bool = False
    ) -> None:
        with torch.inference_mode(False):
            self.input_ids = torch.zeros((batch, tokens), dtype=torch.long, device=device)
            self.position_ids = self.input_ids.new_zeros((*axes, batch, tokens))  # for the rotary: without padding
            self.position = self.input_ids.new_zeros(1)  # the last token's slot in the cache
            self.slots = self.position if tokens == 1 else self.input_ids.new_zeros(tokens)  # and every token's
            self.attention_mask = torch.ones((batch, mask_width), dtype=torch.bool, device=device)
            self.table = self.input_ids.new_full((batch, mask_width * paged), -1, dtype=torch.int32)
        varying = (0,) if tokens == 1 else (0, 1)
        torch_compat.mark_step_input(self.input_ids, varying)
        torch_compat.mark_step_input(self.position_ids, [len(axes) + dim for dim in varying])
        torch_compat.mark_step_input(self.attention_mask, varying_dims=(0, 1))
        torch_compat.mark_step_input(self.table, varying_dims=(0, 1))
        torch_compat.mark_step_input(self.position, varying_dims=())
        torch_compat.mark_step_input(self.slots, varying_dims=(0,) * (tokens > 1))

    def set(self, start: int, input_ids: Tensor, position_ids: Tensor | None, attention_mask: Tensor | None) -> None:
        """Tokens from slot `start` on. If they are too few, the last is repeated, which no earlier one can see."""
        rows, count = input_ids.shape
        if position_ids is None:
            position_ids = torch.arange(start, start + count, device=input_ids.device)[None]
        for target, given in ((self.input_ids, input_ids), (self.position_ids, position_ids)):
            target[..., :rows, :count] = given
            if count < target.shape[-1]:
                target[..., :rows, count:] = given[..., -1:]
        self.position.fill_(start + count - 1)
        if len(self.slots) > 1:
            torch.arange(start, start + len(self.slots), out=self.slots)
        if attention_mask is not None:
            self.attention_mask[:rows, : start + count] = attention_mask

    def advance(self, tokens: Tensor) -> None:
        self.input_ids[: len(tokens), 0] = tokens
        self.position_ids[..., : len(tokens), :].add_(1)
        self.position.add_(1)


class Workspace:
    def __init__(self, depth: int, pads_batch: bool = False) -> None:
        self.cache = SlotCache(depth, pads_batch)
        self.axes: tuple[int, ...] = ()  # what `position_ids` has before its batch: a model that sees images has more
        self.frequencies: dict[str, Tensor] = {}  # of rotaries that change them
        self._inputs: dict[tuple[tuple[int, ...], int, int, int, torch.device], StepInputs] = {}

    @property
    def batch(self) -> int:
        return len(self.cache.slots[0].buffers[0])

    def inputs(self, tokens: int, follows_cache: bool) -> StepInputs:
        """Inputs that fit the cache as it is now, with everything marked for the compiler."""
        buffers = [buffer for layer in self.cache.slots for buffer in layer.buffers]
        for buffer in buffers:
            torch_compat.mark_step_input(buffer, varying_dims=(0, 2))
        batch, _, capacity, _ = buffers[0].shape
        kind = (self.axes, batch, tokens, capacity if follows_cache else tokens, buffers[0].device)
        if kind not in self._inputs:
            if len(self._inputs) >= _MAX_INPUTS and not self.cache.slots[0].pads_batch:
                self._inputs.clear()
            self._inputs[kind] = StepInputs(*kind)
        self._inputs[kind].attention_mask.fill_(True)
        return self._inputs[kind]

    def set_frequencies(self, frequencies: dict[str, Tensor]) -> None:
        for name, given in frequencies.items():
            if (kept := self.frequencies.get(name)) is None or kept.shape != given.shape:
                with torch.inference_mode(False):
                    kept = self.frequencies[name] = torch.empty(given.shape, dtype=torch.float32, device=given.device)
                torch_compat.mark_step_input(kept, varying_dims=())
            kept.copy_(given)

    def tensors(self, inputs: StepInputs) -> dict[str, Tensor]:
        layers = enumerate(self.cache.slots)
        buffers = {f"cache {n} {side}": buffer for n, layer in layers for side, buffer in enumerate(layer.buffers)}
        return buffers | self.frequencies | vars(inputs)

    def scratch(self, rows: int, capacity: int) -> "Workspace":
        """A small, empty one for the same model."""
        other = Workspace(len(self.cache.slots))
        other.axes, other.frequencies = self.axes, self.frequencies
        for layer, like in zip(other.cache.slots, self.cache.slots, strict=True):
            layer.lazy_initialization(*like.buffers)
            layer.begin(rows, capacity)
        return other


class PagedWorkspace(Workspace):
    """The cache is one row, a pool. A step's rows end at the same slot of its table, as if padded on the left."""

    def __init__(self, like: Workspace, places: int) -> None:
        super().__init__(len(like.cache.slots))
        self.frequencies = like.frequencies
        self.shape = (1, 1)  # of the next step's table
        self._tables: dict[tuple[int, int], StepInputs] = {}
        for layer, other in zip(self.cache.slots, like.cache.slots, strict=True):
            layer.lazy_initialization(*other.buffers)
            layer.begin(1, places)
            for buffer in layer.buffers:
                torch_compat.mark_step_input(buffer, varying_dims=(2,))

    @property
    def batch(self) -> int:
        return self.shape[0]

    @property
    def pool(self) -> Tensor:
        return self.cache.slots[0].buffers[0]

    def inputs(self, tokens: int, follows_cache: bool) -> StepInputs:
        if self.shape not in self._tables:
            self._tables[self.shape] = StepInputs((), self.batch, 1, self.shape[1], self.pool.device, paged=True)
        return self._tables[self.shape]

    def scratch(self, rows: int, capacity: int) -> Workspace:
        other = PagedWorkspace(self, rows * capacity + 1)
        other.shape = rows, capacity
        other.inputs(1, True).table.copy_(torch.arange(rows * capacity, 0, -1).view(capacity, rows).T)
        return other
