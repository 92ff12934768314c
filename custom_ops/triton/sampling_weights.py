"""What the sampling kernels share: a row's chunks, its integer weights, and its random number.

A chunk is `DEPTH` lines of `COLUMNS` logits, and one column of one chunk is a cell. Likely tokens tend to have
neighbouring ids, which columns keep apart.
"""

import triton
import triton.language as tl

from accelerate_awq.custom_ops.ops.sample import FRACTION_BITS
from accelerate_awq.custom_ops.ops.sample import PEAK_WEIGHT as REFERENCE_PEAK_WEIGHT

COLUMNS = tl.constexpr(128)
DEPTH = tl.constexpr(32)
CHUNK = tl.constexpr(COLUMNS.value * DEPTH.value)
INFINITY = tl.constexpr(float("inf"))
LOWEST = tl.constexpr(-3.4028234663852886e38)
NO_ID = tl.constexpr(1 << 30)
PEAK_WEIGHT = tl.constexpr(float(REFERENCE_PEAK_WEIGHT))
WHOLE = tl.constexpr(1 << FRACTION_BITS)  # 1 as a fraction

_FRACTION_BITS = tl.constexpr(FRACTION_BITS)


@triton.jit
def load_chunk(logits: tl.tensor, chunk: tl.tensor, vocab_size: int) -> tuple[tl.tensor, tl.tensor]:
    ids = chunk * CHUNK + tl.arange(0, CHUNK)
    return ids, tl.load(logits + ids, ids < vocab_size, other=-INFINITY)


@triton.jit
def weights_of(values: tl.tensor, peak: tl.tensor, temperature: tl.tensor, min_p: tl.tensor) -> tl.tensor:
    shares = tl.exp((values - peak) * (1 / temperature))
    return tl.where(shares >= min_p, shares * PEAK_WEIGHT + 0.5, 0).to(tl.int32)


@triton.jit
def total_of(weights: tl.tensor, is_counted: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(is_counted, weights, 0).to(tl.int64), 0)


@triton.jit
def part_of(total: tl.tensor, fraction: tl.tensor) -> tl.tensor:
    """`total * fraction / WHOLE`, though that product may not fit in 64 bits."""
    return (total >> _FRACTION_BITS) * fraction + ((total & (WHOLE - 1)) * fraction >> _FRACTION_BITS)


@triton.jit
def split_mix(seed: tl.tensor, position: tl.tensor) -> tl.tensor:
    bits = seed.to(tl.uint64) + (position + 1).to(tl.uint64) * 0x9E3779B97F4A7C15
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9
    return (bits ^ (bits >> 27)) * 0x94D049BB133111EB


@triton.jit
def uniform(seed: tl.tensor, position: tl.tensor) -> tl.tensor:
    """A fraction below `WHOLE`."""
    return (split_mix(seed, position) >> (64 - _FRACTION_BITS)).to(tl.int64)
