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
        self._engine, self._networks = setup.engine, setup.engine.networks
        self._seed, self._version = setup.seed, 0
        self._moments = dict(self._networks.normalizer.moments)  # a subclass may add statistics
        if setup.initial:
            self._networks.start_from(setup.initial)

    def update(self, batch: SampleBatch, progress: float, changes: Changes) -> Metrics:
        metrics = self._update(batch, progress, changes)
        self._version += 1
        return metrics

    def weights(self) -> Weights:
        parameters, scaling = self._networks.read("parameters"), self._moments["features"].scaling()
        return Weights(self._version, parameters, scaling, **self._extra_weights())

    def state(self) -> dict[str, Any]:
        return {
            "version": self._version,
            "engine": self._networks.state(),
            "moments": {name: moments.state() for name, moments in self._moments.items()},
            **self._extra_state(),
        }

    def restore(self, state: dict[str, Any]) -> None:
        self._version = int(state["version"])
        self._networks.restore(state["engine"])
        for name, moments in self._moments.items():
            moments.restore(state["moments"][name])
        self._restore_extra(state)

    @abstractmethod
    def _update(self, batch: SampleBatch, progress: float, changes: Changes) -> Metrics:
        """Train the networks for one update. The batch may be empty."""

    def _extra_weights(self) -> dict[str, Any]:
        """Return values for the optional fields of the published Weights."""
        return {}

    def _extra_state(self) -> dict[str, Any]:
        """Return what a checkpoint must hold of the subclass."""
        return {}

    def _restore_extra(self, state: dict[str, Any]) -> None:  # noqa: B027 - an optional hook
        """Take back the entries of `_extra_state`."""

    def _update_generator(self) -> np.random.Generator:
        """Return this update's random generator, which depends only on the seed and the version."""
        return np.random.default_rng(derive_seed(self._seed, Stream.MINIBATCHES, self._version))

    def _check_finite(self, advice: str) -> None:
        if not np.isfinite(self._networks.read("parameters")).all():
            raise TrainingError(
                f"Update {self._version + 1} left weights that are not finite. {advice}"
            )
