"""What `evaluate` returns."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import NamedTuple

import numpy as np

from paceline.evaluation.display import counted, estimate, histogram, number, summary_html
from paceline.evaluation.kept_steps import KeptStep, Table, as_table
from paceline.runs.intervals import mean_interval, verdict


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
    opening: int  # a checksum of the first observations
    steps: list[KeptStep] | None

    @property
    def player_return(self) -> float:
        if len(self.seats) == 1:  # NumPy's mean takes as long as a short compiled episode
            return self.returns[self.seats[0]]
        return float(np.mean([self.returns[seat] for seat in self.seats]))

    def lead(self, seat: str) -> float:
        """The seat's return minus the best opponent's. In self-play, all others are opponents."""
        side = self.seats if len(self.seats) < len(self.returns) else [seat]
        return self.returns[seat] - max(self.returns[a] for a in self.returns if a not in side)


@dataclass(frozen=True, repr=False)
class Evaluation:
    """The results of `evaluate`. Each list has a value for every episode.

    Attributes:
        returns: The player's return: the mean over the agents that it played.
        agent_returns: The return of every agent, opponents included.
        lengths: The number of steps: the most actions that one agent took.
        infos: Each number in the last `info`, and as `Sum/KEY` the sums of `info_sums`. An episode
            that lacks a key has nan.
        outcomes: With many agents, the `(wins, draws, losses)` of each seat that the player had.
        scenarios: The index of the episode's scenario, which is 0 if there were none.
        baseline: The baseline's own Evaluation on the same episodes, if there was a baseline.
        steps: With `keep_steps`, a table with a row for each step: a dict from column to array,
            which `pandas.DataFrame` takes. docs/evaluation.md lists the columns.
    """

    returns: list[float]
    agent_returns: dict[str, list[float]]
    lengths: list[int]
    infos: dict[str, list[float]] = field(default_factory=dict)
    outcomes: dict[str, Outcomes] = field(default_factory=dict)
    scenarios: list[int] = field(default_factory=list)
    baseline: "Evaluation | None" = None
    steps: Table | None = field(default=None, compare=False)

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
        """Student's 95% interval for the mean return: over the episodes, or with several scenarios
        over their means. One episode gives no interval, so it is then (-inf, inf)."""
        return mean_interval(self._independent(self.returns))

    @property
    def scenario_returns(self) -> list[float]:
        """The mean return in each scenario."""
        return self._scenario_means(self.returns)

    @property
    def gains(self) -> list[float] | None:
        """The return minus the baseline's, in each episode. None without a baseline."""
        if self.baseline is None:
            return None
        return [a - b for a, b in zip(self.returns, self.baseline.returns, strict=True)]

    @property
    def gain(self) -> float | None:
        """The mean of `gains`, which is positive if the player beat the baseline."""
        return None if (gains := self.gains) is None else float(np.mean(gains))

    @property
    def gain_interval(self) -> tuple[float, float] | None:
        """The 95% interval of `gain`, which is made in the same way as `confidence_interval`."""
        return None if (gains := self.gains) is None else mean_interval(self._independent(gains))

    def __str__(self) -> str:
        played = counted(len(self.returns), "episode")
        if any(self.scenarios):
            played += f" in {len(self.scenario_returns):,} scenarios"
        gain, interval = self.gain, self.gain_interval
        if self.baseline is None or gain is None or interval is None:
            return f"mean return {estimate(self.mean_return, self.confidence_interval)}; {played}"
        means = " against ".join(number(side.mean_return) for side in (self, self.baseline))
        return (
            f"{verdict(gain, interval, self.baseline.mean_return)}; mean return {means}; {played}"
        )

    def __repr__(self) -> str:
        return f"<Evaluation: {self}>"

    def _repr_html_(self) -> str:
        sides = {"Player": self} | ({"Rule": self.baseline} if self.baseline else {})
        figures = [side._figures() for side in sides.values()]
        names = list(dict.fromkeys(name for column in figures for name in column))
        rows = [[name, *(column.get(name, "") for column in figures)] for name in names]
        title, values = "Return", self.returns
        if (gains := self.gains) is not None:
            title, values = "Gain over the rule", gains
        title += " in each scenario" if any(self.scenarios) else " in each episode"
        chart = histogram(title, self._independent(values), marks_zero=gains is not None)
        return summary_html(str(self), ["", *sides], rows, [chart])

    def _figures(self) -> dict[str, str]:
        """The means that a notebook shows, by name."""
        figures = {
            "Mean return": estimate(self.mean_return, self.confidence_interval),
            "Mean length": number(fmean(self.lengths)),
        }
        for seat, outcomes in self.outcomes.items():
            figures[f"As {seat}"] = "{} wins, {} draws, {} losses".format(*outcomes)
        for key, values in self.infos.items():
            figures[f"info: {key}"] = number(float(np.nanmean(values)))
        return figures

    def _independent(self, values: list[float]) -> list[float]:
        """The episodes of one scenario are alike, so with several, each scenario counts once."""
        return self._scenario_means(values) if any(self.scenarios) else values

    def _scenario_means(self, values: list[float]) -> list[float]:
        scenarios = self.scenarios or [0] * len(values)
        means: list[float] = (np.bincount(scenarios, values) / np.bincount(scenarios)).tolist()
        return means


def summarize(by_scenario: Sequence[Sequence[PlayedEpisode]]) -> Evaluation:
    games = [game for scenario in by_scenario for game in scenario]
    scenarios = [number for number, scenario in enumerate(by_scenario) for _ in scenario]
    # Scenarios may have different agents.
    agents, outcomes = dict.fromkeys(agent for game in games for agent in game.returns), {}
    contests = [game for game in games if len(game.returns) > 1]
    for seat in agents:
        if signs := [np.sign(game.lead(seat)) for game in contests if seat in game.seats]:
            outcomes[seat] = Outcomes(*map(signs.count, (1, 0, -1)))
    keys = dict.fromkeys(key for game in games for key in game.info)
    steps = [game.steps for game in games if game.steps is not None]
    return Evaluation(
        [game.player_return for game in games],
        {agent: [game.returns.get(agent, math.nan) for game in games] for agent in agents},
        [game.length for game in games],
        {key: [game.info.get(key, math.nan) for game in games] for key in keys},
        outcomes,
        scenarios,
        steps=as_table(steps, scenarios, name_agents=len(agents) > 1) if steps else None,
    )
