"""What the inputs of a layer say about the cost of an error in each of its weights."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

_BAND = 256  # rows of the symmetric matrix at a time
_MAX_ENERGY = 4.0  # of a token, against the median; the few with huge activations would otherwise decide all
_DOUBT, _DOUBT_PER_INPUT = 0.01, 0.5  # the second is divided by the number of rows
# What earlier layers got wrong is mostly noise, so a layer makes up only for the part that strong directions explain.
_INPUT_RIDGE, _OUTPUT_RIDGE = 0.2, 1.0


class Aim(NamedTuple):
    """For each window, the layer's inputs in the float model, or else what its outputs lack to restore the block's."""

    rows: Sequence[Tensor]
    is_lack: bool


class Hessian:
    """A weight error `e` costs `e @ H @ e`, where the Hessian `H` is the inputs' second moment.

    Inputs are rounded in `order`, group after group and the strongest first. Each error is passed on to later ones.
    `corrected` is the weight that comes closest to the aim from the inputs that the layer will really get.
    """

    def __init__(self, weight: Tensor, rows: Sequence[Tensor], aim: Aim | None, group_size: int) -> None:
        """`rows` are the inputs after the quantised layers before."""
        hessian, pull = _products(weight, rows, aim)
        # The fewer rows there are for each input, the more of the correlations are chance.
        power = hessian.diagonal().clone()
        floor = 0.01 * power.median() + 1e-6 * power.mean() + 1e-20
        doubt = _DOUBT + _DOUBT_PER_INPUT * len(power) / max(sum(map(len, rows)), 1)
        hessian.diagonal().add_(doubt * power + floor)
        size = hessian.diagonal().sqrt()
        unit = hessian.div_(size).div_(size[:, None])

        self.corrected = weight
        if aim is not None:
            unit.diagonal().fill_(1 + (_OUTPUT_RIDGE if aim.is_lack else _INPUT_RIDGE))
            self.corrected = weight + torch.cholesky_solve((pull / size).T, torch.linalg.cholesky(unit)).T / size
            unit.diagonal().fill_(1)

        ranked = power.view(-1, group_size).sort(descending=True, stable=True)
        groups = ranked.values.sum(1).argsort(descending=True, stable=True)
        self.order = (ranked.indices[groups] + groups[:, None] * group_size).flatten()
        backwards = self.order.flip(0)
        lower = torch.linalg.cholesky(unit[backwards][:, backwards])
        self._upper = lower.flip(0, 1).mul_(size[self.order, None])  # `H`, in order, is this times its transpose

    @property
    def costs(self) -> Tensor:
        """What a squared error in each input's weight costs, once the later weights have made up for what they can."""
        return self._upper.diagonal().square()[self.order.argsort()]

    @property
    def feedback(self) -> Tensor:
        """`[K, K]`, in order: an error in a weight moves the best value of each later one by this much of it."""
        return self._upper / self._upper.diagonal()


def _products(weight: Tensor, rows: Sequence[Tensor], aim: Aim | None) -> tuple[Tensor, Tensor]:
    """The inputs' products with themselves, and with what the outputs lack."""
    width = weight.shape[1]
    hessian = weight.new_zeros((width, width))
    cross = weight.new_zeros((len(weight) if aim is None or aim.is_lack else width, width))
    for index, stored in enumerate(rows):
        x = stored.to(weight)
        weighted = x * _damping(x)
        for start in range(0, width, _BAND):
            stop = start + _BAND
            hessian[start:stop, :stop].addmm_(x.T[start:stop], weighted[:, :stop])
        if aim is not None:
            given = aim.rows[index].to(weight)
            lack = given if aim.is_lack else given - x  # a first token's can have 10,000 times the usual energy
            cross.addmm_((lack * _damping(lack).sqrt()).T, weighted)
    if not bool(hessian.isfinite().all() & cross.isfinite().all()):
        raise FloatingPointError("its inputs are not finite")
    hessian.tril_().add_(hessian.tril(-1).T)
    return hessian, cross if aim is None or aim.is_lack else weight @ cross


def _damping(rows: Tensor) -> Tensor:
    """For each token, the factor on its energy that brings it down to the limit."""
    energy = rows.square().sum(1, keepdim=True)
    return (_MAX_ENERGY * energy.median() / energy.clamp(min=1e-30)).clamp(max=1)
