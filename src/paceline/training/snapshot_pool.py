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
_K = 2.0  # Elo's K: the most that one game moves the rating. An update has dozens of games.
_NEWEST_SHARE = 0.02  # the weight of the newest game in a snapshot's running score
_LEAST_ODDS = 0.01  # so that a beaten snapshot is still tried, and noticed if it wins again


@dataclass
class _Standing:
    rating: float  # the policy's Elo rating when the snapshot was taken
    score: float = 0.5  # the snapshot's running share of wins against the policy


class SnapshotPool:
    """Past versions of a policy, as opponents for prioritised fictitious self-play (Vinyals et
    al., 2019). The chance of meeting a snapshot is proportional to the square of its score against
    the policy. When the pool is full, the snapshot with the lowest score is dropped."""

    def __init__(self, first: dict[str, Weights], depth: int) -> None:
        self.rating = FIRST_RATING
        self._standings = {_version(first): _Standing(self.rating)}
        # For each open request for a rollout, oldest first: each snapshot's chance, by version.
        self._chances = deque([self._current_chances()] * depth, maxlen=depth)
        self._weights = {_version(first): first}

    def added_to(self, weights: dict[str, Weights], request: int) -> dict[str, Weights]:
        """Attach the snapshots, with their chances, to the weights of an open request."""
        chances = self._chances[request].items()
        return {
            name: replace(live, past_selves=tuple((self._weights[v][name], p) for v, p in chances))
            for name, live in weights.items()
        }

    def record(self, games: Iterable[tuple[int, float]], weights: dict[str, Weights]) -> Row:
        """Rate `games`, each (snapshot version, policy's score). `weights` are the updated ones."""
        for version, score in games:
            if standing := self._standings.get(version):
                expected = 1 / (1 + 10 ** ((standing.rating - self.rating) / 400))
                self.rating += _K * (score - expected)
                standing.score += _NEWEST_SHARE * (1 - score - standing.score)
        newest = _version(weights)
        if newest % UPDATES_BETWEEN == 0:
            if len(self._standings) == MOST_SNAPSHOTS:
                del self._standings[min(self._standings, key=lambda v: self._standings[v].score)]
            self._standings[newest], self._weights[newest] = _Standing(self.rating), weights
        self._chances.append(self._current_chances())
        in_use = set[int]().union(*self._chances)
        self._weights = {v: snapshot for v, snapshot in self._weights.items() if v in in_use}
        return {ELO: self.rating}

    def describe(self) -> dict[str, Any]:
        return {
            "rating": self.rating,
            "standings": [[v, *astuple(standing)] for v, standing in self._standings.items()],
            "chances": [list(map(list, chances.items())) for chances in self._chances],
            "weights": [describe_weights(snapshot) for snapshot in self._weights.values()],
        }

    def restore(self, saved: Mapping[str, Any]) -> None:
        self.rating = float(saved["rating"])
        self._standings = {int(v): _Standing(*fields) for v, *fields in saved["standings"]}
        self._chances.extend(map(dict, saved["chances"]))
        snapshots = map(rebuild_weights, saved["weights"])
        self._weights = {_version(snapshot): snapshot for snapshot in snapshots}

    def _current_chances(self) -> dict[int, float]:
        odds = {v: standing.score**2 + _LEAST_ODDS for v, standing in self._standings.items()}
        return {version: odds[version] / sum(odds.values()) for version in odds}


def describe_weights(by_policy: Mapping[str, Weights]) -> dict[str, Any]:
    return {name: weights.describe() for name, weights in by_policy.items()}


def rebuild_weights(description: Mapping[str, Any]) -> dict[str, Weights]:
    return {name: Weights.rebuild(entry) for name, entry in description.items()}


def _version(weights: Mapping[str, Weights]) -> int:
    return next(iter(weights.values())).version
