"""From logits to tokens."""

from collections.abc import Iterator

import torch
from torch import Tensor

from accelerate_awq.custom_ops.ops.registry import Op, register_op
from accelerate_awq.custom_ops.ops.samples import Arguments, LayerShape, Samples

PEAK_WEIGHT = 1 << 30
"""The likeliest token's. Weights are integers, so that their sums are the same in any order."""
FRACTION_BITS = 24


def reference(
    logits: Tensor,
    temperature: Tensor | None,
    top_k: Tensor | None,
    top_p: Tensor | None,
    min_p: Tensor | None,
    seeds: Tensor,
    positions: Tensor,
) -> Tensor:
    """A token for each row of float32 `logits` `[B, V]`, or -1 if its largest logit is NaN or infinite.

    Each setting is `[B]`, or None if no row uses it. A `temperature` of 0 takes the first of the likeliest, and a
    `top_k` of 0 keeps all. The filters are transformers'. The tokens that survive lie side by side in the order of
    their ids, and the point that picks one follows from the row's seed and position alone (int64 `[B]`).
    """
    peak, tokens = logits.amax(1, keepdim=True), logits.argmax(1)
    if temperature is not None:
        shares = ((logits - peak) / temperature.clamp(min=1e-30)[:, None]).exp().nan_to_num(0)
        weights = (shares * PEAK_WEIGHT + 0.5).long()
        if top_k is not None or top_p is not None:
            ranked, order = logits.sort(dim=1, descending=True, stable=True)
            kept = weights.gather(1, order)
            if top_k is not None:
                last = top_k.where(top_k > 0, logits.shape[1]).clamp(max=logits.shape[1])[:, None] - 1
                kept = kept * (ranked >= ranked.gather(1, last))
            if top_p is not None:
                reached = kept.cumsum(1)
                fraction = (top_p.clamp(0, 1) * (1 << FRACTION_BITS)).long()
                kept[:, 1:] *= reached[:, :-1] < _part_of(reached[:, -1], fraction)[:, None]
            weights = weights.scatter(1, order, kept)
        if min_p is not None:
            weights = weights * (shares >= min_p.clamp(max=1)[:, None])
        reached = weights.cumsum(1)
        point = _part_of(reached[:, -1], _shifted(split_mix(seeds, positions), 64 - FRACTION_BITS))
        tokens = (reached <= point[:, None]).sum(1).where(temperature > 0, tokens)
    return tokens.where(peak[:, 0].isfinite(), -1)


def _part_of(total: Tensor, fraction: Tensor) -> Tensor:
    """`total * fraction >> FRACTION_BITS`, though that product may not fit in 64 bits."""
    high = total >> FRACTION_BITS
    low = total & (1 << FRACTION_BITS) - 1
    return high * fraction + (low * fraction >> FRACTION_BITS)


def split_mix(seeds: Tensor, positions: Tensor) -> Tensor:
    """SplitMix64's output at each position, but for its last shift, which changes only the low bits."""
    bits = seeds + (positions + 1) * (0x9E3779B97F4A7C15 - (1 << 64))
    bits = (bits ^ _shifted(bits, 30)) * (0xBF58476D1CE4E5B9 - (1 << 64))
    return (bits ^ _shifted(bits, 27)) * (0x94D049BB133111EB - (1 << 64))


def _shifted(bits: Tensor, count: int) -> Tensor:
    return bits >> count & (1 << 64 - count) - 1


def make_inputs(samples: Samples, rows: int, vocab_size: int) -> Arguments:
    """Each row leaves out some of the settings."""

    def among(*choices: float) -> Tensor:
        return torch.tensor(choices, device=samples.device)[samples.integers(len(choices), rows)]

    settings = (
        among(0.0, 0.3, 1.0, 2.0),
        among(0, 0, 1, 5, 50),
        among(1.0, 1.0, 0.0, 0.5, 0.9),
        among(0.0, 0.0, 0.1),
    )
    logits = samples.floats(rows, vocab_size).float() * 2
    return logits, *settings, samples.integers(2**63 - 1, rows), samples.integers(1000, rows)


def model_inputs(samples: Samples, layer: LayerShape) -> Iterator[Arguments]:
    yield make_inputs(samples, 12, 5008)


sample = register_op(
    Op(
        name="sample",
        reference=reference,
        fake=lambda seeds: seeds.new_empty(seeds.shape),
        make_inputs=make_inputs,
        example_inputs=lambda samples: make_inputs(samples, 8, 50),
        model_inputs=model_inputs,
    )
)
