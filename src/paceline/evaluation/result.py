"""What `evaluate` returns."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from paceline.runs.intervals import margin


class Outcomes(NamedTuple):
    """How one seat's games ended: by its return, against the best of the other side's."""

    wins: int
    draws: int
    losses: int


class PlayedEpisode(NamedTuple):
    """One episode of an evaluation."""

    returns: dict[str, float]  # of every agent
    seats: Sequence[str]  # the agents that the player played
    length: int
    info: dict[str, float]

    def lead(self, seat: str) -> float:
        """Where the player had every seat, the other side is all the rest."""
        ours = self.seats if len(self.seats) < len(self.returns) else [seat]
        return self.returns[seat] - max(own for a, own in self.returns.items() if a not in ours)


@dataclass(frozen=True)
class Evaluation:
    """The results of some whole episodes: for the most part, a value for each."""

    returns: list[float]  # of each episode: the mean over the agents that the player played
    agent_returns: dict[str, list[float]]  # of each episode, for every agent, opponents too
    lengths: list[int]  # of each episode: the most actions that one agent took
    # Of each episode: the numbers in its last info, and as Sum/KEY those of `info_sums`.
    infos: dict[str, list[float]] = field(default_factory=dict)
    # Of many agents: the wins, draws and losses of each seat that the player had.
    outcomes: dict[str, Outcomes] = field(default_factory=dict)

    @property
    def mean_return(self) -> float:
        """The mean of `returns`."""
        return float(np.mean(self.returns))

    @property
    def std_return(self) -> float:
        """Their standard deviation."""
        return float(np.std(self.returns))

    @property
    def confidence_interval(self) -> tuple[float, float]:
        """Student's 95% interval for the mean return. One episode says nothing of it."""
        if not (degrees := len(self.returns) - 1):
            return -math.inf, math.inf
        reach = margin(self.std_return / math.sqrt(degrees), degrees)
        return self.mean_return - reach, self.mean_return + reach


def summarize(episodes: Sequence[PlayedEpisode]) -> Evaluation:
    agents, outcomes = list(episodes[0].returns), {}
    for seat in agents if len(agents) > 1 else ():
        if signs := [np.sign(own.lead(seat)) for own in episodes if seat in own.seats]:
            outcomes[seat] = Outcomes(*map(signs.count, (1, 0, -1)))
    keys = dict.fromkeys(key for own in episodes for key in own.info)
    return Evaluation(
        [float(np.mean([own.returns[seat] for seat in own.seats])) for own in episodes],
        {agent: [own.returns[agent] for own in episodes] for agent in agents},
        [own.length for own in episodes],
        {key: [own.info.get(key, math.nan) for own in episodes] for key in keys},
        outcomes,
    )
