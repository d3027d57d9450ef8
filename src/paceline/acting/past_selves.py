"""Self-play against earlier snapshots of the policy, as one actor carries it out."""

from collections.abc import Mapping
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from paceline.acting.config import ActorConfig
from paceline.acting.sampler import Sampler
from paceline.data.seeds import Stream, derive_seed, next_generator
from paceline.data.sources import Source
from paceline.data.weights import Weights
from paceline.engines.base import Floats
from paceline.engines.distributions import RandomStates
from paceline.envs import Envs


class PastSelves:
    """In a share of the games, lets a snapshot play every seat except those of one random side.

    A seat is one agent's place in a game. A side is the agents of one policy or, where all agents
    share one policy, a single agent.
    """

    def __init__(self, config: ActorConfig, envs: Envs) -> None:
        self._config, self._envs = config, envs
        bounds = [0, *accumulate(len(spec.agents) for spec in config.specs.values())]
        copies, seats = len(envs.copies), bounds[-1]
        by_policy = [slice(*span) for span in pairwise(bounds)]
        self._seats = dict(zip(config.specs, by_policy, strict=True))
        self._sides = by_policy if len(by_policy) > 1 else [slice(n, n + 1) for n in range(seats)]
        self._samplers: dict[int, dict[str, Sampler]] = {}  # by a snapshot's version, then policy
        self._games: list[tuple[int, int, float]] = []  # copy, snapshot's version, policy's score

        # These arrays describe the current game in each copy of the environment.
        seeds = [derive_seed(config.seed, Stream.PAST_SELVES, copy) for copy in envs.copies]
        self._random = np.array(seeds, np.uint64)
        self._drawn = np.zeros(copies, bool)  # whether its players have been chosen yet
        self._versions = np.zeros(copies, np.int64)  # which snapshot plays in it
        self._taken = np.zeros((copies, seats), bool)  # which seats the snapshot has
        self._returns = np.zeros((copies, seats))

    def state(self) -> dict[str, NDArray[Any]]:
        """Writable views, each [copy, ...], of the arrays that a checkpoint must hold."""
        names = ("random", "drawn", "versions", "taken", "returns")
        return {f"past selves/{name}": getattr(self, f"_{name}") for name in names}

    def load(self, weights: Mapping[str, Weights]) -> None:
        """Begin a rollout, with the snapshots that came with the `weights`."""
        self._infos_checked = dict.fromkeys(self._seats, 0)  # infos already filtered by `observe`
        pool = next(iter(weights.values())).past_selves
        self._chances = {snapshot.version: chance for snapshot, chance in pool}
        spare = [self._samplers.pop(gone) for gone in self._samplers.keys() - self._chances.keys()]
        for index, version in enumerate(self._chances):
            if version not in self._samplers:
                self._samplers[version] = spare.pop() if spare else self._config.make_samplers()
                for name, latest in weights.items():
                    self._samplers[version][name].load(latest.past_selves[index][0])

    def draw(self) -> None:
        """Before a step: choose who plays the games that begin with that step."""
        copies, chances = len(self._drawn), self._chances
        playing = [rows.acting.reshape(copies, -1).any(axis=1) for rows in self._envs.rows.values()]
        for copy in np.flatnonzero(~self._drawn & np.any(playing, axis=0)).tolist():
            random = next_generator(self._random, copy)
            self._drawn[copy], self._returns[copy] = True, 0
            self._taken[copy] = random.random() < self._config.past_selves
            self._taken[copy, self._sides[random.integers(len(self._sides))]] = False
            self._versions[copy] = random.choice(list(chances), p=list(chances.values()))

    def act(self, policy: str, random: RandomStates, rnn_state: Floats | None) -> None:
        """After `policy` has sampled all its rows: in the rows that snapshots play, replace the
        actions and the next recurrent states with those of the snapshots."""
        rows, taken = self._envs.rows[policy], self._taken[:, self._seats[policy]]
        steps, snapshot_rows = rows.steps, taken.ravel() & rows.acting
        steps.records["sources"] = np.where(snapshot_rows, Source.PAST_SELF, Source.POLICY)
        versions = np.repeat(self._versions, taken.shape[1])
        for version in np.unique(versions[snapshot_rows]).tolist():
            # If a snapshot has left the pool in mid-game, the nearest version takes its place.
            nearest = min(self._chances, key=lambda pooled: abs(pooled - version))
            chosen, before = snapshot_rows & (versions == version), steps.bytes.copy()
            next_state = self._samplers[nearest][policy].sample(steps, chosen, random, False)
            steps.bytes[~chosen] = before[~chosen]
            if rnn_state is not None and next_state is not None:
                rnn_state[chosen] = next_state[chosen]

    def observe(self) -> None:
        """After a step, and before its rewards are cleared: score the games that have ended, and
        drop any new episode infos of the seats that snapshots played."""
        for name, seats in self._seats.items():
            rows, taken = self._envs.rows[name], self._taken[:, seats].ravel()
            self._returns[:, seats] += rows.rewards.reshape(len(self._drawn), -1)
            infos, checked = rows.infos.finished, self._infos_checked[name]
            infos[checked:] = [info for info in infos[checked:] if not taken[info.row]]
            self._infos_checked[name] = len(infos)
        for copy in np.flatnonzero(self._drawn & self._envs.at_start()).tolist():
            taken, returns = self._taken[copy], self._returns[copy]
            if taken.any():
                lead = returns[~taken].mean() - returns[taken].mean()
                self._games.append((copy, int(self._versions[copy]), float(np.sign(lead) + 1) / 2))
            self._drawn[copy] = False

    def take_games(self) -> list[tuple[int, float]]:
        """The snapshot's version and the policy's score in each game since the last call. They are
        sorted by copy, so that their order does not depend on the number of actors."""
        games, self._games = sorted(self._games, key=lambda game: game[0]), []
        return [game[1:] for game in games]
