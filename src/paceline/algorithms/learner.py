"""What all the built-in learners share."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from paceline.algorithms.base import Changes, LearnerSetup
from paceline.data.sample_batch import SampleBatch
from paceline.data.seeds import Stream, derive_seed
from paceline.data.weights import Weights
from paceline.engines.base import Metrics
from paceline.errors import TrainingError


class BaseLearner(ABC):
    """A Learner that publishes and saves an Engine's networks. A subclass says how they learn."""

    def __init__(self, setup: LearnerSetup) -> None:
        self._engine, self.networks = setup.engine, setup.engine.networks
        self._seed, self._version = setup.seed, 0
        self._moments = dict(self.networks.normalizer.moments)  # a subclass may add statistics
        if setup.initial:
            self.networks.start_from(setup.initial)

    def update(self, batch: SampleBatch, progress: float, changes: Changes) -> Metrics:
        metrics = self._update(batch, progress, changes)
        self._version += 1
        return metrics

    def weights(self) -> Weights:
        parameters, scaling = self.networks.read("parameters"), self._moments["features"].scaling()
        return Weights(self._version, parameters, scaling)

    def state(self) -> dict[str, Any]:
        return {
            "version": self._version,
            "engine": self.networks.state(),
            "moments": {name: moments.state() for name, moments in self._moments.items()},
        }

    def restore(self, state: dict[str, Any]) -> None:
        self._version = int(state["version"])
        self.networks.restore(state["engine"])
        for name, moments in self._moments.items():
            moments.restore(state["moments"][name])

    def leave_task(self) -> None:
        """Start a new task with the same networks, and forget what was seen of the old task."""
        for moments in self._moments.values():
            moments.foreign = True  # so the next batch replaces statistics that no longer fit

    @abstractmethod
    def _update(self, batch: SampleBatch, progress: float, changes: Changes) -> Metrics:
        """Train the networks for one update. The batch may be empty."""

    def _update_generator(self) -> np.random.Generator:
        """Return this update's random generator, which depends only on the seed and the version."""
        return np.random.default_rng(derive_seed(self._seed, Stream.MINIBATCHES, self._version))

    def _check_finite(self, advice: str) -> None:
        if not np.isfinite(self.networks.read("parameters")).all():
            raise TrainingError(
                f"Update {self._version + 1} left weights that are not finite. {advice}"
            )
