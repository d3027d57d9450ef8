"""Exploring with correlated noise, but only until the run has found something to learn from.

Independent noise mostly cancels out, so it never pushes one way for long enough to reach a distant
goal. Noise that is correlated over time does, but it biases the policy gradient: an action gets the
credit for what similar noise earned in nearby steps. That is harmless while nothing earns credit.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from paceline.data.sample_batch import SampleBatch
from paceline.data.spaces import ActionLayout
from paceline.engines.base import Floats

SEARCHING_EXPONENT = 1.0  # pink noise
ENOUGH_FINDS = 32  # after this many finds (see Search), a run returns to independent noise
_ROUNDING = 1e-4  # a residual below this share of the largest reward is only rounding error


@dataclass
class Search:
    """Counts a run's "finds": terminations, and rewards that an action cost does not explain."""

    updates: int = 0
    finds: float = 0.0

    @property
    def noise_exponent(self) -> float:
        """The first batch always has independent noise, so most runs never use any other kind."""
        return SEARCHING_EXPONENT if self.updates and self.finds < ENOUGH_FINDS else 0.0

    def follow(self, batch: SampleBatch, rewards: Floats, actions: ActionLayout) -> None:
        if self.finds >= ENOUGH_FINDS:
            return
        controls = batch.steps["actions"][:, len(actions.branches) :].astype(float)
        if actions.bounded:
            controls = controls.clip(-1, 1)
        endings = float(np.count_nonzero(~batch.bootstrapped))
        self.updates += 1
        self.finds += max(endings, _count_unexplained(rewards, controls))


def _count_unexplained(rewards: Floats, controls: NDArray[np.float64]) -> float:
    """Estimate how many rewards a regression on the continuous actions leaves unexplained."""
    terms = np.column_stack([np.ones(len(rewards)), controls, np.abs(controls), controls**2])
    residuals = rewards - terms @ np.linalg.lstsq(terms, rewards.astype(float))[0]
    largest = np.abs(residuals).max()
    if largest <= _ROUNDING * np.abs(rewards).max():
        return 0.0
    # If n residuals are of one size and the others are near 0, this is n.
    squares = np.square(residuals / largest)
    return float(squares.sum() ** 2 / np.square(squares).sum())
