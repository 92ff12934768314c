"""Each op's Triton kernels as the tuner sees them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from accelerate_awq.custom_ops.chips import Chip
from accelerate_awq.custom_ops.devices.record import FLOAT_TYPES
from accelerate_awq.custom_ops.layouts import ROWS
from accelerate_awq.custom_ops.samples import Arguments, tensors_in
from accelerate_awq.custom_ops.triton import attention, experts, projection
from accelerate_awq.custom_ops.triton.norm import rms_norm
from accelerate_awq.custom_ops.triton.rotary import rotary
from accelerate_awq.custom_ops.triton.tilings import row_limit, tilings
from accelerate_awq.custom_ops.tuning.probes import Noise, Shape, dtypes_of
from accelerate_awq.custom_ops.tuning.tuner import Family

_WIDEST_NORM = 16384
_WIDEST_HEAD = 256
_MOST_PROBED_ROWS = 2048
_MOST_PROBED_SLOTS = 1 << 17  # of all rows and heads together


def _all_floats(*tensors: Tensor | None) -> bool:
    return all(tensor is None or tensor.dtype in FLOAT_TYPES for tensor in tensors)


class Projections(Family):
    def accepts(self, args: Arguments) -> bool:
        job = projection.Job.of(self.op, args)
        if job.layout != ROWS.name or len(job.widths) > 3 or (job.gain is not None and job.inputs > _WIDEST_NORM):
            return False
        alike = len(set(dtypes_of(*job.scales))) == len(set(dtypes_of(*job.biases))) == 1
        return alike and _all_floats(job.x, job.gain, job.scales[0], job.biases[0], job.residual)

    def shape(self, args: Arguments) -> Shape:
        job = projection.Job.of(self.op, args)
        sizes = (job.x.shape[-1], "+".join(map(str, job.widths)), job.group_size, row_limit(job.rows), job.activation)
        wording = "{} to {}, group {}, rows to {}" + ", {}" * (job.activation is not None)
        return Shape(wording, sizes, dtypes_of(job.x, job.gain, job.scales[0], job.biases[0], job.residual))

    def validate(self, args: Arguments) -> None:
        projection.check_shapes(projection.Job.of(self.op, args))

    def probe(self, args: Arguments) -> Arguments:
        """The layer's own weights, on small enough inputs that no gate overflows."""
        job, noise = projection.Job.of(self.op, args), Noise(args[0].device)
        rows, changed = min(job.rows, _MOST_PROBED_ROWS), list(args)
        changed[0] = noise.like(job.x, rows, job.x.shape[-1])
        if job.residual is not None:
            changed[1] = noise.like(job.residual, rows, job.widths[0])
        elif job.gain is not None:
            changed[1] = noise.like(job.gain)
        return tuple(changed)

    def candidates(self, args: Arguments, chip: Chip) -> Sequence[projection.Tiling]:
        return tilings(projection.Job.of(self.op, args), chip)

    def run(self, config: Any, chip: Chip, args: Arguments) -> Any:
        results = projection.project(projection.Job.of(self.op, args), config, chip)
        return results if self.op == "norm_linears" else results[0]


class Experts(Family):
    def accepts(self, args: Arguments) -> bool:
        return bool(args[5] == ROWS.name and args[1].dtype == torch.int64 and _all_floats(args[0], args[3]))

    def shape(self, args: Arguments) -> Shape:
        x, chosen, words, scales, *_, group_size, width = args
        sizes = (chosen.shape[1], len(words), x.shape[2], width, group_size, x.shape[1])
        return Shape("{} of {} experts, {} to {}, group {}", sizes, dtypes_of(x, scales))

    def validate(self, args: Arguments) -> None:
        experts.check_shapes(args)

    def probe(self, args: Arguments) -> Arguments:
        x, chosen, words = args[:3]
        spread = torch.arange(2 * chosen.shape[1], device=x.device).view(2, -1) * -3 - 1
        return Noise(x.device).like(x, 2, *x.shape[1:]), spread % len(words), *args[2:]

    def candidates(self, args: Arguments, chip: Chip) -> Sequence[projection.Tiling]:
        return experts.tilings(chip.lanes)

    def run(self, config: Any, chip: Chip, args: Arguments) -> Tensor:
        return experts.expert_matmul(args, config)


class Attentions(Family):
    def accepts(self, args: Arguments) -> bool:
        job = attention.Job.of(self.op, args)
        alike = len({t.dtype for t in (job.query, job.key, job.value, job.keys, job.values) if t is not None}) == 1
        in_place = job.keys.is_contiguous() and job.values.is_contiguous()
        fits = job.keys.shape[3] <= _WIDEST_HEAD and job.mask.dtype in (torch.bool, torch.int32)
        return bool(alike and in_place and fits and _all_floats(job.query, job.query_gain, job.key_gain, job.cos))

    def shape(self, args: Arguments) -> Shape:
        job = attention.Job.of(self.op, args)
        batch, key_heads, _, width = job.sizes
        rotated = 0 if job.cos is None else job.cos.shape[-1]
        sizes = (job.heads, key_heads, width, 1 << (batch - 1).bit_length(), job.softcap, rotated)
        wording = "{}/{} heads of {}, batch to {}" + ", cap {}" * bool(job.softcap)
        wording += ", paged" if job.is_paged else ", one cache" * job.has_one_cache
        return Shape(wording, sizes, dtypes_of(job.query, job.query_gain, job.key_gain, job.cos))

    def validate(self, args: Arguments) -> None:
        attention.check_shapes(attention.Job.of(self.op, args))

    def probe(self, args: Arguments) -> Arguments:
        """A cache of its own, of which each row hides another share, and the end is unused."""
        job, noise = attention.Job.of(self.op, args), Noise(args[0].device)
        batch, key_heads, _, width = job.sizes
        slots = max(64, min(128 if job.keys.is_cpu else 1024, _MOST_PROBED_SLOTS // (batch * key_heads)))
        slot, row = (torch.arange(count, device=job.keys.device) for count in (slots, batch))
        position = slot[slots - 7 : slots - 6].clone()
        mask = (slot > row[:, None] % 23) & (slot <= position)
        fresh = {name: noise.like(getattr(job, name)) for name in ("query", "key", "value")}
        if job.is_paged:  # the rows take turns through the pool
            mask, slots = (slot * batch + row[:, None]).where(mask, -1).int(), slots * batch
        fresh |= {name: noise.like(job.keys, len(job.keys), key_heads, slots, width) for name in ("keys", "values")}
        if job.cos is not None:
            angles = noise.like(job.cos)
            fresh |= {"cos": angles.cos(), "sin": angles.sin()}
        if job.query_gain is not None and job.key_gain is not None:  # trained gains would make rounding decide the peak
            fresh |= {name: noise.like(getattr(job, name)) / 2 for name in ("query_gain", "key_gain")}
        job = job._replace(**fresh, mask=mask[:, None, None], position=position, scale=width**-0.5)
        return tuple(job) if self.op == "rotary_attention" else (job.query, *job[-6:])

    def written(self, args: Arguments) -> Sequence[Tensor]:
        return args[-6:-4]

    def candidates(self, args: Arguments, chip: Chip) -> Sequence[attention.Split]:
        return attention.splits(attention.Job.of(self.op, args), chip)

    def run(self, config: Any, chip: Chip, args: Arguments) -> Tensor:
        return attention.attend(attention.Job.of(self.op, args), config, chip)


class Rowwise(Family):
    """A kernel with one configuration, which is only checked. `sizes` gives what its binary depends on."""

    def __init__(self, kernel: Callable[..., Any], wording: str, sizes: Callable[..., tuple[int, ...]]) -> None:
        super().__init__(kernel.__name__)
        self._kernel, self._wording, self._sizes = kernel, wording, sizes

    def accepts(self, args: Arguments) -> bool:
        return _all_floats(*tensors_in(args)) and bool(args[0].shape[-1] <= _WIDEST_NORM)

    def shape(self, args: Arguments) -> Shape:
        return Shape(self._wording, self._sizes(*args), dtypes_of(*(a for a in args if isinstance(a, Tensor))))

    def probe(self, args: Arguments) -> Arguments:
        noise = Noise(args[0].device)
        return tuple(noise.like(item) if isinstance(item, Tensor) else item for item in args)

    def run(self, config: Any, chip: Chip, args: Arguments) -> Any:
        return self._kernel(*args)


FAMILIES: dict[str, Family] = {
    family.op: family
    for family in (
        *map(Projections, ("awq_matmul", "norm_linears", "norm_gated", "linear_residual")),
        Experts("expert_matmul"),
        *map(Attentions, ("decode_attention", "rotary_attention")),
        Rowwise(rms_norm, "width {}", lambda x, *_: (x.shape[-1],)),
        Rowwise(rotary, "{}/{} heads of {}", lambda q, k, cos, _: (q.shape[1], *k.shape[1::2], cos.shape[-1])),
    )
}
