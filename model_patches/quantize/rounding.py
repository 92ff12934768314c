"""From float weights to codes: the nearest, or with clipping as in GPTQ (Frantar et al., arXiv 2210.17323)."""

import torch
from torch import Tensor

from accelerate_awq.custom_ops.weights.packing import QuantizedWeight, pack_nibbles
from accelerate_awq.model_patches.quantize.hessian import Hessian

SMALLEST_SCALE = 2.0**-24  # the smallest float16 above zero
_CLIPS = torch.linspace(0.86, 1.04, 8)
_BATCH = 16  # inputs whose errors are passed on together
_MAX_TRIED_WEIGHTS = 1 << 24


def round_to_nearest(weight: Tensor, group_size: int) -> QuantizedWeight:
    """Round `[N, K]` onto 16 even steps that span each group. The span includes 0, as a 4-bit zero point requires."""
    groups = weight.float().unflatten(1, (-1, group_size))
    steps, zeros = _grid(*_span(groups), torch.float16)  # codes are chosen for the scale as it is stored
    codes = ((groups / steps).round() + zeros).clamp(0, 15).to(torch.uint8).flatten(1)
    return QuantizedWeight(pack_nibbles(codes.T), zeros[..., 0].T.to(torch.uint8), steps[..., 0].T.half(), group_size)


def round_gptq(weight: Tensor, scales: Tensor, hessian: Hessian, group_size: int) -> QuantizedWeight:
    """Round `weight * scales` one input at a time, while the weights still to come make up for the errors so far."""
    order = hessian.order
    feedback = hessian.feedback.mul_(scales[order]).div_(scales[order, None])
    costs, exact = (hessian.costs / scales.square())[order], (weight * scales).T[order]
    codes, errors = torch.empty_like(exact, dtype=torch.uint8), torch.empty_like(exact)
    steps, zeros = exact.new_empty((2, len(order) // group_size, len(weight)))
    outputs = max(_MAX_TRIED_WEIGHTS // (group_size * len(_CLIPS)), 1)
    for index, group in enumerate((order[::group_size] // group_size).tolist()):
        start = index * group_size
        own = slice(start, start + group_size)
        wanted = torch.addmm(exact[own], feedback[:start, own].T, errors[:start])
        slabs = [
            _best_grid(*pair, feedback[own, own], costs[own])
            for pair in zip(exact[own].split(outputs, 1), wanted.split(outputs, 1), strict=True)
        ]
        errors[own], steps[group], zeros[group] = (torch.cat(parts, dim=-1) for parts in zip(*slabs, strict=True))
        codes[own] = ((exact[own] - errors[own]) / steps[group]).round() + zeros[group]
    return QuantizedWeight(pack_nibbles(codes[order.argsort()]), zeros.to(torch.uint8), steps, group_size)


def _best_grid(exact: Tensor, wanted: Tensor, feedback: Tensor, costs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The errors, step and zero point for one group `[inputs, N]`, which is rounded under every clipping at once.

    Each output keeps the one whose errors really cost least. That finds the right clipping, and lucky roundings too.
    """
    clips, (low, high) = _CLIPS.to(exact.device)[:, None], _span(wanted.T)
    steps, zeros = _grid(low.T * clips, high.T * clips)
    lowest, highest, losses = -zeros, 15 - zeros, torch.zeros_like(steps)
    errors = exact.new_empty((len(exact), *steps.shape))
    flat = errors.flatten(1)
    for start in range(0, len(exact), _BATCH):
        batch = slice(start, start + _BATCH)
        moved = (feedback[:start, batch].T @ flat[:start]).unflatten(1, steps.shape).add_(wanted[batch, None])
        for at, target in enumerate(moved, start):
            target.view(-1).addmv_(flat[start:at].T, feedback[start:at, at])
            rounded = (target / steps).round_().clamp_(lowest, highest).mul_(steps)
            torch.sub(exact[at], rounded, out=errors[at])
            losses.addcmul_(target.sub_(rounded).square_(), costs[at])
    best = losses.argmin(0, keepdim=True)
    return errors.gather(1, best.expand(len(exact), 1, -1))[:, 0], steps.gather(0, best)[0], zeros.gather(0, best)[0]


def _span(groups: Tensor) -> tuple[Tensor, Tensor]:
    return groups.amin(-1, keepdim=True).clamp(max=0), groups.amax(-1, keepdim=True).clamp(min=0)


def _grid(low: Tensor, high: Tensor, dtype: torch.dtype = torch.float32) -> tuple[Tensor, Tensor]:
    steps = ((high - low) / 15).clamp(min=SMALLEST_SCALE).to(dtype).float()
    return steps, (-low / steps).round().clamp(0, 15)
