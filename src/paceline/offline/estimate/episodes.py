"""The estimate for episodes: several fitted Q-evaluations, each on random features of its own."""

import math
from dataclasses import replace

import numpy as np

from paceline.errors import OptionError
from paceline.logs import Log
from paceline.offline.estimate.choices import Chooser, same_actions
from paceline.offline.estimate.features import Doubles, joint_inputs, observation_inputs
from paceline.offline.estimate.q_fit import QFit, fit_q
from paceline.offline.estimate.result import Estimate
from paceline.offline.estimate.transitions import Episodes
from paceline.runs.intervals import margin

_FITS = 7
_FEWEST_EPISODES, _FEWEST_ROWS = 5, 100
_FEWEST_EFFECTIVE_ROWS, _LEAST_EFFECTIVE_SHARE = 30, 0.005
_FEWEST_ROWS_TO_WARN = 3  # effective ones
_MOST_FOREIGN = 0.05  # of the steps that the player would reach
# The fits also err alike, which their disagreement cannot show. That grows with how far the player
# is from the logger, so this share of the gain is allowed for it.
_SHARED_ERROR = 0.1
_ROUNDING = 1e-4

_EXPLORE = (
    "Log episodes in which the logger strays further towards the player, or try a player that "
    "stays nearer to the logger."
)
_FOREIGN = (
    "In about {:.0%} of the steps that the player would reach, it does something that the logger "
    f"never or hardly ever tried there. {_EXPLORE}"
)
_THIN = (
    "The player would go where the log has hardly been: for judging it, the {:,} rows are worth "
    f"only {{:.0f}}. {_EXPLORE}"
)
_DRIFTS = f"Step by step, the player would drift away from all that the log has. {_EXPLORE}"
_DISAGREES = f"The log fits values as different as {{:.4g}} and {{:.4g}} equally well. {_EXPLORE}"


def estimate_episodes(
    chooser: Chooser, log: Log, gamma: float, random: np.random.Generator, objection: str = ""
) -> Estimate:
    """With an `objection`, only the logger is measured, and that is the reason."""
    episodes = Episodes(log, random)
    if gamma == 1 and episodes.cut_off.mean() > 0.5:
        raise OptionError(
            "Most of the log's episodes were cut off and did not terminate, so with gamma=1 their "
            "returns have no end. Give a gamma below 1, or read_log(terminated=...)."
        )
    logged, logger_luck = _logger_returns(episodes, log, gamma, random)
    logger = Estimate(logged=logged, rows=episodes.rows, gamma=gamma)
    if objection := objection or _unfit(chooser, episodes):
        return replace(logger, reason=objection)

    fits = _fit_player(chooser, episodes, gamma, random)
    effective_rows = float(np.median([fit.effective_rows for fit in fits]))
    foreign = float(np.median([fit.foreign for fit in fits]))
    settled = [fit for fit in fits if fit.settles]
    if foreign > _MOST_FOREIGN:
        return replace(logger, reason=_FOREIGN.format(foreign))
    if 2 * len(settled) < len(fits) or effective_rows < _FEWEST_ROWS_TO_WARN:
        return replace(logger, reason=_DRIFTS)
    effective_rows = min(effective_rows, episodes.rows)
    return _combine(settled, episodes, replace(logger, effective_rows=effective_rows), logger_luck)


def _combine(
    fits: list[QFit], episodes: Episodes, logger: Estimate, logger_luck: Doubles
) -> Estimate:
    """The fits' median, with an interval for the luck of the log and the error of the model."""
    assert logger.gamma is not None
    values, limits = np.array([fit.value for fit in fits]), _limits(episodes, logger.gamma)
    value = float(np.clip(np.median(values), *limits))
    gain, count = value - logger.logged, int(np.count_nonzero(episodes.weights))
    # Three quarters of a normal distribution lie within 1.15 deviations. One wild fit is ignored.
    disagreement = np.quantile(np.abs(values - value), 0.75) / 1.15
    rewards, horizon = episodes.rewards[episodes.has_outcome], _horizon(episodes, logger.gamma)
    if np.ptp(rewards):  # What a foreign step earns is a guess.
        unseen = np.median([fit.foreign for fit in fits]) * horizon * rewards.std()
    else:  # Only terminations matter, and one in every `effective_rows` steps might go unseen.
        unseen = value * horizon / logger.effective_rows
    model_error = math.hypot(disagreement, _SHARED_ERROR * gain, unseen, _ROUNDING * value)
    luck = np.median([fit.luck for fit in fits], axis=0)
    reach, gain_reach = (
        margin(math.hypot(np.linalg.norm(parts), model_error), count - 1)
        for parts in (luck, luck - logger_luck)
    )

    # Thin evidence is enough to warn against a player, but never to recommend one.
    if gain + gain_reach >= 0:
        needed = max(_FEWEST_EFFECTIVE_ROWS, _LEAST_EFFECTIVE_SHARE * logger.rows)
        if logger.effective_rows < needed:
            return replace(logger, reason=_THIN.format(logger.rows, logger.effective_rows))
        spread_of_returns = np.linalg.norm(logger_luck) * math.sqrt(count)
        if disagreement > max(spread_of_returns / 2, abs(gain) / 4, abs(logger.logged) / 50):
            return replace(logger, reason=_DISAGREES.format(values.min(), values.max()))
    return replace(
        logger,
        value=value,
        interval=(max(value - reach, limits[0]), min(value + reach, limits[1])),
        gain_interval=(gain - gain_reach, gain + gain_reach),
    )


def _horizon(episodes: Episodes, gamma: float) -> int:
    """About how many steps count towards a return."""
    return math.ceil(1 / (1 - gamma)) if gamma < 1 else int(episodes.times.max()) + 1


def _limits(episodes: Episodes, gamma: float) -> tuple[float, float]:
    """The lowest and highest return that the log's rewards could add up to."""
    if gamma == 1:
        return -math.inf, math.inf
    rewards = episodes.rewards[episodes.has_outcome]
    returns = np.outer([rewards.min(), rewards.max()], [1, 1 / (1 - gamma)])
    return float(returns.min()), float(returns.max())


def _unfit(chooser: Chooser, episodes: Episodes) -> str:
    count, steps = np.count_nonzero(episodes.weights), np.count_nonzero(episodes.has_outcome)
    if count < _FEWEST_EPISODES or steps < _FEWEST_ROWS:
        return (
            f"An interval needs at least {_FEWEST_EPISODES} episodes and {_FEWEST_ROWS} steps to "
            f"judge by, and there are {count} and {steps:,}. "
            "Log more, or give each stretch of a long run, such as a day, an episode of its own."
        )
    if not episodes.rewards.any():
        return "Every reward is 0, so nothing shows what would earn one. Log until some do."
    if chooser.remembers:
        return (
            "The player remembers earlier steps, and the log has nothing on the memories that it "
            "would form. Log what it must remember as columns, and give a player of those alone."
        )
    if chooser.log.spec.observations.pixels:
        return "The observations are images, which no fit is sure enough of. Log what they show."
    return ""


def _fit_player(
    chooser: Chooser, episodes: Episodes, gamma: float, random: np.random.Generator
) -> list[QFit]:
    spec, steps = chooser.log.spec, episodes.steps
    actions = chooser.draw(steps)
    transitions = episodes.transitions(same_actions(actions, steps["actions"]), gamma)
    logged, played = (joint_inputs(spec, steps, each) for each in (steps["actions"], actions))
    shares = np.ones(len(episodes.firsts))
    return [
        fit_q(episodes, transitions, logged, played, episodes.firsts, shares, random)
        for _ in range(_FITS)
    ]


def _logger_returns(
    episodes: Episodes, log: Log, gamma: float, random: np.random.Generator
) -> tuple[float, Doubles]:
    """The logger's value, and each episode's part in its sampling error.

    It is the real discounted return, plus a fitted value for what follows a cut.
    """
    value, luck = episodes.mean(episodes.totals(gamma**episodes.times * episodes.rewards))
    remaining = episodes.cut_off * gamma ** episodes.times[episodes.lasts]
    if not remaining.any() or not episodes.has_outcome.any():
        return value, luck
    inputs = observation_inputs(log.spec, episodes.steps)
    transitions = episodes.transitions(episodes.has_outcome, gamma)
    rest = fit_q(episodes, transitions, inputs, inputs, episodes.lasts, remaining, random)
    return value + rest.value, luck + rest.luck
