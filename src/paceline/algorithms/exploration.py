"""Noise that persists, for only as long as independent noise has found nothing to learn from.

Independent noise mostly cancels out, so it never pushes one way for long enough to reach a distant
goal. Noise that persists does, but it biases the policy gradient: an action gets the credit for
what the like noise of its neighbours earned. That is harmless while there is no credit to give.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from paceline.data.sample_batch import SampleBatch
from paceline.data.spaces import ActionLayout
from paceline.engines.base import Floats

SEARCHING_EXPONENT = 1.0
# After so many finds, a policy has learned enough to make more without the help.
ENOUGH_FINDS = 32
_ROUNDING = 1e-4  # of the largest reward; a smaller remainder is no find


@dataclass
class Search:
    """Counts a run's finds: episodes that end, and rewards that are more than a cost of acting."""

    updates: int = 0
    finds: float = 0.0

    @property
    def noise_exponent(self) -> float:
        """Independent noise has the first try, so most runs never use any other."""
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
    """About how many of the rewards are more than a sum of simple costs of each control."""
    terms = np.column_stack([np.ones(len(rewards)), controls, np.abs(controls), controls**2])
    remainders = rewards - terms @ np.linalg.lstsq(terms, rewards.astype(float))[0]
    largest = np.abs(remainders).max()
    if largest <= _ROUNDING * np.abs(rewards).max():
        return 0.0
    # If n remainders are of one size and the others are near 0, this is n.
    squares = np.square(remainders / largest)
    return float(squares.sum() ** 2 / np.square(squares).sum())
