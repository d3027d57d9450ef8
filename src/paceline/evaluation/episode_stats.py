"""The returns of finished episodes: for the log, and for knowing the best policy."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from paceline.data.sample_batch import SampleBatch
from paceline.evaluation.luck import Luck
from paceline.runs.progress import Row

# A policy is judged on at least this many episodes, so that one lucky one cannot crown it.
JUDGED_EPISODES = 20


@dataclass
class EpisodeStats:
    """The latest statistics of finished episodes, and the best score so far."""

    metrics: Row = field(default_factory=dict)  # stand until more episodes finish
    # The number and sum of the returns in each of the last updates. Updates count whole: cutting
    # one could part the winner of a game from its loser.
    recent: list[tuple[int, float]] = field(default_factory=list)
    best_score: float | None = None
    luck: Luck = field(default_factory=Luck)

    def describe(self) -> dict[str, Any]:
        return {
            "figures": self.metrics,
            "recent": self.recent,
            "best_score": self.best_score,
            "luck": asdict(self.luck),
        }

    def restore(self, saved: Mapping[str, Any]) -> None:
        self.metrics, self.best_score = saved["figures"], saved["best_score"]
        singly = [(1, score) for score in saved.get("recent_returns", ())]  # up to release 0.2
        self.recent = [(count, total) for count, total in saved.get("recent", singly)]
        self.luck = Luck(**saved.get("luck", {}))

    def clear(self) -> None:
        self.metrics, self.recent, self.best_score, self.luck = {}, [], None, Luck()

    def record(self, batches: Mapping[str, SampleBatch], *, by_policy: bool) -> tuple[Row, bool]:
        """This update's columns, and whether the policy that acted is the best so far."""
        finished = {name: batch.finished_episodes() for name, batch in batches.items()}
        returns, lengths = map(np.concatenate, zip(*finished.values(), strict=True))
        for name, (own, _) in finished.items() if by_policy else ():
            column = f"AverageEpRet/{name}"
            self.metrics[column] = (
                float(own.mean()) if len(own) else self.metrics.get(column, np.nan)
            )
        if not len(returns):
            return {**self.metrics, "Episodes": 0}, False
        self.metrics |= {
            "AverageEpRet": float(returns.mean()),
            "StdEpRet": float(returns.std()),
            "MaxEpRet": float(returns.max()),
            "MinEpRet": float(returns.min()),
            "EpLen": float(lengths.mean()),
        }
        return {**self.metrics, "Episodes": len(returns)}, self._is_best(returns)

    def _is_best(self, returns: NDArray[np.float64]) -> bool:
        self.luck.record(returns)
        self.recent = [*self.recent, (len(returns), float(returns.sum()))]
        while sum(count for count, _ in self.recent[1:]) >= JUDGED_EPISODES:
            del self.recent[0]
        episodes, total = map(sum, zip(*self.recent, strict=True))
        if episodes < JUDGED_EPISODES:
            return False
        # A tie goes to the later policy. In zero-sum self-play all tie, but for rounding.
        score, tie = total / episodes, 1e-6 * self.metrics["StdEpRet"] + self.luck.margin
        if self.best_score is None or score > self.best_score:
            self.best_score = score
        return score >= self.best_score - tie
