"""The bandit's regression on a log of single decisions, kept to what the log supports.

One network is trained three times over:

1. It copies the logger, which tells how often each action was tried in situations like this one.
   So no logged probabilities are needed. If the actions never vary, the copy is the result.
2. It starts again, and regresses the rewards as the bandit does.
3. It is fitted to a lower bound of those rewards: a rarely tried action may only have been lucky,
   and one that was all but never tried is ruled out.
"""

import math
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.random import Generator

from paceline.algorithms.bandit import Bandit, BanditLearner
from paceline.algorithms.base import Learner, LearnerSetup
from paceline.algorithms.dqn import DqnOptions, conservative_loss
from paceline.algorithms.hold import Hold
from paceline.algorithms.log_hold import LogHold
from paceline.algorithms.off_policy import ReplayLearner
from paceline.algorithms.policy_copy import PolicyCopy
from paceline.data.model_spec import ModelSpec
from paceline.data.replay_buffer import Slots
from paceline.data.steps import Flags
from paceline.data.weights import Weights
from paceline.engines.base import Floats, Metrics
from paceline.engines.categorical_gaussian import MASKED_LOGIT
from paceline.engines.epsilon_greedy import best_actions, places_in_tables, value_tables

_COPYING_STRENGTH = 100.0  # beside this, the rewards count for nothing
_BOUNDS_FROM = 0.75  # the share of the run at which the third stage begins
_BOUND_STRENGTH = 2.0  # of the pull on each output, where a reward pulls with 1
# A value is lowered by this many standard errors of the mean of all its action's rewards. That is
# more than one, because the network tells situations apart and so averages fewer of them.
_DOUBT = 3.0
# An action is ruled out where the copy's chance for it is below this share of an even chance,
# or below a third of what it gives to all but the rarest of the actions that were taken.
_LEAST_SHARE, _RAREST, _SAMPLE = 0.02, 0.005, 8192
_RULED_OUT = 1.0  # how far its value then lies below the best, in standard deviations of a reward


class LoggedBandit(Bandit):
    """The bandit as `improve` runs it."""

    stays_near_logs = True

    def make_learner(self, options: DqnOptions, setup: LearnerSetup) -> Learner:
        return LoggedBanditLearner(self, options, setup)

    def loss(self, learner: ReplayLearner[DqnOptions], hold: Hold, random: Generator) -> Any:
        if hold.log_noise is None:
            return super().loss(learner, hold, random)
        return conservative_loss(learner.spec, hold.actions, _COPYING_STRENGTH, 1.0, random)


class LoggedBanditLearner(BanditLearner):
    log_hold: LogHold

    def __init__(self, algorithm: Bandit, options: DqnOptions, setup: LearnerSetup) -> None:
        super().__init__(algorithm, options, setup)
        self._branches = setup.spec.actions.branches
        self._logger: Weights | None = None  # the result of the first stage
        self._regression: Weights | None = None  # and of the second
        self._least_chances: list[float] = []  # for each of the `value_tables`

    def weights(self) -> Weights:
        weights = super().weights()
        return weights if self._logger else replace(weights, value_scale=None)

    def learn(self, count: int, progress: float) -> Metrics:
        if not (self.log_hold.copying or self._logger):
            self._logger = self.weights()
            self._least_chances = self._find_least_chances(self._logger)
            self.restart_networks()
        if self._logger and not self._regression and progress >= _BOUNDS_FROM:
            self._regression = self.weights()
        self.tally.progress = progress
        metrics = super().learn(count, progress)
        if not self._logger:
            self.networks.write(*self._algorithm.imitated_exploration)
        return metrics

    def _learn(self, count: int, progress: float) -> Metrics:
        return self.fit(count) if count else {}

    @cached_property
    def _choices(self) -> PolicyCopy:
        return PolicyCopy(self.spec, self.options, _best_actions)

    @cached_property
    def _second_copy(self) -> PolicyCopy:
        return PolicyCopy(self.spec, self.options, self._algorithm.preferred)

    def _compare_copy(self, log_hold: LogHold, random: Generator) -> None:
        judge = log_hold.gradient_steps >= self._copying_steps
        if self.tally.progress < _BOUNDS_FROM / 2:  # later, too little would be left for stage two
            log_hold.compare(self._choices, self.weights(), self.replay, random, judge=judge)

    def _hold(self, slots: Slots) -> Hold:
        if not self._logger:
            return self.log_hold.hold(self.replay, slots)
        if not self._regression:
            return super()._hold(slots)
        values = self._second_copy.actions(self._regression, self.replay, slots)
        error = math.sqrt(self.log_hold.squared_error / self.evidence.count)
        tables = value_tables(values, self.replay.records["masks"][slots], self._branches)
        tried = zip(tables, self._chances(self._logger, slots), self._least_chances, strict=True)
        penalties = np.concatenate([_penalties(*parts, error) for parts in tried], axis=1)
        values[:, -penalties.shape[1] :] -= penalties  # a joint network has its combinations last
        return Hold(values, _BOUND_STRENGTH * values.shape[1])

    def _chances(self, logger: Weights, slots: Slots) -> list[Floats]:
        """Return the chances that the logger's copy gives, laid out as `value_tables`."""
        from scipy.special import softmax

        logits = self._copy.actions(logger, self.replay, slots)
        tables = value_tables(logits, self.replay.records["masks"][slots], self._branches)
        return [softmax(table, axis=1) for table in tables]

    def _find_least_chances(self, logger: Weights) -> list[float]:
        slots = self.replay.draw(_SAMPLE, 1, 0.0, self._update_generator()).slots
        tables, actions = self._chances(logger, slots), self.replay.records["actions"][slots]
        places = places_in_tables(actions.astype(int), self._branches, len(tables))
        taken = (table[np.arange(_SAMPLE), at] for table, at in zip(tables, places, strict=True))
        return [float(np.quantile(chances, _RAREST)) / 3 for chances in taken]


def _penalties(values: Floats, chances: Floats, least_chance: float, error: float) -> Floats:
    """Return how far to lower each of `values`, given the logger's `chances`. Both are laid out as
    [decision, action]. `error` is the standard error of a mean of all the log's rewards."""
    legal = (values > MASKED_LOGIT / 2).sum(axis=1, keepdims=True)
    least = np.maximum(_LEAST_SHARE / legal, least_chance)
    tried = chances >= np.minimum(least, chances.max(axis=1, keepdims=True))
    doubts = _DOUBT * error / np.sqrt(np.maximum(chances, least))
    best = np.where(tried, values - doubts, -np.inf).max(axis=1, keepdims=True)
    ruled_out = np.maximum(values - best + _RULED_OUT, 0)
    return np.asarray(np.where(tried, doubts, ruled_out), np.float32)


def _best_actions(spec: ModelSpec, outputs: Floats, masks: Flags) -> Floats:
    return best_actions(outputs, masks, spec.actions.branches)
