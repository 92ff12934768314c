"""From a drafter's own confidence to the chance that the target agrees, as one request has shown it so far."""

from bisect import bisect

# Classes of the probability that the drafter gives its token, and how often such a token is right to begin with.
_EDGES = (0.15, 0.3, 0.5, 0.7, 0.9)
_PRIORS = (0.25, 0.38, 0.53, 0.68, 0.82, 0.96)
_OVERALL_PRIOR = 0.65
_PRIOR_WEIGHT = 8
_DECAY = 0.97  # at each step of the target, so that a drafter which has been given up on is tried again


class Calibration:
    def __init__(self) -> None:
        self._hits = [0.0] * len(_PRIORS)
        self._tries = [0.0] * len(_PRIORS)

    @property
    def overall(self) -> float:
        """For a token that is not drafted yet."""
        return (sum(self._hits) + _PRIOR_WEIGHT * _OVERALL_PRIOR) / (sum(self._tries) + _PRIOR_WEIGHT)

    def of(self, confidence: float) -> float:
        kind = bisect(_EDGES, confidence)
        return (self._hits[kind] + _PRIOR_WEIGHT * _PRIORS[kind]) / (self._tries[kind] + _PRIOR_WEIGHT)

    def note(self, confidence: float, is_right: bool) -> None:
        kind = bisect(_EDGES, confidence)
        self._hits[kind] += is_right
        self._tries[kind] += 1

    def age(self) -> None:
        self._hits = [count * _DECAY for count in self._hits]
        self._tries = [count * _DECAY for count in self._tries]
