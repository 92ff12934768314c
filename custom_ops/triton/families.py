"""Each op's Triton kernels as the tuner sees them."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from accelerate_awq.custom_ops.arguments import Call
from accelerate_awq.custom_ops.chips import Chip
from accelerate_awq.custom_ops.device_registry import FLOAT_TYPES
from accelerate_awq.custom_ops.layouts import ROWS
from accelerate_awq.custom_ops.packing import ceil_div
from accelerate_awq.custom_ops.samples import Arguments, Heads, Samples, tensors_in
from accelerate_awq.custom_ops.triton import attention, projection
from accelerate_awq.custom_ops.triton.checksum import Checksums
from accelerate_awq.custom_ops.triton.experts import top_experts
from accelerate_awq.custom_ops.triton.feeding import Feeds
from accelerate_awq.custom_ops.triton.lora import Adapters
from accelerate_awq.custom_ops.triton.norm import rms_norm
from accelerate_awq.custom_ops.triton.penalties import Penalties
from accelerate_awq.custom_ops.triton.recurrent import Convolutions, DeltaRules
from accelerate_awq.custom_ops.triton.rotary import rotary
from accelerate_awq.custom_ops.triton.sampling import Samplers
from accelerate_awq.custom_ops.triton.screening import Screens
from accelerate_awq.custom_ops.triton.tilings import expert_tilings, may_win, row_counts, row_limit, tilings
from accelerate_awq.custom_ops.tuning.probes import Noise, Shape, dtypes_of
from accelerate_awq.custom_ops.tuning.tuner import Family

_WIDEST_NORM = 16384
_WIDEST_HEAD = 256
_MAX_PROBED_ROWS = 2048
_MOST_EXPERTS = 1024
_MAX_PROBED_PAIRS = 1024  # of a token and an expert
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

    def other_sizes(self, args: Arguments, tokens: int, seqs: int) -> Iterator[Arguments]:
        call = Call(self.op, args)
        for rows in row_counts(tokens):
            names = ("x", "residual") if self.op == "linear_residual" else ("x",)
            yield call.replace(**{name: args[0].new_empty((rows, getattr(call, name).shape[-1])) for name in names})

    def candidates(self, args: Arguments, chip: Chip) -> Sequence[projection.Tiling]:
        return tilings(projection.Projection.of(self.op, args), chip)

    def may_win(self, config: Any, chip: Chip, args: Arguments) -> bool:
        return may_win(config, projection.Projection.of(self.op, args), chip)

    def run(self, config: Any, chip: Chip, args: Arguments) -> Any:
        results = projection.project(projection.Projection.of(self.op, args), config, chip)
        return results if self.op == "norm_linears" else results[0]


class Experts(Projections):
    def accepts(self, args: Arguments) -> bool:
        return super().accepts(args) and Call(self.op, args).chosen.dtype == torch.int64

    def shape(self, args: Arguments) -> Shape:
        call = Call(self.op, args)
        tokens, inputs_each, inputs = call.x.shape
        activation = projection.Projection.of(self.op, args).activation
        sizes = (call.chosen.shape[1], len(call.words), inputs, call.out_features, call.group_size, row_limit(tokens))
        wording = "{} of {} experts, {} to {}, group {}, tokens to {}" + ", {}" * (activation is not None)
        return Shape(wording, (*sizes, activation, inputs_each), dtypes_of(call.x, call.scales))

    def probe(self, args: Arguments) -> Arguments:
        """Of a long prompt only a part, for as many fewer experts: the reference takes one pair at a time."""
        call, noise = Call(self.op, args), Noise(args[0].device)
        tokens, each = call.chosen.shape
        probed = min(tokens, ceil_div(_MAX_PROBED_PAIRS, each))
        experts = max(len(call.words) * probed // tokens, 1)
        chosen = noise.like(call.x, probed, max(experts, each)).argsort(stable=True)[:, :each] % experts
        stacks = {name: getattr(call, name)[:experts] for name in ("words", "scales", "zeros")}
        return call.replace(x=noise.like(call.x, probed, *call.x.shape[1:]), chosen=chosen, **stacks)

    def other_sizes(self, args: Arguments, tokens: int, seqs: int) -> Iterator[Arguments]:
        call = Call(self.op, args)
        for rows in row_counts(tokens):
            yield call.replace(x=call.x.new_empty((rows, *call.x.shape[1:])), chosen=call.chosen[:1].expand(rows, -1))

    def candidates(self, args: Arguments, chip: Chip) -> Sequence[projection.Tiling]:
        return expert_tilings(projection.Projection.of(self.op, args), chip)


class Routers(Family):
    def accepts(self, args: Arguments) -> bool:
        return _all_floats(args[0]) and bool(args[0].shape[-1] <= _MOST_EXPERTS)

    def shape(self, args: Arguments) -> Shape:
        scores, k, softmax, normalize = args
        return Shape(
            "{} of {}" + ", softmax" * softmax + ", normalised" * normalize, (k, scores.shape[-1]), dtypes_of(scores)
        )

    def probe(self, args: Arguments) -> Arguments:
        """Without ties among the best, which `torch.topk` may break in any way."""
        scores, *rest = args
        ranks = Noise(scores.device).like(scores, 5, scores.shape[-1]).argsort(stable=True)
        return (ranks / -8).to(scores.dtype), *rest

    def run(self, config: Any, chip: Chip, args: Arguments) -> Any:
        scores, k, softmax, normalize = args
        return top_experts(scores, k, softmax, normalize, chip)


class Attentions(Family):
    def accepts(self, args: Arguments) -> bool:
        call = Call(self.op, args)
        alike = len(set(dtypes_of(call.query, call.key, call.value, call.key_cache, call.value_cache))) == 1
        in_place = call.key_cache.is_contiguous() and call.value_cache.is_contiguous()
        are_floats = _all_floats(call.query, call.query_norm, call.key_norm, call.cos, call.sinks)
        return bool(alike and in_place and are_floats and call.key_cache.shape[3] <= _WIDEST_HEAD)

    def shape(self, args: Arguments) -> Shape:
        call = Call(self.op, args)
        size = attention.Sizes.of(call)
        options = {name: getattr(call, name) for name in ("softcap", "sliding_window", "chunk_size")}
        wording = "{}/{} heads of {}, " + ("batch to {}" if size.is_decode else "prompts of {} tokens or so")
        wording += "".join(f", {name} {value}" for name, value in options.items() if value)
        sizes = (size.heads, size.kv_heads, size.head_dim, size.bucket, size.rotary_dim, size.block_size)
        return Shape(wording, sizes, dtypes_of(call.query, call.query_norm, call.key_norm, call.cos, call.sinks))

    def validate(self, args: Arguments) -> None:
        attention.check_shapes(Call(self.op, args))

    def probe(self, args: Arguments) -> Arguments:
        """A cache of its own, with sequences of uneven lengths."""
        call = Call(self.op, args)
        size, device = attention.Sizes.of(call), call.query.device
        tokens = min(size.bucket, 64) if device.type == "cpu" else size.bucket
        query_lens = [1] * tokens if size.is_decode else [1, tokens - 1] if tokens <= 64 else [tokens]
        cached = max(64, min(128 if device.type == "cpu" else 1024, _MAX_PROBED_SLOTS // (tokens * size.kv_heads)))
        seq_lens = [cached - index % 23 + count for index, count in enumerate(query_lens)]
        heads = Heads(size.heads, size.kv_heads, size.head_dim, size.rotary_dim)
        made = Samples(device, call.query.dtype, ROWS.name).paged_attention(
            query_lens,
            seq_lens,
            heads,
            call.softcap,
            call.offset,
            True,
            call.sliding_window,
            call.chunk_size,
            size.block_size,
        )
        pairs = zip(args, made, strict=True)
        return tuple(new.to(old.dtype) if isinstance(old, Tensor) else old and new for old, new in pairs)

    def other_sizes(self, args: Arguments, tokens: int, seqs: int) -> Iterator[Arguments]:
        call = Call(self.op, args)
        for count, rows in attention.buckets(tokens, seqs):
            lengths = dict.fromkeys(("query", "key", "value", "cos", "sin", "slot_mapping"), count)
            lengths |= {"block_table": rows, "seq_lens": rows, "query_start_loc": rows + 1}
            given = {name: tensor for name in lengths if (tensor := getattr(call, name)) is not None}
            yield call.replace(**{name: x.new_empty((lengths[name], *x.shape[1:])) for name, x in given.items()})

    def written(self, args: Arguments) -> Sequence[Tensor]:
        call = Call(self.op, args)
        return call.key_cache, call.value_cache

    def candidates(self, args: Arguments, chip: Chip) -> Sequence[attention.Tiling]:
        return attention.tilings(Call(self.op, args), chip)

    def may_win(self, config: Any, chip: Chip, args: Arguments) -> bool:
        return attention.may_win(config, Call(self.op, args))

    def run(self, config: Any, chip: Chip, args: Arguments) -> Tensor:
        return attention.attend(Call(self.op, args), config, chip)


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
        return self._kernel(*args, chip)


FAMILIES: dict[str, Family] = {
    family.op: family
    for family in (
        *map(Projections, ("awq_matmul", "norm_linears", "norm_gated", "linear_residual")),
        Adapters("add_lora"),
        *map(Experts, ("expert_matmul", "expert_gated")),
        Routers("top_experts"),
        Screens("screened_head"),
        Attentions("paged_attention"),
        Convolutions("causal_conv"),
        DeltaRules("gated_delta_rule"),
        Checksums("checksum"),
        Feeds("feed"),
        Penalties("penalize"),
        *map(Samplers, ("sample", "sample_into")),
        Rowwise(rms_norm, "width {}", lambda x, *_: (x.shape[-1],)),
        Rowwise(rotary, "{}/{} heads of {}", lambda q, k, cos, _: (q.shape[1], *k.shape[1::2], cos.shape[-1])),
    )
}
