"""How much of a mean return may be luck, in a task with rare, large losses or gains."""

import math
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

_SAMPLE = 20  # the fewest episodes that show what is usual
_RARE = 10  # times the usual range
_STANDARD_ERRORS = 4  # the best of many blocks of episodes is the luckiest too


@dataclass
class Luck:
    """Episodes that happen to miss a rare loss score best of all, and their own spread hides why.

    So the size of such events is remembered from the whole run.
    """

    latest: list[float] = field(default_factory=list)  # the last few returns
    usual_range: float = 0.0  # the widest yet, of the middle 80% of returns
    # For the two updates with the furthest outliers: its distance, and the mean's standard error.
    outliers: list[list[float]] = field(default_factory=list)

    def record(self, returns: NDArray[np.float64]) -> None:
        """The episodes that ended in one update."""
        sample = np.append(self.latest, returns)[-max(_SAMPLE, len(returns)) :]
        self.latest = sample[-_SAMPLE:].tolist()
        if (count := len(sample)) < _SAMPLE:
            return
        low, median, high = np.sort(sample)[[count // 10, count // 2, -1 - count // 10]].tolist()
        self.usual_range = max(self.usual_range, high - low)
        distance = float(np.abs(returns - median).max())
        if distance > _RARE * self.usual_range:
            outlier = [distance, float(sample.std()) / math.sqrt(count)]
            self.outliers = sorted([*self.outliers, outlier])[-2:]

    @property
    def margin(self) -> float:
        """Two scores this close may differ by luck alone. One freak in a run does not count."""
        if len(self.outliers) < 2:
            return 0.0
        distance, standard_error = self.outliers[0]
        return _STANDARD_ERRORS * standard_error if distance > _RARE * self.usual_range else 0.0
