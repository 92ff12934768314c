"""What the inputs of a layer say about the cost of an error in each of its weights."""

import os
from collections.abc import Sequence

import torch
from torch import Tensor

E = lambda n, d: float(os.environ.get(n, d))


class Covariance:
    """A weight error `e` costs `e @ H @ e`, where `H` is the inputs' second moment.

    Inputs are rounded in `order`, group after group and the strongest first. Each error is passed on to later ones.
    """

    def __init__(
        self,
        rows: Sequence[Tensor],
        exact_rows: Sequence[Tensor] | None,
        width: int,
        group_size: int,
        device: torch.device,
    ) -> None:
        """`rows` are the inputs after the quantised layers before, and `exact_rows` the same in the float model."""
        moment = torch.zeros((width, width), device=device)
        self._drift = None if exact_rows is None else torch.zeros_like(moment)
        for index, stored in enumerate(rows):
            x = stored.to(device, torch.float32)
            energy = x.square().sum(1, keepdim=True)
            weighted = x * (E("CAP", 1e9) * energy.median() / energy.clamp(min=1e-30)).clamp(max=1)
            moment.addmm_(x.T, weighted)
            if self._drift is not None and exact_rows is not None:
                self._drift.addmm_((exact_rows[index].to(device, torch.float32) - x).T, weighted)
        if not bool(moment.isfinite().all()):
            raise FloatingPointError("its inputs are not finite")

        # The fewer rows there are for each input, the more of the correlations are chance.
        power = moment.diagonal().clone()
        floor = 0.01 * power.median() + 1e-6 * power.mean() + 1e-20
        doubt = E("D0", 0.01) + E("D1", 0.5) * width / max(sum(map(len, rows)), 1)
        moment.diagonal().add_(doubt * power + floor)
        ranked = power.view(-1, group_size).sort(descending=True, stable=True)
        groups = ranked.values.sum(1).argsort(descending=True, stable=True)
        self.order = (ranked.indices[groups] + groups[:, None] * group_size).flatten()
        self._size = moment.diagonal().sqrt()
        unit = moment.div_(self._size).div_(self._size[:, None])
        backwards = self.order.flip(0)
        lower = torch.linalg.cholesky(unit[backwards][:, backwards])
        self._upper = lower.flip(0, 1).mul_(self._size[self.order, None])  # `H`, in order, is this times its transpose

    @property
    def costs(self) -> Tensor:
        """What a squared error in each input's weight costs, once the later weights have made up for what they can."""
        return self._upper.diagonal().square()[self.order.argsort()]

    @property
    def feedback(self) -> Tensor:
        """`[K, K]`, in order: an error in a weight moves the best value of each later one by this much of it."""
        return self._upper / self._upper.diagonal()

    def corrected(self, weight: Tensor) -> Tensor:
        """The weight that comes closest to the float model's outputs from the inputs that the layer will really get."""
        if self._drift is None:
            return weight
        pull = (weight @ self._drift)[:, self.order]
        half = torch.linalg.solve_triangular(self._upper.T, pull, upper=False, left=False)
        step = torch.linalg.solve_triangular(self._upper, half, upper=True, left=False)
        return weight + E("ASYM", 0.5) * step[:, self.order.argsort()]
