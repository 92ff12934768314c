"""`sample` for a CPU without our kernels, where sorting a whole vocabulary takes as long as a small model's step."""

import torch
from torch import Tensor

from accelerate_awq.custom_ops.device_registry import Kernel
from accelerate_awq.custom_ops.ops import OPS


def _would_sort(logits: Tensor, temperature: Tensor | None, top_k: Tensor | None, top_p: Tensor | None) -> bool:
    return logits.dtype == torch.float32 and all(setting is not None for setting in (temperature, top_k, top_p))


def _sample(
    logits: Tensor,
    temperature: Tensor,
    top_k: Tensor,
    top_p: Tensor,
    min_p: Tensor | None,
    seeds: Tensor,
    positions: Tensor,
) -> Tensor:
    """The reference, on each row's shortlist."""
    tokens = seeds.new_empty(seeds.shape)
    for row, settings in enumerate(zip(temperature.tolist(), top_k.tolist(), top_p.tolist(), strict=True)):
        ids, share = _shortlist(logits[row], *settings)
        own, nucleus = slice(row, row + 1), logits.new_full((1,), share) if share < 1 else None
        filters = temperature[own], None, nucleus, None if min_p is None else min_p[own]
        pick = int(OPS["sample"].reference(logits[own, ids], *filters, seeds[own], positions[own]))
        tokens[row] = -1 if pick < 0 else ids[pick]
    return tokens


def _shortlist(logits: Tensor, temperature: float, top_k: int, top_p: float) -> tuple[Tensor, float]:
    """The ids that `top_k` leaves or that `top_p` may leave, with any NaN, and `top_p` as a share of those."""
    if count := min(top_k, len(logits)) if temperature else 1:
        is_cut = logits < logits.topk(count).values[-1]
    else:
        probs = ((logits - logits.max()) / max(temperature, 1e-30)).softmax(0)
        is_cut = probs < (1 - top_p) / (2 * len(logits))  # together, at most half of what lies outside the nucleus
        top_p /= 1 - float(probs.where(is_cut, 0).sum())
    return is_cut.logical_not_().nonzero()[:, 0], top_p


SAMPLE = Kernel(_sample, OPS["sample"].by_name(_would_sort))
