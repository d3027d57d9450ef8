"""How a setting compares with its rule: the figures, and the sentence that a report leads with."""

import math
from statistics import fmean, variance
from typing import NamedTuple

from paceline.runs.intervals import margin, mean_interval, verdict
from paceline.runs.report.estimates import interquartile_mean, number
from paceline.runs.report.past_run import TEST_RETURN
from paceline.runs.report.settings import Setting


class Standing(NamedTuple):
    """A setting's final policies against the rule. Each seed counts once, and all count alike."""

    rule_mean: float
    seed_gains: list[float]  # each seed's mean gain over the rule, on the same episodes
    interval: tuple[float, float]  # of the mean gain, at 95%
    episodes: int  # of all seeds together

    @property
    def gain(self) -> float:
        return fmean(self.seed_gains)

    @classmethod
    def of(cls, setting: Setting) -> "Standing | None":
        """None if no run has been measured against a rule."""
        by_seed = {run.seed: run.comparison for run in setting.runs if run.gain is not None}
        comparisons = [comparison for comparison in by_seed.values() if comparison]
        if not comparisons:
            return None
        gains = [comparison.gains for comparison in comparisons]
        rule_mean = fmean(fmean(seed.rule_returns[: len(seed.gains)]) for seed in comparisons)
        return cls(rule_mean, [*map(fmean, gains)], gain_interval(gains), sum(map(len, gains)))


def gain_interval(gains: list[list[float]]) -> tuple[float, float]:
    """The 95% interval of the mean gain, from each seed's gain in each of its episodes.

    Every seed plays episodes of its own, so the spread of the seeds' means holds the luck both of
    training and of the episodes. A few means may lie close together by chance, so the error is
    never taken to be less than the episodes alone give.
    """
    if len(gains) == 1:
        return mean_interval(gains[0])
    means = [fmean(episodes) for episodes in gains]
    episodes_part = fmean(variance(seed) / len(seed) if len(seed) > 1 else 0 for seed in gains)
    error = math.sqrt(max(variance(means), episodes_part) / len(means))
    reach = margin(error, len(means) - 1)
    return fmean(means) - reach, fmean(means) + reach


def answer(setting: Setting) -> str:
    """The rest of a sentence that begins with the setting's name."""
    if standing := Standing.of(setting):
        seeds = len(standing.seed_gains)
        of_scenarios = any(run.comparison and run.comparison.of_scenarios for run in setting.runs)
        unit = "scenarios" if of_scenarios else "episodes"
        evidence = f"{seeds} seeds" if seeds > 1 else f"{standing.episodes:,} {unit} of one seed"
        if any(run.comparison and run.comparison.against_random for run in setting.runs):
            evidence += ", with both facing random players"
        if unmeasured := len({run.seed for run in setting.runs}) - seeds:
            evidence += f" ({unmeasured} more not yet measured)"
        return (
            f"is {verdict(standing.gain, standing.interval, standing.rule_mean)}, over {evidence}."
        )
    if all(run.is_from_log for run in setting.runs):
        return (
            "was learned from a log, and has played no episode. `paceline estimate` can judge it."
        )
    score = "has no score yet"
    if setting.scores:
        where = "evaluation" if setting.score_column == TEST_RETURN else "training"
        score = f"scores {number(interquartile_mean(setting.scores))} in {where}"
    if rule_means := [fmean(run.comparison.rule_returns) for run in setting.runs if run.comparison]:
        return (
            f"{score}, and is not yet measured against the rule, which scores "
            f"{number(fmean(rule_means))}: that is done when a run finishes."
        )
    return f"{score}, and has no rule to be compared with."
