"""The snapshots that a policy plays against, and its Elo rating among them."""

from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import astuple, dataclass, replace
from typing import Any

from paceline.data.weights import Weights
from paceline.runs.progress import Row

ELO = "Elo"
MOST_SNAPSHOTS, UPDATES_BETWEEN = 16, 10
FIRST_RATING = 1000.0
_K = 2.0  # the most that one game moves the rating; an update has dozens
_NEWEST_SHARE = 0.02  # of a game, in a snapshot's running score
_LEAST_WEIGHT = 0.01  # so that a beaten snapshot is still tried, and noticed if it wins again


@dataclass
class _Standing:
    rating: float  # the policy's when the snapshot was taken; it never changes
    score: float = 0.5  # lately, against the policy


class SnapshotPool:
    """A bounded pool. A snapshot's chance goes as the square of its score against the policy, as in
    prioritised fictitious self-play (Vinyals et al., 2019), and the lowest scorer makes way."""

    def __init__(self, first: dict[str, Weights], depth: int) -> None:
        self.rating = FIRST_RATING
        self._standings = {_version(first): _Standing(self.rating)}
        # Like RunState.requests: the chances in each open request, and the weights of all in them.
        self._chances = deque([self._current_chances()] * depth, maxlen=depth)
        self._weights = {_version(first): first}

    def added_to(self, weights: dict[str, Weights], request: int) -> dict[str, Weights]:
        chances = self._chances[request].items()
        return {
            name: replace(own, past_selves=tuple((self._weights[v][name], p) for v, p in chances))
            for name, own in weights.items()
        }

    def record(self, games: Iterable[tuple[int, float]], weights: dict[str, Weights]) -> Row:
        """After an update, which gave these `weights`."""
        for version, score in games:
            if standing := self._standings.get(version):
                expected = 1 / (1 + 10 ** ((standing.rating - self.rating) / 400))
                self.rating += _K * (score - expected)
                standing.score += _NEWEST_SHARE * (1 - score - standing.score)
        if not (newest := _version(weights)) % UPDATES_BETWEEN:
            if len(self._standings) == MOST_SNAPSHOTS:
                del self._standings[min(self._standings, key=lambda v: self._standings[v].score)]
            self._standings[newest], self._weights[newest] = _Standing(self.rating), weights
        self._chances.append(self._current_chances())
        self._weights = {
            v: own for v, own in self._weights.items() if any(v in c for c in self._chances)
        }
        return {ELO: self.rating}

    def describe(self) -> dict[str, Any]:
        return {
            "rating": self.rating,
            "standings": [[version, *astuple(own)] for version, own in self._standings.items()],
            "chances": [[list(pair) for pair in own.items()] for own in self._chances],
            "weights": [
                {n: own.describe() for n, own in w.items()} for w in self._weights.values()
            ],
        }

    def restore(self, saved: Mapping[str, Any]) -> None:
        self.rating = float(saved["rating"])
        self._standings = {int(version): _Standing(*own) for version, *own in saved["standings"]}
        self._chances.extend(dict(own) for own in saved["chances"])
        snapshots = ({n: Weights.rebuild(own) for n, own in w.items()} for w in saved["weights"])
        self._weights = {_version(own): own for own in snapshots}

    def _current_chances(self) -> dict[int, float]:
        weights = {v: own.score**2 + _LEAST_WEIGHT for v, own in self._standings.items()}
        return {version: weight / sum(weights.values()) for version, weight in weights.items()}


def _version(weights: Mapping[str, Weights]) -> int:
    return next(iter(weights.values())).version
