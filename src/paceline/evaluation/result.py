"""What `evaluate` returns."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from paceline.runs.intervals import margin


class Outcomes(NamedTuple):
    """One agent's results. It wins a game if its return is higher than every opponent's."""

    wins: int
    draws: int
    losses: int


class PlayedEpisode(NamedTuple):
    returns: dict[str, float]  # of every agent
    seats: Sequence[str]  # the agents that the player played
    length: int
    info: dict[str, float]

    def lead(self, seat: str) -> float:
        """The seat's return minus the best opponent's. In self-play, all others are opponents."""
        side = self.seats if len(self.seats) < len(self.returns) else [seat]
        return self.returns[seat] - max(self.returns[a] for a in self.returns if a not in side)


@dataclass(frozen=True)
class Evaluation:
    """The results of `evaluate`. Each list has a value for every episode.

    Attributes:
        returns: The player's return: the mean over the agents that it played.
        agent_returns: The return of every agent, opponents included.
        lengths: The number of steps: the most actions that one agent took.
        infos: Each number in the last `info`, and as `Sum/KEY` the sums of `info_sums`. An episode
            that lacks a key has nan.
        outcomes: With many agents, the `(wins, draws, losses)` of each seat that the player had.
    """

    returns: list[float]
    agent_returns: dict[str, list[float]]
    lengths: list[int]
    infos: dict[str, list[float]] = field(default_factory=dict)
    outcomes: dict[str, Outcomes] = field(default_factory=dict)

    @property
    def mean_return(self) -> float:
        """The mean of `returns`."""
        return float(np.mean(self.returns))

    @property
    def std_return(self) -> float:
        """The standard deviation of `returns`."""
        return float(np.std(self.returns))

    @property
    def confidence_interval(self) -> tuple[float, float]:
        """Student's 95% interval for the mean return. After only one episode it is infinite."""
        degrees = len(self.returns) - 1
        if not degrees:
            return -math.inf, math.inf
        reach = margin(self.std_return / math.sqrt(degrees), degrees)
        return self.mean_return - reach, self.mean_return + reach


def summarize(games: Sequence[PlayedEpisode]) -> Evaluation:
    agents, outcomes = list(games[0].returns), {}
    if len(agents) > 1:
        for seat in agents:
            if signs := [np.sign(game.lead(seat)) for game in games if seat in game.seats]:
                outcomes[seat] = Outcomes(*map(signs.count, (1, 0, -1)))
    keys = dict.fromkeys(key for game in games for key in game.info)
    return Evaluation(
        [float(np.mean([game.returns[seat] for seat in game.seats])) for game in games],
        {agent: [game.returns[agent] for game in games] for agent in agents},
        [game.length for game in games],
        {key: [game.info.get(key, math.nan) for game in games] for key in keys},
        outcomes,
    )
