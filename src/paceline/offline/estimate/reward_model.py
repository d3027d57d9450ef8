"""A cross-fitted ridge regression of the reward of a single decision."""

import numpy as np
from numpy.typing import NDArray

from paceline.data.model_spec import ModelSpec
from paceline.data.steps import Records
from paceline.engines.base import Floats
from paceline.offline.estimate.features import (
    Doubles,
    RandomFeatures,
    joint_inputs,
    observation_inputs,
)

FOLDS = 4
_RANDOM_FEATURES, _MOST_PRODUCTS = 64, 256
_PENALTIES = (1.0, 10.0, 100.0, 1e3, 1e4, 1e8)  # The last one leaves only the mean.


class RewardModel:
    """Each row has a fold, and its reward is predicted by a fit to the other folds."""

    def __init__(
        self, spec: ModelSpec, steps: Records, folds: NDArray[np.uint8], random: np.random.Generator
    ) -> None:
        self._spec, self._observed = spec, observation_inputs(spec, steps[:1]).shape[1]
        inputs = joint_inputs(spec, steps, steps["actions"])
        self._random_features = RandomFeatures(inputs, _RANDOM_FEATURES, random)
        self._mean = float(steps["rewards"].mean(dtype=float))
        features, rewards = self._features(inputs), steps["rewards"] - self._mean
        parts = [(features[folds == k].astype(float), rewards[folds == k]) for k in range(FOLDS)]
        grams = np.array([x.T @ x for x, _ in parts])
        moments = np.array([x.T @ y for x, y in parts])[..., None]
        penalised = np.diag(np.append(1e-12, np.ones(features.shape[1] - 1)))  # not the constant

        def fit(penalty: float) -> Doubles:
            others = grams.sum(axis=0) - grams + penalty * penalised
            return np.linalg.solve(others, moments.sum(axis=0) - moments)

        def held_out_error(weights: Doubles) -> float:
            return float((weights * (grams @ weights - 2 * moments)).sum())

        best = min(map(fit, _PENALTIES), key=held_out_error)
        self._weights = best[..., 0].T.astype(np.float32)  # [features, folds]

    def predict(self, steps: Records, actions: Floats, folds: NDArray[np.uint8]) -> Floats:
        by_fold = self._features(joint_inputs(self._spec, steps, actions)) @ self._weights
        return np.asarray(self._mean + by_fold[np.arange(len(steps)), folds])

    def _features(self, inputs: Floats) -> Floats:
        """If they are few, every product of an observed input and an action's is a feature too."""
        features = self._random_features(inputs)
        observed, acted = np.hsplit(self._random_features.standardised(inputs), [self._observed])
        if observed.shape[1] * acted.shape[1] > _MOST_PRODUCTS:
            return features
        products = observed[:, :, None] * acted[:, None, :]
        return np.hstack([features, products.reshape(len(inputs), -1)])
