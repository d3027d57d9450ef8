"""The returns of finished episodes: for the log, and for knowing the best policy."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from paceline.runs.progress import Row

# A policy is judged on at least this many episodes, so that one lucky one cannot crown it.
JUDGED_EPISODES = 20


class Lesson(NamedTuple):
    """What one policy's update leaves to report."""

    steps: int
    figures: Row
    # One entry for each episode that finished.
    episode_returns: NDArray[np.float64]
    episode_lengths: NDArray[np.int64]


@dataclass
class Scoreboard:
    figures: Row = field(default_factory=dict)  # stand until more episodes finish
    recent_returns: list[float] = field(default_factory=list)
    best_score: float | None = None

    def record(self, lessons: dict[str, Lesson], *, by_policy: bool) -> tuple[Row, bool]:
        """This update's columns, and whether the policy that acted is the best so far."""
        returns = np.concatenate([s.episode_returns for s in lessons.values()])
        if by_policy:
            for name, own in lessons.items():
                column = f"AverageEpRet/{name}"
                self.figures.setdefault(column, np.nan)
                if len(own.episode_returns):
                    self.figures[column] = float(own.episode_returns.mean())
        if not len(returns):
            return {**self.figures, "Episodes": 0}, False
        self.figures |= {
            "AverageEpRet": float(returns.mean()),
            "StdEpRet": float(returns.std()),
            "MaxEpRet": float(returns.max()),
            "MinEpRet": float(returns.min()),
            "EpLen": float(np.concatenate([s.episode_lengths for s in lessons.values()]).mean()),
        }
        judged = (self.recent_returns + returns.tolist())[-max(JUDGED_EPISODES, len(returns)) :]
        self.recent_returns = judged[-JUDGED_EPISODES:]
        score = sum(judged) / len(judged)
        is_best = len(judged) >= JUDGED_EPISODES and (
            self.best_score is None or score >= self.best_score
        )
        if is_best:
            self.best_score = score
        return {**self.figures, "Episodes": len(returns)}, is_best
