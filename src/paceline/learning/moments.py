"""Running means and variances."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from paceline.engines.base import Floats
from paceline.jit import kernel
from paceline.weights import FEATURE_LIMIT, Scaling

_LEAST_VARIANCE = 1e-8


class RunningMoments:
    """Of every row seen so far, by column. Columns that are not `tracked` pass unchanged."""

    def __init__(self, tracked: NDArray[np.bool_]) -> None:
        self._tracked = tracked
        self._count = 0
        self._mean, self._variance = np.zeros(len(tracked)), np.ones(len(tracked))

    def update(self, rows: Floats) -> None:
        if self._tracked.any():
            self.merge(*moments_of(rows))

    def merge(self, count: int, mean: NDArray[np.float64], variance: NDArray[np.float64]) -> None:
        """Take in the moments of a batch, by Chan's formula."""
        self._count += count
        share, gap = count / self._count, mean - self._mean
        self._mean = self._mean + share * gap
        self._variance = (1 - share) * (self._variance + share * gap**2) + share * variance

    def scaling(self) -> Scaling:
        scale = 1 / np.sqrt(self._variance + _LEAST_VARIANCE)
        return Scaling(
            np.where(self._tracked, self._mean, 0).astype(np.float32),
            np.where(self._tracked, scale, 1).astype(np.float32),
            np.where(self._tracked, FEATURE_LIMIT, np.inf).astype(np.float32),
        )

    def state(self) -> dict[str, Any]:
        return {"count": self._count, "mean": self._mean, "variance": self._variance}

    def restore(self, state: dict[str, Any]) -> None:
        self._count = int(state["count"])
        self._mean = state["mean"].reshape(self._mean.shape)
        self._variance = state["variance"].reshape(self._variance.shape)


def moments_of(rows: Floats) -> tuple[int, NDArray[np.float64], NDArray[np.float64]]:
    """The number of rows, and each column's mean and variance."""
    mean, variance = np.zeros((2, rows.shape[1]))
    _column_moments(rows, mean, variance)
    return len(rows), mean, variance


@kernel()
def _column_moments(rows: Floats, mean: NDArray[np.float64], variance: NDArray[np.float64]) -> None:
    count, columns = rows.shape
    for row in range(count):
        for column in range(columns):
            mean[column] += rows[row, column]
    for column in range(columns):
        mean[column] /= count
    for row in range(count):
        for column in range(columns):
            gap = rows[row, column] - mean[column]
            variance[column] += gap * gap
    for column in range(columns):
        variance[column] /= count
