"""Fitted Q-evaluation with a linear model, whose fixed point is one system of equations (LSTD)."""

from typing import NamedTuple

import numpy as np

from paceline.data.steps import Flags
from paceline.engines.base import Floats
from paceline.offline.estimate.features import Doubles, RandomFeatures
from paceline.offline.estimate.transitions import Episodes, Indices, Transitions

_MOST_FEATURES, _ROWS_PER_FEATURE = 256, 20
_RIDGE = 1e-4  # for each row
_ITERATIONS, _MOST_GROWTH = 100, 1000  # of the mean square of the weights on the rows
_FAR = 20  # times the usual variance of a prediction


class QFit(NamedTuple):
    """What one fit says of the mean value of some steps."""

    value: float
    luck: Doubles  # each episode's part in the sampling error of `value`
    effective_rows: float
    foreign: float  # the share of the player's future steps that are unlike any in the log
    settles: bool  # whether the player's future stays within what the fit can describe


def fit_q(
    episodes: Episodes,
    transitions: Transitions,
    logged: Floats,
    played: Floats,
    asked: Indices,
    shares: Doubles,
    random: np.random.Generator,
) -> QFit:
    """Fit the player's values on newly drawn features.

    Args:
        episodes: The steps.
        transitions: The equations to fit.
        logged: The inputs of each step with the logger's action, as [steps, width].
        played: The same with the player's action.
        asked: One step of each episode.
        shares: The result is the mean of these times the values of the `asked` steps.
        random: Draws the features.
    """
    origins, targets, rewards, discounts = transitions
    basis = _Basis(logged[origins], random)
    here, there, start = basis.logged, basis(played[targets]), basis(played[asked])
    # A guess at a foreign action could upset all other values, even if the player never gets there.
    # So the player is taken to do as the logger did in such steps, and they are counted.
    is_foreign = basis.is_foreign(there, logged[targets]) & (discounts > 0)
    replaced = is_foreign & episodes.has_outcome[targets]
    there[replaced] = basis(logged[targets[replaced]])
    there *= -discounts[:, None].astype(np.float32)
    drops = np.add(here, there, out=there)  # from the features of each origin to its target's

    system = here.T @ drops + basis.ridge
    coefficients = np.linalg.solve(system, rewards.astype(np.float32) @ here)
    value, luck = episodes.mean(shares * (start @ coefficients))

    # The value is also a weighted sum of the logged rewards. The weights stand for the player's
    # discounted visits to each row, so they show which part of the log it rests on.
    mean_start = (episodes.weights * shares) @ start
    dual = np.linalg.solve(system.T, mean_start)
    visits = (here @ dual.astype(np.float32)).astype(float)
    errors = rewards - drops @ coefficients.astype(np.float32)
    luck += episodes.totals(visits * errors, origins)
    effective_rows = visits.sum() ** 2 / (dual @ basis.gram @ dual)
    reached = np.maximum(visits, 0) * discounts
    foreign = episodes.weights @ basis.is_foreign(start, logged[asked]) + reached @ is_foreign
    foreign /= 1 + reached.sum()

    # The equations have a solution even where iterating them would diverge. It can then have the
    # wrong sign, and rate a ruinous player highly. So see whether its visits blow up.
    with np.errstate(over="ignore", invalid="ignore"):
        one_step = np.eye(len(system)) - basis.precision @ system
        left = mean_start @ np.linalg.matrix_power(one_step, _ITERATIONS)
        settles = left @ basis.precision @ left * len(origins) < _MOST_GROWTH
    return QFit(value, luck, float(effective_rows), float(foreign), bool(settles))


class _Basis:
    """Random features, and what the logged inputs can tell about their coefficients."""

    def __init__(self, inputs: Floats, random: np.random.Generator) -> None:
        count = min(_MOST_FEATURES, len(inputs) // _ROWS_PER_FEATURE)
        self._features = RandomFeatures(inputs, count, random)
        self.logged = self._features(inputs)
        # Without centring, single precision would lose the small differences that matter.
        self._centre = np.append(np.float32(0), self.logged[:, 1:].mean(axis=0))
        self.logged -= self._centre
        penalties = np.full(len(self._centre), _RIDGE * len(inputs))
        penalties[0] = 1e-9  # The constant is left free.
        self.ridge = np.diag(penalties)
        self.gram = self.logged.T @ self.logged + self.ridge
        self.precision = np.linalg.inv(self.gram)

    def __call__(self, inputs: Floats) -> Floats:
        return self._features(inputs) - self._centre

    def is_foreign(self, features: Floats, logged: Floats) -> Flags:
        """For each step, whether a fit is far less sure of the player's action than it usually is.

        A rare observation alone is not foreign. So the fit must also be less sure than it is with
        the logger's action in that step, whose inputs are `logged`.
        """
        variances = self._variances(features)
        is_far = np.asarray(variances > _FAR * len(self.gram) / len(self.logged))
        is_far[is_far] = variances[is_far] > 2 * self._variances(self(logged[is_far]))
        return is_far

    def _variances(self, features: Floats) -> Floats:
        """The variance of the prediction for each row, in units of one row's noise."""
        scaled = features @ self.precision.astype(np.float32)
        return np.asarray(np.einsum("rf,rf->r", scaled, features))
