"""The doubly robust estimate for single decisions (Dudík, Langford and Li, 2011).

A model predicts the reward of the player's action in every row. Its errors on the logged actions
then correct that. Each error is weighted by how much likelier the player is to take the row's
action than the logger was, so the estimate is right even if the model is wrong.
"""

import math
from dataclasses import replace

import numpy as np

from paceline.data.sample_batch import take
from paceline.data.steps import Records
from paceline.logs import Log
from paceline.offline.estimate.choices import Chooser, chunks, same_actions
from paceline.offline.estimate.features import Doubles
from paceline.offline.estimate.result import Estimate
from paceline.offline.estimate.weighing import WeighedRows, effective_rows, weigh
from paceline.runs.intervals import margin

_FEWEST_ROWS = 30
_CAPS, _BLIND_ERROR = 30, 0.8  # see `_moderated`


def estimate_decisions(
    chooser: Chooser, log: Log, random: np.random.Generator, objection: str = ""
) -> Estimate:
    """With an `objection`, only the logger is measured, and that is the reason."""
    steps, probabilities = log.batch.steps, log.probabilities
    if probabilities is None or np.isnan(probabilities).all():
        probabilities = None
    elif len(known := np.flatnonzero(~np.isnan(probabilities))) < len(steps):
        steps, probabilities = take(steps, known), probabilities[known]
    logger = Estimate(logged=float(steps["rewards"].mean(dtype=float)), rows=len(steps))
    if objection := objection or _lacking(steps):
        return replace(logger, reason=objection)

    if probabilities is None:
        mean, reason = np.full(len(steps), logger.logged), _needs_probabilities(chooser, steps)
        rows = WeighedRows(np.ones(len(steps)), mean, mean, steps["rewards"].astype(float))
    else:
        rows, reason = weigh(chooser, steps, probabilities, random)
    return replace(logger, reason=reason) if reason else _doubly_robust(rows, logger)


def _lacking(steps: Records) -> str:
    if len(steps) < _FEWEST_ROWS:
        return f"An interval needs at least {_FEWEST_ROWS} rows to judge by. Log more."
    if not np.ptp(steps["rewards"]):
        return (
            f"Every reward is {steps['rewards'][0]:g}, so nothing shows what would change it. "
            "Log until there are different ones."
        )
    return ""


def _needs_probabilities(chooser: Chooser, steps: Records) -> str:
    """Only a player that does just what the logger did can be judged without them."""
    for rows in chunks(steps):
        if not same_actions(chooser.draw(steps[rows]), steps["actions"][rows]).all():
            return (
                "The log has no probabilities, so what an action earned cannot be told apart from "
                "why the logger chose it. Log the probability with which each action was chosen, "
                "and name that column: read_log(probability=...)."
            )
    return ""


def _doubly_robust(rows: WeighedRows, logger: Estimate) -> Estimate:
    errors = rows.rewards - rows.fitted
    weights, bias = _moderated(rows.weights, errors - np.average(errors, weights=rows.weights))
    # Where the weights fall short of the rows, some of the player's choices are not in the log.
    missing = 1 - rows.weights.mean() - rows.weights.std() / math.sqrt(len(errors))
    bias += max(missing, 0) * _BLIND_ERROR * np.abs(rows.rewards - logger.logged).mean()
    correction = float(weights @ errors) / len(errors)
    value, errors = float(rows.predicted.mean()) + correction, errors - correction
    lowest, highest = rows.rewards.min(), rows.rewards.max()
    interval = _interval(value, rows.predicted, weights, errors, bias)
    value, low, high = np.clip([value, *interval], lowest, highest).tolist()
    gain, differences = value - logger.logged, rows.predicted - rows.fitted
    return replace(
        logger,
        value=value,
        interval=(low, high),
        gain_interval=_interval(gain, differences, weights - 1, errors, bias),
        effective_rows=effective_rows(rows.weights),
    )


def _moderated(weights: Doubles, errors: Doubles) -> tuple[Doubles, float]:
    """The weights, capped and rescaled to a mean of 1, and the likely size of the resulting bias.

    A few very heavy rows add more noise than knowledge, so the cap is the one with the least
    squared error (Su and others, 2020). It leaves a share of the player's choices to the model,
    which is taken to miss there by `_BLIND_ERROR` times its usual error on one row.
    """
    count, mean, positive = len(weights), weights.mean(), weights[weights > 0]
    shares = _pooled_shares(weights, errors)
    blind_error, variance = _BLIND_ERROR * shares @ np.abs(errors), shares @ errors**2

    def bias(cap: float) -> float:
        return float(np.maximum(positive - cap, 0).sum() / count * blind_error)

    def squared_error(cap: float) -> float:
        return float(bias(cap) ** 2 + variance / effective_rows(np.minimum(positive, cap)))

    best = min(np.geomspace(mean, weights.max(), _CAPS), key=squared_error)
    capped = np.minimum(weights, best)
    return capped / capped.mean(), bias(best)


def _pooled_shares(weights: Doubles, errors: Doubles) -> Doubles:
    """Each row's share in the errors that the player would typically meet.

    The weighted rows may by chance hold no rare outcome at all. So all rows get a part too, as
    much as it takes to expect one. That number of rows is the errors' kurtosis.
    """
    squares = errors**2
    borrowed = (squares @ squares) * len(errors) / max(squares.sum() ** 2, 1e-300)
    own = effective_rows(weights)
    return np.asarray((own * weights / weights.sum() + borrowed / len(errors)) / (own + borrowed))


def _interval(
    centre: float, predicted: Doubles, weights: Doubles, errors: Doubles, bias: float
) -> tuple[float, float]:
    """The 95% interval of the mean of `predicted + weights * errors`.

    With rare rewards, the heaviest rows have usually earned nothing, and the sample's variance is
    then far too low. So half of the variance supposes that any row might have had any error. The
    interval also leans towards the rare outcomes, by Cornish and Fisher's correction for skew.
    """
    count, sizes = len(errors), np.abs(weights)
    variance, lean, degrees = predicted.var(), 0.0, count - 1.0
    if sizes.any() and errors.any():
        shares = _pooled_shares(sizes, errors)
        spread, skew = shares @ errors**2, shares @ errors**3
        pooled = variance + spread * (weights @ weights) / count
        variance = ((predicted + weights * errors).var() + pooled) / 2
        lean = skew / spread * (weights @ sizes) / sizes.sum() / count
        degrees = effective_rows(sizes)
    score = margin(1.0, degrees)
    shift = (2 * score**2 + 1) * lean / 6
    reach = math.hypot(score * math.sqrt(variance / count + bias**2), shift)
    return float(centre + shift - reach), float(centre + shift + reach)
