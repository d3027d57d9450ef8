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
from scipy.special import softmax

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
from paceline.engines.epsilon_greedy import best_actions, value_tables

_COPYING_STRENGTH = 100.0  # beside this, the rewards count for nothing
_BOUNDS_FROM = 0.75  # the share of the run at which the third stage begins
_BOUND_STRENGTH = 2.0  # of the pull on each output, where a reward pulls with 1
# A value is lowered by this many standard errors of the mean of all its action's rewards. That is
# more than one, because the network tells situations apart and so averages fewer of them.
_DOUBT = 3.0
_LEAST_SHARE = 0.02  # an action is ruled out if its chance is below this share of an even one's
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
        self._untrained = self.networks.read("parameters")
        self._logger: Weights | None = None  # the result of the first stage
        self._regression: Weights | None = None  # and of the second

    def weights(self) -> Weights:
        weights = super().weights()
        return weights if self._logger else replace(weights, value_scale=None)

    def learn(self, count: int, progress: float) -> Metrics:
        if not (self.log_hold.copying or self._logger):
            self._logger = self.weights()
            for name in ("parameters", "targets"):
                self.networks.write(name, self._untrained)
            self.networks.restart_optimizer()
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
        logits = self._copy.actions(self._logger, self.replay, slots)
        values = self._second_copy.actions(self._regression, self.replay, slots)
        error = math.sqrt(self.log_hold.squared_error / self.evidence.count)
        bounds = lower_bounds(self.spec, values, logits, self.replay.records["masks"][slots], error)
        return Hold(bounds, _BOUND_STRENGTH * values.shape[1])


def lower_bounds(
    spec: ModelSpec, values: Floats, logits: Floats, masks: Flags, error: float
) -> Floats:
    """Lower a network's outputs, `values`, by how little the logger tried each action.

    `logits` are the outputs of the logger's copy, and `error` is the standard error of a mean of
    all the log's rewards. All arrays have a row for each decision.
    """
    penalties = []
    tables = (value_tables(outputs, masks, spec.actions.branches) for outputs in (values, logits))
    for table, scores in zip(*tables, strict=True):
        chances, legal = softmax(scores, axis=1), scores > MASKED_LOGIT / 2
        least = _LEAST_SHARE / legal.sum(axis=1, keepdims=True)
        penalty, tried = _DOUBT * error / np.sqrt(np.maximum(chances, least)), chances >= least
        best = np.where(tried, table - penalty, -np.inf).max(axis=1, keepdims=True)
        penalties.append(np.where(tried, penalty, np.maximum(table - best + _RULED_OUT, 0)))
    lowered, penalty = values.copy(), np.concatenate(penalties, axis=1)
    lowered[:, -penalty.shape[1] :] -= penalty  # a joint network has its combinations last
    return lowered


def _best_actions(spec: ModelSpec, outputs: Floats, masks: Flags) -> Floats:
    return best_actions(outputs, masks, spec.actions.branches)
