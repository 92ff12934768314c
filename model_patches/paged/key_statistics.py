"""From a layer's queries and keys on a sample text, the statistics with which its keys are best rounded.

Large keys are mostly a bias in the channels that the rotary turns slowest. A smooth curve over the positions follows
that for any kind of rotary, and is flat where a channel turns too fast for it.
"""

import torch
from torch import Tensor

from accelerate_awq.custom_ops.ops.rounded_cache import MEAN_SPAN, KeyStatistics, hadamard

_DEGREE = 4  # of the curve, in the square root of the position: early positions are used the most
_POINTS_IN_SPAN = 8
_LEAST_SHARE = 0.05  # of a head's mean size: a channel that is quiet in the sample may not stay so


def sample_positions(count: int, context_length: int) -> Tensor:
    """They rise over the whole context, evenly in their square root."""
    index = torch.arange(count, device="cpu")
    return index + ((index.float() / count).square() * (context_length - count)).long()


def fit_statistics(queries: Tensor, keys: Tensor, positions: Tensor, spans: int) -> KeyStatistics:
    """`queries` is `[kv_heads, any, D]` and `keys` `[kv_heads, T, D]`, in float32 on the CPU and after the rotary."""
    queries, keys = queries.nan_to_num(0, 0, 0), keys.nan_to_num(0, 0, 0)
    last = int(positions[-1])
    curve = torch.linalg.pinv(_powers(positions, last)) @ keys
    points = (torch.arange(spans * _POINTS_IN_SPAN, device="cpu").float() + 0.5) * (MEAN_SPAN / _POINTS_IN_SPAN)
    means = _powers(points, last).unflatten(0, (spans, -1)).mean(1) @ curve
    # All channels get the same error, which a score then multiplies by the query. These gains make that sum least.
    gains = (_sizes(queries) / _sizes(keys - means[:, positions // MEAN_SPAN])).sqrt()
    gains /= gains.log().mean(1, keepdim=True).exp()
    return KeyStatistics(gains, hadamard(means * gains[:, None]))


def _powers(positions: Tensor, last: int) -> Tensor:
    return torch.vander(2 * (positions.float() / last).clamp(max=1).sqrt() - 1, _DEGREE + 1)


def _sizes(heads: Tensor) -> Tensor:
    sizes = heads.square().mean(1).sqrt()
    return sizes.maximum(_LEAST_SHARE * sizes.mean(1, keepdim=True)).clamp(min=1e-12)
