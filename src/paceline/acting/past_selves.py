"""An actor's games against earlier snapshots of the policy."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from paceline.acting.sampler import Sampler
from paceline.data.sample_batch import SampleBatch
from paceline.data.seeds import Stream, derive_seed, next_generator
from paceline.data.weights import Weights
from paceline.engines.base import Floats
from paceline.engines.distributions import RandomStates
from paceline.envs import Envs

_PAST = -1  # the version of a snapshot's step, until its trajectory is dropped


class PastSelves:
    """Gives a `share` of games to a snapshot, on all seats but those of one side, drawn at random.

    A side is the agents of one policy or, where all share one, a single agent.
    """

    def __init__(
        self,
        envs: Envs,
        make_samplers: Callable[[], dict[str, Sampler]],
        policies: Mapping[str, int],
        share: float,
        seed: int,
    ) -> None:
        """`policies` has the number of each one's agents."""
        self._envs, self._make_samplers, self._share = envs, make_samplers, share
        stops, count = np.cumsum(list(policies.values())), len(envs.copies)
        self._seats = {
            n: slice(stop - own, stop)
            for (n, own), stop in zip(policies.items(), stops, strict=True)
        }
        agents = [slice(seat, seat + 1) for seat in range(stops[-1])]
        self._sides = list(self._seats.values()) if len(policies) > 1 else agents
        self._samplers: dict[int, dict[str, Sampler]] = {}
        self._games: list[tuple[int, int, float]] = []  # each with its copy first
        # Of each copy's game. Zeros stand for one that is not yet drawn.
        self._random = np.array(
            [derive_seed(seed, Stream.PAST_SELVES, n) for n in envs.copies], np.uint64
        )
        self._drawn, self._versions = np.zeros(count, bool), np.zeros(count, np.int64)
        self._taken, self._returns = (
            np.zeros((count, stops[-1]), bool),
            np.zeros((count, stops[-1])),
        )

    def state(self) -> dict[str, NDArray[Any]]:
        """Views by copy, for checkpoints."""
        names = ("random", "drawn", "versions", "taken", "returns")
        return {f"past selves/{name}": getattr(self, f"_{name}") for name in names}

    def load(self, weights: Mapping[str, Weights]) -> None:
        """Begin a rollout."""
        self._kept = dict.fromkeys(self._seats, 0)  # how many of its infos have been looked at
        self._chances = {
            own.version: chance for own, chance in next(iter(weights.values())).past_selves
        }
        spare = [self._samplers.pop(gone) for gone in self._samplers.keys() - self._chances.keys()]
        for index, version in enumerate(self._chances):
            if version not in self._samplers:
                self._samplers[version] = spare.pop() if spare else self._make_samplers()
                for name, own in weights.items():
                    self._samplers[version][name].load(own.past_selves[index][0])

    def draw(self) -> None:
        """Before a step: choose who plays the games that begin with it."""
        copies = len(self._drawn)
        playing = [rows.acting.reshape(copies, -1).any(axis=1) for rows in self._envs.rows.values()]
        for copy in np.flatnonzero(~self._drawn & np.any(playing, axis=0)).tolist():
            random = next_generator(self._random, copy)
            self._drawn[copy], self._returns[copy] = True, 0
            self._taken[copy] = random.random() < self._share
            self._taken[copy, self._sides[random.integers(len(self._sides))]] = False
            self._versions[copy] = random.choice(
                list(self._chances), p=list(self._chances.values())
            )

    def act(self, policy: str, random: RandomStates, rnn_state: Floats | None) -> None:
        """After the policy has sampled: replace the actions, and the next state, of their rows."""
        rows, taken = self._envs.rows[policy], self._taken[:, self._seats[policy]]
        steps, theirs = rows.steps, taken.ravel() & rows.acting
        versions = np.repeat(self._versions, taken.shape[1])
        for version in np.unique(versions[theirs]).tolist():
            # One that has left the pool in mid-game is stood in for by the nearest.
            nearest = min(self._chances, key=lambda own: abs(own - version))
            chosen, before = theirs & (versions == version), steps.bytes.copy()
            following = self._samplers[nearest][policy].sample(steps, chosen, random, False)
            steps.records["versions"] = _PAST
            steps.bytes[~chosen] = before[~chosen]
            if rnn_state is not None and following is not None:
                rnn_state[chosen] = following[chosen]

    def observe(self) -> None:
        """After a step, before its rewards are cleared: score the games that it ended, and drop
        the snapshots' infos."""
        for name, seats in self._seats.items():
            rows = self._envs.rows[name]
            self._returns[:, seats] += rows.rewards.reshape(len(self._drawn), -1)
            theirs, infos, kept = (
                self._taken[:, seats].ravel(),
                rows.infos.finished,
                self._kept[name],
            )
            infos[kept:] = [info for info in infos[kept:] if not theirs[info.row]]
            self._kept[name] = len(infos)
        for copy in np.flatnonzero(self._drawn & self._envs.at_start()).tolist():
            taken, returns = self._taken[copy], self._returns[copy]
            if taken.any():
                lead = returns[~taken].mean() - returns[taken].mean()
                self._games.append((copy, int(self._versions[copy]), float(np.sign(lead) + 1) / 2))
            self._drawn[copy] = False

    def take_games(self) -> list[tuple[int, float]]:
        """By copy, so that their order does not depend on how actors share the copies."""
        games, self._games = sorted(self._games, key=lambda game: game[0]), []
        return [game[1:] for game in games]


def without_past_selves(batch: SampleBatch) -> SampleBatch:
    return batch.select(np.flatnonzero(batch.steps["versions"][batch.stops - 1] != _PAST))
