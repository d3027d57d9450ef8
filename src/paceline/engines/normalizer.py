"""Standardising inputs by their running statistics, to the bit alike for actors and learners."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from paceline.data.model_spec import ModelSpec
from paceline.data.sample_batch import SampleBatch
from paceline.data.spaces import Inputs
from paceline.data.spaces.observations import Part, channels_first
from paceline.data.weights import FEATURE_LIMIT, Scaling
from paceline.runtime.jit import kernel

Floats = NDArray[np.float32]
Clipped = dict[int, list[float]]  # by column, how far from the mean the values beyond the limit lay
Moments = tuple[int, NDArray[np.float64], NDArray[np.float64], Clipped]  # count, mean, variance

# A value is an outlier beyond this many times the spread of the others.
OUTLIER = 30.0
_PLAIN_LEAST_VARIANCE = 1e-8  # of moments that are not `robust`
# Clipped values recur if a column has had this many, within this many rows for each.
_RECURRING, _ROWS_FOR_EACH = 16, 2000
_ADOPTED_COUNT = 1_000_000
_IMAGE_SAMPLE = 1 << 19  # values of each batch


class RunningMoments:
    """The mean and variance of all rows so far. Columns that are not `tracked` pass unchanged.

    `robust` ones leave outliers out, and have no unit of their own. A run keeps the kind that it
    began with. If `anchored`, they keep their first mean, and measure the variance around that.
    """

    def __init__(self, tracked: NDArray[np.bool_]) -> None:
        self.tracked, self.robust, self.count = tracked, True, 0
        self.anchored = False
        self.foreign = False  # whether they come from another task, and have yet to meet this one
        self.mean, self.variance = np.zeros(len(tracked)), np.ones(len(tracked))
        # Room for rare values that recur, and the latest clipped ones with the `count` at each.
        self.least_spread = np.zeros(len(tracked))
        self._clipped: dict[int, list[list[float]]] = {}

    @property
    def blank(self) -> bool:
        """Whether it has yet to learn the units of its columns."""
        return self.robust and not self.count and bool(self.tracked.any())

    @staticmethod
    def plain_moments(rows: Floats) -> Moments:
        return len(rows), *_column_moments(rows)[:2], {}

    def measure(self, rows: Floats) -> Moments:
        mean, variance, reach = _column_moments(rows)
        known = np.sqrt(self.variance) * bool(self.count)
        clipped = self._find_clipped(rows, np.abs(mean - self.mean) + reach) if self.count else {}
        suspect = (
            self.tracked & self.robust & (reach > np.maximum(OUTLIER * known, 5 * variance**0.5))
        )
        for column in np.flatnonzero(suspect):
            kept = rows[inliers(rows[:, column], known[column]), column]
            mean[column], variance[column] = kept.mean(dtype=float), kept.var(dtype=float)
        return len(rows), mean, variance, clipped

    def merge(
        self, count: int, mean: NDArray[np.float64], variance: NDArray[np.float64], clipped: Clipped
    ) -> None:
        """Take in the moments of a batch, by the formula of Chan, Golub and LeVeque (1979)."""
        if self.foreign:
            # A column that now lies wholly beyond the limit would show the network a constant.
            gap = np.abs(mean - self.mean)
            lost = gap > FEATURE_LIMIT * np.sqrt(self.variance + self._least_variance())
            self.mean = np.where(lost, mean, self.mean)
            self.variance = np.where(lost & (variance > 0), variance, self.variance)
            self.foreign, self.least_spread, clipped = False, self.least_spread * ~lost, {}
        if self.anchored and self.robust and self.count:
            mean, variance = self.mean, variance + (mean - self.mean) ** 2
        self.count += count
        share, gap = count / self.count, mean - self.mean
        self.mean = self.mean + share * gap
        self.variance = (1 - share) * (self.variance + share * gap**2) + share * variance
        self._make_room_for(clipped)

    def scaling(self) -> Scaling:
        return Scaling(
            np.where(self.tracked, self.mean, 0).astype(np.float32),
            np.where(self.tracked, 1 / self._spread(), 1).astype(np.float32),
            np.where(self.tracked, FEATURE_LIMIT, np.inf).astype(np.float32),
        )

    def adopt(self, shift: Floats, scale: Floats) -> None:
        """Begin with a `scaling`, and leave it slowly: a trained network depends on it."""
        self.count, self.mean = _ADOPTED_COUNT, shift.astype(float)
        self.foreign = True
        self.variance = np.maximum(scale.astype(float) ** -2 - self._least_variance(), 0)

    def _spread(self) -> Any:
        return np.maximum(np.sqrt(self.variance + self._least_variance()), self.least_spread)

    def _find_clipped(self, rows: Floats, farthest: NDArray[np.float64]) -> Clipped:
        """`farthest` bounds each column's distances, so that most columns need no second look."""
        limits, clipped = FEATURE_LIMIT * self._spread(), {}
        for column in np.flatnonzero(self.tracked & (farthest > limits)).tolist():
            distances = np.abs(rows[:, column] - self.mean[column])
            clipped[column] = distances[distances > limits[column]][-_RECURRING:].tolist()
        return clipped

    def _make_room_for(self, clipped: Clipped) -> None:
        """Widen a column whose clipped values recur and differ, since a policy may have to tell
        them apart. One value that recurs, such as a code for "missing", loses nothing."""
        for column, distances in clipped.items():
            latest = self._clipped.get(column, []) + [[own, self.count] for own in distances]
            self._clipped[column] = latest = latest[-_RECURRING:]
            if len(latest) < _RECURRING or self.count - latest[0][1] > _RECURRING * _ROWS_FOR_EACH:
                continue
            nearest, *_, farthest, _freak = sorted(distance for distance, _ in latest)
            if farthest > 1.2 * nearest:
                self.least_spread[column] = farthest / FEATURE_LIMIT
                del self._clipped[column]

    def _least_variance(self) -> Any:
        """No spread is known more finely than float32 holds the mean."""
        return (2.0**-22 * self.mean) ** 2 + 1e-30 if self.robust else _PLAIN_LEAST_VARIANCE

    def state(self) -> dict[str, Any]:
        names = ("count", "mean", "variance", "robust", "foreign")
        clipped = [[column, latest] for column, latest in self._clipped.items()]
        own = {"least_spread": self.least_spread.copy(), "clipped": clipped}
        return {name: getattr(self, name) for name in names} | own

    def restore(self, state: dict[str, Any]) -> None:
        self.count, self.robust = int(state["count"]), bool(state.get("robust"))
        self.foreign = bool(state.get("foreign"))
        self.mean = state["mean"].reshape(self.mean.shape)
        self.variance = state["variance"].reshape(self.variance.shape)
        self.least_spread = np.array(state.get("least_spread", 0 * self.mean))
        self._clipped = dict(state.get("clipped", []))


class Normalizer:
    """The running statistics of one policy's features, global states, and images' channels."""

    def __init__(self, spec: ModelSpec, enabled: bool) -> None:
        continuous = spec.observations.continuous_columns() & spec.plain_features
        self.moments = {
            "features": RunningMoments(continuous & enabled),
            "states": RunningMoments(np.full(spec.state_size, enabled)),
        }
        self.images = {f"image_{i}": p for i, p in enumerate(spec.images) if spec.normalize_images}
        for name, part in self.images.items():
            channels = channels_first(part.leaf.space.shape)[1][0]
            self.moments[name] = RunningMoments(np.ones(channels, bool))

    @property
    def blank(self) -> bool:
        return any(moments.blank for moments in self.moments.values())

    def standardize(self, inputs: Inputs) -> Inputs:
        """Images are the model's to standardise, on its device."""
        return inputs._replace(
            features=standardize(inputs.features, *self.moments["features"].scaling()),
            states=standardize(inputs.states, *self.moments["states"].scaling()),
        )

    def measure(self, batch: SampleBatch) -> dict[str, Moments]:
        return {
            name: own.measure(_channels(batch, part) if part else batch.steps[name])
            for name, own in self.moments.items()
            if own.tracked.any() and len(batch)
            for part in [self.images.get(name)]
        }

    def merge(self, measured: dict[str, Moments]) -> None:
        for name, moments in measured.items():
            self.moments[name].merge(*moments)


def inliers(values: Floats, least_spread: float) -> NDArray[np.bool_]:
    """Which values lie within OUTLIER spreads of the median.

    The spread is that of the middle 96%. For a signal too sparse for that, it is its usual size.
    """
    low, middle, high = np.quantile(values, [0.02, 0.5, 0.98], method="nearest").astype(float)
    gaps = np.abs(values - middle)
    usual = np.median(gaps[gaps > 0]) if np.count_nonzero(gaps) > 2 else 0.0
    return np.asarray(gaps <= (OUTLIER * max(high - low, usual, least_spread) or np.inf))


def _channels(batch: SampleBatch, image: Part) -> Floats:
    """The pixels of some of the steps, as [pixel, channel]."""
    shape = image.leaf.space.shape
    axes, (channels, _, _) = channels_first(shape)
    steps = batch.steps[:: 1 + len(batch) * image.leaf.size // _IMAGE_SAMPLE]
    images = steps[image.field][:, image.columns].reshape(-1, *shape)
    last = [axis + 1 for axis in (*axes[-2:], *axes[:-2])]
    return np.array(images.transpose(0, *last).reshape(-1, channels), np.float32, order="C")


@kernel()
def standardize(features: Floats, shift: Floats, scale: Floats, limit: Floats) -> Floats:
    out = np.empty(features.shape, np.float32)
    for row in range(features.shape[0]):
        for column in range(features.shape[1]):
            value = (features[row, column] - shift[column]) * scale[column]
            out[row, column] = min(max(value, -limit[column]), limit[column])
    return out


@kernel()
def _column_moments(rows: Floats) -> tuple[Any, Any, Any]:
    """Each column's mean, variance, and farthest distance from its mean."""
    count, columns = rows.shape
    mean, variance, reach = np.zeros(columns), np.zeros(columns), np.zeros(columns)
    for row in range(count):
        for column in range(columns):
            mean[column] += rows[row, column]
    for column in range(columns):
        mean[column] /= count
    for row in range(count):
        for column in range(columns):
            gap = rows[row, column] - mean[column]
            variance[column] += gap * gap
            reach[column] = max(reach[column], abs(gap))
    for column in range(columns):
        variance[column] /= count
    return mean, variance, reach
