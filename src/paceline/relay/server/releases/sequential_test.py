"""Whether a candidate scores higher than the released policy, looked at after every score.

This is testing by betting (Shafer, 2021). Each score's side was drawn at random, so if the side
makes no difference, a bet that the candidate's scores lie above the running mean, and the others
below it, is fair. By Ville's inequality, the wealth of a fair game ever reaches 1 / level with a
probability of at most that level, however often one looks. As in the method of mixtures, the
wealth is spread over several stakes, since the best depends on a gain that we do not know.

Scores have no known bounds, so each counts by its distance from the mean, as a share of the
largest so far. The level is therefore exact where both sides' scores are alike. A candidate that
is better but for a rare disaster may pass before its first, as it would any test.
"""

import math
from dataclasses import dataclass
from enum import Enum

import numpy as np

# The chance that any of the candidates against one release is promoted without being better.
ERROR_BUDGET = 0.05
# The chance that learning is taken back for a candidate that is no worse. To be worth that, it
# must also be worse by so many standard deviations of the scores.
WORSE_LEVEL, WORSE_MARGIN = 0.01, 0.2
FEWEST_SCORES = 50  # of a candidate that is promoted
_PATIENCE, _PATIENCE_WITH_A_LEADER = 30, 240  # scores of the first candidate
_STAKES = np.outer([1, -1], np.geomspace(0.9, 0.005, 8))  # on better, and on worse
_FIRST_WEALTH = 1 / _STAKES.shape[1]
_REACH_KEPT = 0.9  # from one candidate to the next: a disaster is remembered, but not for ever
_MEAN_HORIZON = 200  # scores; short enough to follow drifting traffic


class Verdict(Enum):
    BETTER = "better"
    WORSE = "clearly worse"
    UNDECIDED = "not shown to be better"


@dataclass
class Moments:
    """Of one side's scores, by Welford's method."""

    count: int = 0
    mean: float = 0.0
    squares: float = 0.0

    def add(self, score: float) -> None:
        self.count += 1
        gap = score - self.mean
        self.mean += gap / self.count
        self.squares += gap * (score - self.mean)


class SequentialTest:
    """The test of one candidate against the released policy."""

    def __init__(self, share: float, number: int = 1, reach: float = 0.0) -> None:
        """Test candidate `number`, from 1, whose chance of playing a scored episode is `share`.

        Scores are known to lie as far as `reach` from their mean.
        """
        self.released, self.candidate, self._reach = Moments(), Moments(), reach
        self._share, self._number = share, number
        self._level = ERROR_BUDGET / (number * (number + 1))  # these add up to the budget
        self._wealth, self._mean = np.full(_STAKES.shape, _FIRST_WEALTH), 0.0

    def following(self) -> "SequentialTest":
        """For the next candidate against the same release."""
        return SequentialTest(self._share, self._number + 1, _REACH_KEPT * self._reach)

    def add(self, candidate: bool, score: float) -> Verdict | None:
        """Count the next score. Says so if it is now BETTER or WORSE."""
        (self.candidate if candidate else self.released).add(score)
        count, gap = self.candidate.count + self.released.count, score - self._mean
        self._mean += gap / min(count, _MEAN_HORIZON)
        if count == 1 or not gap:
            return None
        if abs(gap) > 2 * self._reach:  # what was won so far, was won on too small a scale
            np.minimum(self._wealth, _FIRST_WEALTH, out=self._wealth)
        self._reach = max(self._reach, abs(gap))
        odds = (candidate - self._share) / max(self._share, 1 - self._share)
        self._wealth *= 1 + _STAKES * (odds * gap / self._reach)
        np.minimum(self._wealth, 1e100, out=self._wealth)
        better, worse = self._wealth.sum(axis=1).tolist()
        if better * self._level >= 1 and self.candidate.count >= FEWEST_SCORES and self._gain > 0:
            return Verdict.BETTER
        if worse * WORSE_LEVEL >= 1 and self._gain < -WORSE_MARGIN * self._deviation:
            return Verdict.WORSE
        return None

    @property
    def futile(self) -> bool:
        """Whether a newer candidate is the better use of the traffic. Each gets longer than the
        last, so that a small gain shows in the end."""
        count = self.candidate.count
        if count < _PATIENCE * self._number or not self.released.count:
            return False
        error = self._deviation * math.sqrt(1 / count + 1 / self.released.count)
        return self._gain <= error or count >= _PATIENCE_WITH_A_LEADER * self._number

    @property
    def _gain(self) -> float:
        return self.candidate.mean - self.released.mean

    @property
    def _deviation(self) -> float:
        sides = (self.candidate, self.released)
        return math.sqrt(sum(s.squares for s in sides) / sum(s.count for s in sides))
