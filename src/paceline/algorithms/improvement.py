"""The algorithm of `improve`: SAC, DQN or the bandit, on a log and on nothing else."""

from typing import Any

from paceline.algorithms.base import BaseAlgorithm, Changes, Learner, LearnerSetup, TaskTraits
from paceline.algorithms.off_policy import OffPolicy, OffPolicyOptions, ReplayLearner
from paceline.data.sample_batch import SampleBatch
from paceline.data.weights import Weights
from paceline.engines.base import Metrics

VARIATION = "Variation"  # a column: the share of logged actions that the observation does not fix
COPYING = "Copying"  # a column: 1 while the policy only copies the logger


class Improvement(BaseAlgorithm[OffPolicyOptions]):
    """Runs `family`, with a gradient step for each of the run's `steps`."""

    options = OffPolicyOptions

    def __init__(self, family: OffPolicy) -> None:
        self._family = family

    def task_defaults(self, options: OffPolicyOptions, task: TaskTraits) -> dict[str, Any]:
        return self._family.task_defaults(options, task)

    def make_learner(self, options: OffPolicyOptions, setup: LearnerSetup) -> Learner:
        learner = self._family.make_learner(options, setup)
        assert isinstance(learner, ReplayLearner)
        return ImprovingLearner(learner, setup)


class ImprovingLearner(Learner):
    """Is given the whole log in its first update. Since it is no ReplayLearner itself, checkpoints
    hold no copy of the log."""

    def __init__(self, learner: ReplayLearner, setup: LearnerSetup) -> None:
        super().__init__(setup)
        self._learner = learner

    def _update(self, batch: SampleBatch, progress: float, changes: Changes) -> Metrics:
        learner = self._learner
        if len(batch):
            learner.remember_log(batch)
        metrics = learner.learn(learner.options.rollout_len, progress)
        learner.update(batch.split(0)[0], progress, changes)  # moves on to the next version
        assert learner.log_hold
        return metrics | {VARIATION: learner.log_hold.variation, COPYING: learner.log_hold.copying}

    def weights(self) -> Weights:
        return self._learner.weights()
