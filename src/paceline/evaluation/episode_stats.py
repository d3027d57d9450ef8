"""Statistics of the episodes that end in training, for the history and to find the best policy."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from paceline.data.experience import EpisodeInfo
from paceline.data.sample_batch import SampleBatch
from paceline.runs.progress import Row

# A policy is judged on at least this many episodes, so that one lucky episode cannot make it best.
JUDGED_EPISODES = 20
MOST_INFO_COLUMNS = 64
_SAMPLE = 20  # the fewest episodes from which the usual range of returns is estimated
_RARE = 10  # a return is an outlier if it lies this many times `usual_range` from the median
_STANDARD_ERRORS = 4  # a wide margin, because the best of many scores is also the luckiest


@dataclass
class Luck:
    """Estimates how much of a mean return may be luck, in a task with rare, large losses or gains.

    A batch of episodes that happens to miss a rare loss has the highest mean, and its low variance
    hides the risk. So the largest outliers of the whole run are remembered.
    """

    latest: list[float] = field(default_factory=list)  # the last few returns
    usual_range: float = 0.0  # the widest range so far of the middle 80% of returns
    # The run's two furthest outliers, each as [distance from the median, standard error of mean].
    outliers: list[list[float]] = field(default_factory=list)

    def record(self, returns: NDArray[np.float64]) -> None:
        """Take in the returns of the episodes that ended in one update."""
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
        """The difference between two mean returns that luck could explain. It rests on the second
        furthest outlier, so that a single freak episode does not count."""
        if len(self.outliers) < 2:
            return 0.0
        distance, standard_error = self.outliers[0]
        return _STANDARD_ERRORS * standard_error if distance > _RARE * self.usual_range else 0.0


@dataclass
class EpisodeStats:
    """The latest statistics of finished episodes, and the best score so far."""

    figures: Row = field(default_factory=dict)  # logged again in each row until more episodes end
    # The count and the sum of the returns in each recent update. An update is never split, because
    # that could count the winner of a game without its loser.
    recent: list[tuple[int, float]] = field(default_factory=list)
    best_score: float | None = None
    luck: Luck = field(default_factory=Luck)

    def describe(self) -> dict[str, Any]:
        return asdict(self)

    def restore(self, saved: Mapping[str, Any]) -> None:
        self.figures, self.best_score = saved["figures"], saved["best_score"]
        # Older checkpoints list single returns, and have no `luck`.
        singly = [(1, score) for score in saved.get("recent_returns", ())]
        self.recent = [(count, total) for count, total in saved.get("recent", singly)]
        self.luck = Luck(**saved.get("luck", {}))

    def clear(self) -> None:
        self.figures, self.recent, self.best_score, self.luck = {}, [], None, Luck()

    def record(self, batches: Mapping[str, SampleBatch], *, by_policy: bool) -> tuple[Row, bool]:
        """This update's columns, and whether the policy that acted is the best so far."""
        finished = {name: batch.finished_episodes() for name, batch in batches.items()}
        returns, lengths = map(np.concatenate, zip(*finished.values(), strict=True))
        if by_policy:
            for name, (policy_returns, _) in finished.items():
                self.figures.setdefault(f"AverageEpRet/{name}", math.nan)
                if len(policy_returns):
                    self.figures[f"AverageEpRet/{name}"] = float(policy_returns.mean())
        if not len(returns):
            return {**self.figures, "Episodes": 0}, False
        self.figures |= {
            "AverageEpRet": float(returns.mean()),
            "StdEpRet": float(returns.std()),
            "MaxEpRet": float(returns.max()),
            "MinEpRet": float(returns.min()),
            "EpLen": float(lengths.mean()),
        }
        return {**self.figures, "Episodes": len(returns)}, self._is_best(returns)

    def _is_best(self, returns: NDArray[np.float64]) -> bool:
        self.luck.record(returns)
        self.recent = [*self.recent, (len(returns), float(returns.sum()))]
        while sum(count for count, _ in self.recent[1:]) >= JUDGED_EPISODES:
            del self.recent[0]
        episodes, total = map(sum, zip(*self.recent, strict=True))
        if episodes < JUDGED_EPISODES:
            return False
        # A tie goes to the later policy. In zero-sum self-play, only rounding separates scores.
        score, tie = total / episodes, 1e-6 * self.figures["StdEpRet"] + self.luck.margin
        if self.best_score is None or score > self.best_score:
            self.best_score = score
        return score >= self.best_score - tie


class InfoStats:
    """The columns Info/KEY and Sum/KEY: means over the finished episodes that report the key."""

    def __init__(self, sum_keys: Iterable[str]) -> None:
        self._columns = {f"Sum/{key}": math.nan for key in sum_keys}
        self._warned = False

    def describe(self) -> list[tuple[str, float]]:
        return list(self._columns.items())

    def restore(self, saved: Any) -> None:
        self._columns = dict(saved)

    def record(
        self, infos: Iterable[EpisodeInfo], finished: bool, warn: Callable[[str], None]
    ) -> Row:
        samples = defaultdict[str, list[float]](list)
        for info in infos:
            for prefix, values in (("Sum", info.sums), ("Info", info.last)):
                for key, value in values.items():
                    samples[f"{prefix}/{key}"].append(value)
        if finished:  # if no episode has ended, the previous row's values are repeated
            self._columns = dict.fromkeys(self._columns, math.nan)
        room = MOST_INFO_COLUMNS - sum(name.startswith("Info/") for name in self._columns)
        for name in sorted(samples):  # sorted, so that the actors' timing cannot matter
            if name.startswith("Info/") and name not in self._columns:
                room -= 1
            if room >= 0 or name in self._columns or name.startswith("Sum/"):
                self._columns[name] = math.fsum(samples[name]) / len(samples[name])
            elif not self._warned:
                self._warned = True
                warn(
                    f"Only the first {MOST_INFO_COLUMNS} keys of info become columns, so {name!r} "
                    "and any later ones are not logged. Take what you do not need out of info."
                )
        return dict(self._columns)
