"""From what the scheduler has chosen to the tensors that a step reads."""

import numpy as np
import torch

from accelerate_awq.custom_ops.ops.add_lora import NO_ADAPTER
from accelerate_awq.engine.execution.buffers import Buffers
from accelerate_awq.engine.execution.shapes import BatchShape
from accelerate_awq.engine.kv_cache.manager import CacheManager, InputSpecs
from accelerate_awq.engine.long_texts import mark_long_tokens
from accelerate_awq.engine.step import Scheduled
from accelerate_awq.model_patches.paged.forward_batch import ForwardBatch
from accelerate_awq.model_patches.paged.long_rope import LongRope


class InputBuffers:
    """A `ForwardBatch` of one shape, at fixed addresses."""

    def __init__(
        self,
        shape: BatchShape,
        managers: list[CacheManager],
        device: torch.device,
        long_rope: LongRope | None = None,
        has_adapters: bool = False,
    ) -> None:
        self.shape = shape
        self._managers = managers
        self._long_rope = long_rope
        specs: InputSpecs = {
            "input_ids": ((shape.tokens,), torch.int64),
            "positions": ((shape.tokens,), torch.int64),
            "logits_indices": ((shape.logits,), torch.int64),
            "logits_seq_lens": ((shape.logits,), torch.int64),
            "seq_lens": ((shape.seqs,), torch.int32),
            "query_start_loc": ((shape.seqs + 1,), torch.int32),
        }
        if long_rope is not None:
            specs["uses_long_rope"] = (shape.tokens,), torch.bool
        if has_adapters:
            specs["adapter_ids"] = (shape.tokens,), torch.int64
        groups = [manager.input_specs(shape.tokens, shape.seqs, shape.width) for manager in managers]
        for index, group in enumerate(groups):
            specs |= {f"{index} {name}": spec for name, spec in group.items()}
        self._storage = Buffers(specs, device)
        tensors = self._storage.tensors
        arrays = self._storage.arrays
        self._group_arrays = [{name: arrays[f"{index} {name}"] for name in own} for index, own in enumerate(groups)]
        self.logits_seq_lens = tensors["logits_seq_lens"]  # how many tokens each row of logits follows
        self.batch = ForwardBatch(
            input_ids=tensors["input_ids"],
            positions=tensors["positions"],
            logits_indices=tensors["logits_indices"],
            seq_lens=tensors["seq_lens"],
            query_start_loc=tensors["query_start_loc"],
            groups=tuple({name: tensors[f"{index} {name}"] for name in own} for index, own in enumerate(groups)),
            uses_long_rope=tensors.get("uses_long_rope"),
            adapter_ids=tensors.get("adapter_ids"),
        )

    def fill(self, batch: list[Scheduled]) -> None:
        input_ids: list[int] = []
        positions: list[int] = []
        logits_indices: list[int] = []
        logits_seq_lens: list[int] = []
        seq_lens = []
        starts = [0]
        for item in batch:
            if item.pending_row is None:
                input_ids += item.seq.token_ids[item.start : item.stop]
                input_ids += item.draft
            else:
                input_ids.append(placeholder(item.pending_row))
            offset = item.seq.request.position_offset
            positions += range(item.start + offset, item.stop + offset)
            logits_indices += range(len(input_ids) - item.num_logits, len(input_ids))
            logits_seq_lens += range(item.stop - item.num_logits + 1, item.stop + 1)
            seq_lens.append(item.stop)
            starts.append(len(input_ids))
        for length in self._padding_lengths(len(input_ids), len(batch)):
            seq_lens.append(length)
            starts.append(starts[-1] + length)

        arrays = self._storage.arrays
        _write(arrays["input_ids"], input_ids)
        _write(arrays["positions"], positions)
        _write(arrays["logits_indices"], logits_indices)
        _write(arrays["logits_seq_lens"], logits_seq_lens)
        arrays["seq_lens"][:] = seq_lens
        arrays["query_start_loc"][:] = starts
        if self._long_rope is not None:
            mark_long_tokens(batch, self._long_rope, arrays["positions"], arrays["uses_long_rope"])
        if "adapter_ids" in arrays:
            _write_adapters(arrays["adapter_ids"], batch, starts)
        for manager, own_arrays in zip(self._managers, self._group_arrays, strict=True):
            manager.fill_inputs(batch, own_arrays)
        self._storage.send()

    def _padding_lengths(self, num_tokens: int, num_seqs: int) -> list[int]:
        """What pads the shape is sequences of token 0 in the null block."""
        spare_seqs = self.shape.seqs - num_seqs
        if not spare_seqs or self.shape.is_decode:
            return [1] * spare_seqs
        return [self.shape.tokens - num_tokens] + [0] * (spare_seqs - 1)


def placeholder(row: int) -> int:
    """A negative id, which the op `feed` replaces on the device by the token that the last step chose in this row."""
    return -1 - row


def _write_adapters(target: np.ndarray, batch: list[Scheduled], starts: list[int]) -> None:
    for item, start, stop in zip(batch, starts, starts[1:], strict=False):
        assert item.seq.adapter is not None
        target[start:stop] = item.seq.adapter.number
    target[starts[len(batch)] :] = NO_ADAPTER


def _write(target: np.ndarray, values: list[int]) -> None:
    target[:] = values + [0] * (len(target) - len(values))
