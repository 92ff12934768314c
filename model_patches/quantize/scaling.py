"""AWQ's per-channel scales: an input that matters more gets larger weights, and so relatively finer steps."""

from collections.abc import Sequence

import torch
from torch import Tensor

_EXPONENTS = [step / 10 for step in range(8)]
_WIDEST = 3.0  # of the logarithm, which keeps scaled activations within float16
_MAX_WEIGHTS = 1 << 22
_STEPS, _RATE = 30, 0.05


def search_scales(layers: Sequence[tuple[Tensor, Tensor]], channels: Tensor, group_size: int) -> Tensor:
    """Scales for weights `[N, K]`, each with the `costs` of its inputs. Inputs with equal `channels` share a scale.

    A rounding error is uniform over its group's step, so the expected loss needs no rounding and no matrix product.
    AWQ's one-parameter family gives the start, and a short descent then moves each scale by itself.
    """
    stride = max(sum(weight.numel() for weight, _ in layers) // _MAX_WEIGHTS, 1)
    samples = [(weight[::stride], costs) for weight, costs in layers]
    _, shared = channels.unique(return_inverse=True)

    def loss(logarithms: Tensor) -> Tensor:
        scales, total = logarithms[shared].exp(), logarithms.new_zeros(())
        for weight, costs in samples:
            groups = (weight * scales).unflatten(1, (-1, group_size))
            spans = groups.max(-1).values.clamp(min=0) - groups.min(-1).values.clamp(max=0)
            total = total + spans.square().sum(0) @ (costs / scales.square()).view(-1, group_size).sum(1)
        return total

    def centred(logarithms: Tensor) -> Tensor:
        return (logarithms - logarithms.median()).clamp(-_WIDEST, _WIDEST)

    pooled = channels.new_zeros(int(shared.max()) + 1, dtype=torch.float32)
    pooled.index_put_((shared,), torch.stack([costs for _, costs in layers]).sum(0), accumulate=True)
    best = min((centred(pooled.log() * exponent / 2) for exponent in _EXPONENTS), key=lambda start: float(loss(start)))
    least, moving = float(loss(best)), best.clone().requires_grad_()
    optimizer = torch.optim.Adam([moving], _RATE, betas=(0.8, 0.95))
    for step in range(_STEPS * (least > 0)):
        with torch.enable_grad():
            (found := loss(moving)).log().backward()
        if found < least:
            best, least = moving.detach().clone(), float(found)
        optimizer.param_groups[0]["lr"] = _RATE * 2 * (1 - step / _STEPS)
        optimizer.step()
        optimizer.zero_grad()
    return centred(best)[shared].exp()
