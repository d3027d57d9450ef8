"""Random features of an observation and an action. A model that is linear in them can be fitted
in closed form, and still follow curves and kinks."""

import numpy as np
from numpy.typing import NDArray

from paceline.data.model_spec import ModelSpec
from paceline.data.steps import Records
from paceline.engines.base import Floats

Doubles = NDArray[np.float64]

_MOST_LINEAR = 256  # inputs that also serve as features themselves
_SAMPLE_ROWS = 4096  # that set the inputs' scales
_LEAST_VARIANCE = 0.01  # Whitening stretches no direction by more than 1 / sqrt(this).


def observation_inputs(spec: ModelSpec, steps: Records) -> Floats:
    """What the steps observed. Of candidates, that is how many are legal and their mean."""
    features, candidates = steps["features"], spec.observations.candidates
    if not candidates:
        return np.asarray(features)
    legal = steps["masks"].astype(np.float32)
    counts = legal.sum(axis=1, keepdims=True)
    means = np.einsum("sr,srw->sw", legal, candidates.of(features)) / np.maximum(counts, 1)
    return np.hstack([features[:, : candidates.context], counts, means])


def action_inputs(spec: ModelSpec, steps: Records, actions: Floats) -> Floats:
    """The flat actions themselves, and each choice as one-hot. Of candidates, the chosen row."""
    if candidates := spec.observations.candidates:
        rows = candidates.of(steps["features"])
        return np.asarray(rows[np.arange(len(steps)), actions[:, 0].astype(int)])
    # A choice's number is an input too, since it is often an amount, such as an order's size.
    branches = enumerate(spec.actions.branches)
    return np.hstack([actions, *(actions[:, [i]] == np.arange(count) for i, count in branches)])


def joint_inputs(spec: ModelSpec, steps: Records, actions: Floats) -> Floats:
    return np.hstack([observation_inputs(spec, steps), action_inputs(spec, steps, actions)])


class RandomFeatures:
    """A constant, the standardised inputs, and `count` waves and kinks along random directions."""

    def __init__(self, inputs: Floats, count: int, random: np.random.Generator) -> None:
        """`inputs` [rows, width] are typical ones, which set the scales and the kinks' places."""
        sample = inputs[random.permutation(len(inputs))[:_SAMPLE_ROWS]].astype(float)
        spread = sample.std(axis=0)
        # Scaling would make a rare 1 huge, and a constant infinite.
        is_scaled = ~np.isin(sample, (0, 1)).all(axis=0) & (spread > 1e-7 * np.abs(sample[0]))
        self._mean = sample.mean(axis=0).astype(np.float32)
        self._spread = np.where(is_scaled, spread, 1).astype(np.float32)
        sample = (sample - self._mean) / self._spread

        shape = (sample.shape[1], count)
        directions = random.normal(size=shape) * random.lognormal(0, 0.7, shape)
        # A logger's action follows from what it saw, so the little that it explored lies along a
        # direction with hardly any variance. Whitening lets every other feature see that.
        scaled = sample[:, is_scaled]
        variances, axes = np.linalg.eigh(scaled.T @ scaled / len(scaled))
        whitening = axes / np.sqrt(variances + _LEAST_VARIANCE) @ axes.T
        directions[is_scaled, ::2] = whitening @ directions[is_scaled, ::2]
        projected = (sample @ directions).std(axis=0)
        directions /= np.where(projected > 1e-6, projected, 1)

        offsets = -(sample[random.integers(len(sample), size=count)] * directions.T).sum(axis=1)
        self._waves = waves = count // 2
        directions[:, :waves] *= np.exp(random.uniform(np.log(0.3), np.log(2), waves))
        offsets[:waves] = random.uniform(0, 2 * np.pi, waves)
        self._directions, self._offsets = directions.astype(np.float32), offsets.astype(np.float32)

    def standardised(self, inputs: Floats) -> Floats:
        return np.asarray((inputs - self._mean) / self._spread)

    def __call__(self, inputs: Floats) -> Floats:
        inputs = self.standardised(inputs)
        curves = inputs @ self._directions
        curves += self._offsets
        waves, kinks = curves[:, : self._waves], curves[:, self._waves :]
        np.cos(waves, out=waves)
        np.abs(kinks, out=kinks)
        return np.hstack([np.ones((len(inputs), 1), np.float32), inputs[:, -_MOST_LINEAR:], curves])
