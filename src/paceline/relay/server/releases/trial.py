"""A trial: whether a candidate scores higher than the released policy.

The test looks at the evidence after every score. It is testing by betting (Shafer, 2021). Each
episode's side was drawn at random, so if the side makes no difference, it is a fair bet that the
candidate's scores lie above the running mean and the released policy's below it. By Ville's
inequality, the wealth of a fair game ever reaches 1 / level with a probability of at most that
level, however often one looks. As in the method of mixtures, the wealth is spread over several
stakes, since the best stake depends on the candidate's gain, which is unknown.

Scores have no known bounds, so each score's distance from the mean is divided by the largest
distance so far. The error rate is therefore guaranteed when both sides' scores have the same
distribution. A candidate that is better except for a rare disaster may pass before its first
disaster, as it would pass any test.
"""

import heapq
import math
import random
import time
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum

import numpy as np

from paceline.wire import relay_pb2 as pb

# The chance of wrongly promoting a candidate, summed over all those tested against one release.
_ERROR_BUDGET = 0.05
_WORSE_LEVEL = 0.01  # the chance that a candidate which is no worse is judged clearly worse
_WORSE_MARGIN = 0.2  # "clearly worse" also needs a gap of this many standard deviations
_FEWEST_SCORES = 50  # a candidate is not promoted on fewer scores than this
# The first candidate may be replaced after 30 scores, or after 240 if it is in the lead.
_PATIENCE, _PATIENCE_WITH_A_LEAD = 30, 240
_STAKES = np.outer([1, -1], np.geomspace(0.9, 0.005, 8))  # row 0 bets on better, row 1 on worse
_FIRST_WEALTH = 1 / _STAKES.shape[1]
_SCALE_DECAY = 0.9  # applied at each new candidate, so that an extreme score is slowly forgotten
_MEAN_HORIZON = 200  # scores in the running mean: few enough to follow drifting traffic

_SILENCE_SECONDS = 10.0  # a client that is silent for this long no longer holds back others' scores
_SECONDS_BETWEEN_MERGES = 0.02  # a merge looks at every client, so it is not done for each report
_MOST_WAITING = 1_000_000


class Verdict(Enum):
    BETTER = "better"
    WORSE = "clearly worse"
    UNDECIDED = "not shown to be better"


@dataclass
class Moments:
    """The count, mean and summed squared deviations of one side's scores, by Welford's method."""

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

    def __init__(self, share: float, number: int = 1, scale: float = 0.0) -> None:
        """`share` is the candidate's chance of playing a scored episode. `number` counts the
        candidates against this release, from 1. `scale` is the largest distance from the mean
        that scores are known to have."""
        self.released, self.candidate, self._scale = Moments(), Moments(), scale
        self._share, self._number = share, number
        self._level = _ERROR_BUDGET / (number * (number + 1))  # all levels sum to the budget
        self._wealth, self._mean = np.full(_STAKES.shape, _FIRST_WEALTH), 0.0

    def for_next_candidate(self) -> "SequentialTest":
        return SequentialTest(self._share, self._number + 1, _SCALE_DECAY * self._scale)

    def add(self, candidate: bool, score: float) -> Verdict | None:
        """Count the next score. Returns BETTER or WORSE once the evidence is enough."""
        (self.candidate if candidate else self.released).add(score)
        count, gap = self.candidate.count + self.released.count, score - self._mean
        self._mean += gap / min(count, _MEAN_HORIZON)
        if count == 1 or not gap:
            return None
        if abs(gap) > 2 * self._scale:  # the scale was too small, so cancel the earlier winnings
            np.minimum(self._wealth, _FIRST_WEALTH, out=self._wealth)
        self._scale = max(self._scale, abs(gap))
        odds = (candidate - self._share) / max(self._share, 1 - self._share)
        self._wealth *= 1 + _STAKES * (odds * gap / self._scale)
        np.minimum(self._wealth, 1e100, out=self._wealth)
        better, worse = self._wealth.sum(axis=1).tolist()
        if better * self._level >= 1 and self.candidate.count >= _FEWEST_SCORES and self._gain > 0:
            return Verdict.BETTER
        if worse * _WORSE_LEVEL >= 1 and self._gain < -_WORSE_MARGIN * self._deviation:
            return Verdict.WORSE
        return None

    @property
    def futile(self) -> bool:
        """Whether to give up on this candidate and test a newer one. Each candidate gets more
        episodes than the one before, so that even a small gain shows in the end."""
        count = self.candidate.count
        if count < _PATIENCE * self._number or not self.released.count:
            return False
        error = self._deviation * math.sqrt(1 / count + 1 / self.released.count)
        return self._gain <= error or count >= _PATIENCE_WITH_A_LEAD * self._number

    @property
    def _gain(self) -> float:
        return self.candidate.mean - self.released.mean

    @property
    def _deviation(self) -> float:
        sides = (self.candidate, self.released)
        return math.sqrt(sum(side.squares for side in sides) / sum(side.count for side in sides))


class ScoreOrder:
    """Merges all clients' scores into the order in which their episodes began.

    In order of arrival, short episodes would come first and bias the test.
    """

    def __init__(self) -> None:
        # A heap of (start time, random tie-breaker, is_candidate, score). A coarse clock gives
        # many episodes one start time, and breaking ties by side or score would bias the test.
        self._scores: list[tuple[float, float, bool, float]] = []
        self._random = random.Random()
        # For each client: the start time up to which its scores are complete, and when it reported.
        self._clients: dict[str, tuple[float, float]] = {}
        self._merged_at = -math.inf

    def add(self, report: pb.ScoreRequest) -> Iterator[tuple[bool, float]]:
        """Yield (is_candidate, score) for each episode that began before all still open ones."""
        now, client = time.monotonic(), report.caller.client
        for score in report.scores:
            entry = (now - score.age, self._random.random(), score.candidate, score.total)
            heapq.heappush(self._scores, entry)
        # Stop just short of the oldest open episode, so that scores with its start time wait too.
        until = math.nextafter(now - report.open_age, -math.inf) if report.open_age else now
        self._clients[client] = (until, now)
        if not report.HasField("open_age"):  # the client is closing
            del self._clients[client]
        elif now - self._merged_at < _SECONDS_BETWEEN_MERGES:
            return
        self._merged_at = now
        self._clients = {c: at for c, at in self._clients.items() if now - at[1] < _SILENCE_SECONDS}
        complete = min((until for until, _ in self._clients.values()), default=math.inf)
        scores = self._scores
        while scores and (scores[0][0] <= complete or len(scores) > _MOST_WAITING):
            yield heapq.heappop(scores)[2:]

    def clear(self) -> None:
        """Drop the waiting scores for a new trial, but go on waiting for the same clients."""
        self._scores.clear()
