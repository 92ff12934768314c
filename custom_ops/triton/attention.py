"""`decode_attention` and `rotary_attention` as one job: the ways to split it, and its launches."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from accelerate_awq.custom_ops.chips import Chip
from accelerate_awq.custom_ops.packing import ceil_div
from accelerate_awq.custom_ops.triton.attention_kernels import attend_kernel, combine_kernel
from accelerate_awq.custom_ops.triton.launching import aligned, dot_options, dot_type, launch

_MAX_SPLITS = 32


class Job(NamedTuple):
    """The arguments of `rotary_attention`. Without a new key and value it is `decode_attention`."""

    query: Tensor
    key: Tensor | None
    value: Tensor | None
    query_norm: Tensor | None
    key_norm: Tensor | None
    eps: float
    offset: float
    cos: Tensor | None
    sin: Tensor | None
    keys: Tensor
    values: Tensor
    mask: Tensor
    position: Tensor
    scale: float
    softcap: float

    @staticmethod
    def of(op: str, args: Sequence[Any]) -> "Job":
        if op == "rotary_attention":
            return Job(*args)
        return Job(args[0], None, None, None, None, 0.0, 0.0, None, None, *args[1:])

    @property
    def heads(self) -> int:
        return self.query[0].numel() // self.keys.shape[3]

    @property
    def sizes(self) -> tuple[int, int, int, int]:
        """The batch, and the cache's heads, slots and width."""
        return len(self.query), self.keys.shape[1], self.keys.shape[2], self.keys.shape[3]

    @property
    def has_one_cache(self) -> bool:
        return self.is_paged or (self.key is None and len(self.keys) == 1 < len(self.query))

    @property
    def is_paged(self) -> bool:
        return self.mask.dtype == torch.int32


@dataclass(frozen=True)
class Split:
    heads: int  # in a block: 16 on the matrix units, or 1 without them
    slots: int
    splits: int
    warps: int = 4

    def __str__(self) -> str:
        return f"{'dot' if self.heads > 1 else 'vector'} over {self.slots} slots, split {self.splits}"


def splits(job: Job, chip: Chip) -> list[Split]:
    """The first is the default. None depends on the cache's capacity, so a longer cache builds nothing."""
    batch, key_heads, _, width = job.sizes
    sharing, slots = job.heads // key_heads, 64 if width <= 128 else 32

    def split(heads: int, slots: int, blocks_per_processor: int) -> Split:
        blocks = triton.next_power_of_2(batch) * key_heads * ceil_div(sharing, heads)
        wanted = triton.next_power_of_2(ceil_div(blocks_per_processor * chip.processors, blocks))
        return Split(heads, slots, min(wanted, _MAX_SPLITS))

    vector = [split(1, slots // 2, 4), split(1, slots // 2, 1)]
    crowded = chip.is_rdna or (chip.is_cdna and width > 128)  # the matrix instructions' operands would spill
    if crowded or not chip.has_matrix_units or job.keys.dtype == torch.float32:
        return list(dict.fromkeys(vector))
    dots = [split(16, slots, 2), split(16, slots // 2, 1)]
    return list(dict.fromkeys([*dots, vector[0]] if sharing > 1 else [vector[0], *dots]))


def check_shapes(job: Job) -> None:
    """The kernels trust these, and a wrong one would reach outside a tensor."""
    batch, key_heads, slots, width = job.sizes
    angles = () if job.cos is None else (min(len(job.cos), batch), 1, min(job.cos.shape[-1], width))
    new = (batch, 1, key_heads * width)
    expected = {
        "query": (batch, job.heads, 1, width) if job.key is None else (batch, 1, job.heads * width),
        **{"key": new, "value": new, "query_norm": (width,), "key_norm": (width,), "cos": angles, "sin": angles},
        **dict.fromkeys(("keys", "values"), (1 if job.has_one_cache else batch, key_heads, slots, width)),
        "mask": (batch, 1, 1, job.mask.shape[-1]) if job.is_paged else (min(len(job.mask), batch), 1, 1, slots),
        "position": (1,),
    }
    for name, shape in expected.items():
        if (tensor := getattr(job, name)) is not None and (tensor.shape != shape or tensor.device != job.keys.device):
            raise RuntimeError(f"{name} has the shape {list(tensor.shape)} on {tensor.device}, expected {list(shape)}")
    if job.heads % key_heads or {len(job.mask), *angles[:1]} - {1, batch}:
        raise RuntimeError(f"the heads, mask or angles do not fit a cache of shape {list(job.keys.shape)}")


def attend(job: Job, split: Split, chip: Chip) -> Tensor:
    check_shapes(job)
    (batch, key_heads, capacity, width), slots = job.sizes, job.mask.shape[-1]
    heads, padded = job.heads, max(triton.next_power_of_2(width), 16)
    out = job.query.new_empty((batch, 1, heads, width) if job.key is None else job.query.shape)
    parts, stats = out, None
    if split.splits > 1:
        parts, stats = (out.new_empty((batch * heads, split.splits, n), dtype=torch.float32) for n in (width, 2))
    small = (job.query, job.key, job.value, job.query_norm, job.key_norm, job.cos, job.sin)
    rotated = 0 if job.cos is None else job.cos.shape[-1]
    launch(
        attend_kernel,
        (batch * key_heads, ceil_div(heads // key_heads, split.heads), split.splits),
        *(None if tensor is None else aligned(tensor) for tensor in small),
        *(job.keys, job.values, aligned(job.mask), job.position, parts, stats, slots, capacity),
        *(slots * (len(job.mask) > 1), rotated * (job.cos is not None and len(job.cos) > 1)),
        *(job.eps, job.offset, job.scale, job.softcap, job.has_one_cache, job.is_paged),
        *(key_heads, heads // key_heads, width, rotated // 2),
        *(split.splits, dot_type(job.keys.dtype), split.heads, split.slots, padded),
        **dot_options(chip, split.warps, 2),
    )
    if stats is not None:
        launch(combine_kernel, (batch * heads,), parts, stats, out, width, split.splits, padded)
    return out
