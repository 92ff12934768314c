"""Each op's Triton kernels as the tuner sees them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from accelerate_awq.custom_ops.arguments import Call
from accelerate_awq.custom_ops.chips import Chip
from accelerate_awq.custom_ops.layouts import ROWS
from accelerate_awq.custom_ops.registry import FLOAT_TYPES
from accelerate_awq.custom_ops.samples import Arguments, tensors_in
from accelerate_awq.custom_ops.triton import attention, experts, projection
from accelerate_awq.custom_ops.triton.norm import rms_norm
from accelerate_awq.custom_ops.triton.rotary import rotary
from accelerate_awq.custom_ops.triton.tilings import row_limit, tilings
from accelerate_awq.custom_ops.tuning.probes import Noise, Shape, dtypes_of
from accelerate_awq.custom_ops.tuning.tuner import Family

_WIDEST_NORM = 16384
_WIDEST_HEAD = 256
_MAX_PROBED_ROWS = 2048
_MAX_PROBED_SLOTS = 1 << 17  # of all rows and heads together


def _all_floats(*tensors: Tensor | None) -> bool:
    return all(tensor is None or tensor.dtype in FLOAT_TYPES for tensor in tensors)


class Projections(Family):
    def accepts(self, args: Arguments) -> bool:
        call = projection.Projection.of(self.op, args)
        if (
            call.layout != ROWS.name
            or len(call.widths) > 3
            or (call.norm_weight is not None and call.inputs > _WIDEST_NORM)
        ):
            return False
        alike = len(set(dtypes_of(*call.scales))) == len(set(dtypes_of(*call.biases))) == 1
        return alike and _all_floats(call.x, call.norm_weight, call.scales[0], call.biases[0], call.residual)

    def shape(self, args: Arguments) -> Shape:
        call = projection.Projection.of(self.op, args)
        sizes = (
            call.x.shape[-1],
            "+".join(map(str, call.widths)),
            call.group_size,
            row_limit(call.rows),
            call.activation,
        )
        wording = "{} to {}, group {}, rows to {}" + ", {}" * (call.activation is not None)
        return Shape(wording, sizes, dtypes_of(call.x, call.norm_weight, call.scales[0], call.biases[0], call.residual))

    def validate(self, args: Arguments) -> None:
        projection.check_shapes(projection.Projection.of(self.op, args))

    def probe(self, args: Arguments) -> Arguments:
        """The layer's own weights, on small enough inputs that no gate overflows."""
        call, noise = projection.Projection.of(self.op, args), Noise(args[0].device)
        rows = min(call.rows, _MAX_PROBED_ROWS)
        changes = {"x": noise.like(call.x, rows, call.x.shape[-1])}
        if call.residual is not None:
            changes["residual"] = noise.like(call.residual, rows, call.widths[0])
        elif call.norm_weight is not None:
            changes["norm_weight"] = noise.like(call.norm_weight)
        return Call(self.op, args).replace(**changes)

    def candidates(self, args: Arguments, chip: Chip) -> Sequence[projection.Tiling]:
        return tilings(projection.Projection.of(self.op, args), chip)

    def run(self, config: Any, chip: Chip, args: Arguments) -> Any:
        results = projection.project(projection.Projection.of(self.op, args), config, chip)
        return results if self.op == "norm_linears" else results[0]


class Experts(Family):
    def accepts(self, args: Arguments) -> bool:
        call = Call(self.op, args)
        return bool(call.layout == ROWS.name and call.chosen.dtype == torch.int64 and _all_floats(call.x, call.scales))

    def shape(self, args: Arguments) -> Shape:
        call = Call(self.op, args)
        _, inputs_each, inputs = call.x.shape
        sizes = (call.chosen.shape[1], len(call.words), inputs, call.out_features, call.group_size, inputs_each)
        return Shape("{} of {} experts, {} to {}, group {}", sizes, dtypes_of(call.x, call.scales))

    def validate(self, args: Arguments) -> None:
        experts.check_shapes(args)

    def probe(self, args: Arguments) -> Arguments:
        call = Call(self.op, args)
        spread = torch.arange(2 * call.chosen.shape[1], device=call.x.device).view(2, -1) * -3 - 1
        return call.replace(x=Noise(call.x.device).like(call.x, 2, *call.x.shape[1:]), chosen=spread % len(call.words))

    def candidates(self, args: Arguments, chip: Chip) -> Sequence[projection.Tiling]:
        return experts.tilings(chip.lanes)

    def run(self, config: Any, chip: Chip, args: Arguments) -> Tensor:
        return experts.expert_matmul(args, config)


class Attentions(Family):
    def accepts(self, args: Arguments) -> bool:
        call = attention.Job.of(self.op, args)
        alike = len({t.dtype for t in (call.query, call.key, call.value, call.keys, call.values) if t is not None}) == 1
        in_place = call.keys.is_contiguous() and call.values.is_contiguous()
        fits = call.keys.shape[3] <= _WIDEST_HEAD and call.mask.dtype in (torch.bool, torch.int32)
        return bool(alike and in_place and fits and _all_floats(call.query, call.query_norm, call.key_norm, call.cos))

    def shape(self, args: Arguments) -> Shape:
        call = attention.Job.of(self.op, args)
        batch, key_heads, _, width = call.sizes
        rotated = 0 if call.cos is None else call.cos.shape[-1]
        sizes = (call.heads, key_heads, width, 1 << (batch - 1).bit_length(), call.softcap, rotated)
        wording = "{}/{} heads of {}, batch to {}" + ", cap {}" * bool(call.softcap)
        wording += ", paged" if call.is_paged else ", one cache" * call.has_one_cache
        return Shape(wording, sizes, dtypes_of(call.query, call.query_norm, call.key_norm, call.cos))

    def validate(self, args: Arguments) -> None:
        attention.check_shapes(attention.Job.of(self.op, args))

    def probe(self, args: Arguments) -> Arguments:
        """A cache of its own, of which each row hides another share, and the end is unused."""
        call, noise = attention.Job.of(self.op, args), Noise(args[0].device)
        batch, key_heads, _, width = call.sizes
        slots = max(64, min(128 if call.keys.is_cpu else 1024, _MAX_PROBED_SLOTS // (batch * key_heads)))
        slot, row = (torch.arange(count, device=call.keys.device) for count in (slots, batch))
        position = slot[slots - 7 : slots - 6].clone()
        mask = (slot > row[:, None] % 23) & (slot <= position)
        fresh = {name: noise.like(getattr(call, name)) for name in ("query", "key", "value")}
        if call.is_paged:  # the rows take turns through the pool
            mask, slots = (slot * batch + row[:, None]).where(mask, -1).int(), slots * batch
        fresh |= {name: noise.like(call.keys, len(call.keys), key_heads, slots, width) for name in ("keys", "values")}
        if call.cos is not None:
            angles = noise.like(call.cos)
            fresh |= {"cos": angles.cos(), "sin": angles.sin()}
        if (
            call.query_norm is not None and call.key_norm is not None
        ):  # trained norm_weights would make rounding decide the peak
            fresh |= {name: noise.like(getattr(call, name)) / 2 for name in ("query_norm", "key_norm")}
        call = call._replace(**fresh, mask=mask[:, None, None], position=position, scale=width**-0.5)
        return tuple(call) if self.op == "rotary_attention" else (call.query, *call[-6:])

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
