"""Standardising inputs by their running statistics. Actors and learners get identical bits."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from paceline.data.model_spec import ModelSpec
from paceline.data.sample_batch import SampleBatch
from paceline.data.spaces import Inputs
from paceline.data.spaces.candidates import CandidateRows
from paceline.data.spaces.grids import Grid
from paceline.data.spaces.observations import Part, channels_first
from paceline.data.steps import Flags
from paceline.data.weights import FEATURE_LIMIT, Scaling
from paceline.runtime.jit import inner, kernel

Floats = NDArray[np.float32]
Doubles = NDArray[np.float64]

# A value is an outlier if it lies more than this many spreads from the median: see `_inliers`.
OUTLIER = 30.0
# A column is clipped "often" if _FREQUENT_CLIPS of its values are clipped within _WITHIN_ROWS rows.
_FREQUENT_CLIPS, _WITHIN_ROWS = 16, 32_000
_ADOPTED_COUNT = 1_000_000  # the `count` of rows given to statistics taken from a trained policy
_IMAGE_SAMPLE = 1 << 19  # about this many pixel values of each batch are measured


class BatchMoments(NamedTuple):
    """The statistics of one batch, by column."""

    rows: int
    mean: Doubles
    variance: Doubles
    # For each column that had values clipped: their distances from the running mean.
    clipped: dict[int, list[float]]


class RunningMoments:
    """The mean and variance of each column over all rows so far, with outliers left out.

    Columns that are not `tracked` reach the network unchanged.
    """

    def __init__(self, tracked: NDArray[np.bool_]) -> None:
        self.tracked, self.count = tracked, 0
        self.anchored = False  # whether the first mean is kept, and the variance measured around it
        self.foreign = False  # whether all rows so far came from another task
        self.mean, self.variance = np.zeros(len(tracked)), np.ones(len(tracked))
        # A floor under each column's spread, which is raised if the column is clipped too often.
        self.least_spread = np.zeros(len(tracked))
        # Each column's latest clipped values, as [distance from the mean, `count` at that time].
        self._clipped: dict[int, list[list[float]]] = {}

    @property
    def blank(self) -> bool:
        """Whether there are columns to track, and no rows have been merged yet."""
        return not self.count and bool(self.tracked.any())

    def measure(self, rows: Floats, first: int = 0) -> BatchMoments:
        """A batch's statistics without its outliers. Nothing changes until they are merged.

        `rows` may have only some of the columns, which then begin at column `first`.
        """
        # The kernel would be compiled once more for rows that are a view into steps.
        mean, variance, reach = column_moments(np.ascontiguousarray(rows))
        columns = slice(first, first + len(mean))
        known_spread, clipped = np.zeros_like(mean), {}
        if self.count:
            known_spread = np.sqrt(self.variance[columns])
            clipped = self._find_clipped(rows, columns, np.abs(mean - self.mean[columns]) + reach)
        may_have_outliers = reach > np.maximum(OUTLIER * known_spread, 5 * variance**0.5)
        for column in np.flatnonzero(self.tracked[columns] & may_have_outliers):
            kept = rows[_inliers(rows[:, column], known_spread[column]), column]
            mean[column], variance[column] = kept.mean(dtype=float), kept.var(dtype=float)
        return BatchMoments(len(rows), mean, variance, clipped)

    def merge(self, batch: BatchMoments) -> None:
        """Take in the moments of a batch, by the formula of Chan, Golub and LeVeque (1979)."""
        rows, mean, variance, clipped = batch
        if self.foreign:
            # If the new task's values of a column would all be clipped, the network would see a
            # constant. Such a column takes the batch's statistics in place of the old ones.
            gap = np.abs(mean - self.mean)
            moved = gap > FEATURE_LIMIT * np.sqrt(self.variance + self._least_variance())
            self.mean = np.where(moved, mean, self.mean)
            self.variance = np.where(moved & (variance > 0), variance, self.variance)
            self.foreign, self.least_spread, clipped = False, self.least_spread * ~moved, {}
        if self.anchored and self.count:
            mean, variance = self.mean, variance + (mean - self.mean) ** 2
        self.count += rows
        share, gap = rows / self.count, mean - self.mean
        self.mean = self.mean + share * gap
        self.variance = (1 - share) * (self.variance + share * gap**2) + share * variance
        self._widen_if_often_clipped(clipped)

    def scaling(self) -> Scaling:
        return Scaling(
            np.where(self.tracked, self.mean, 0).astype(np.float32),
            np.where(self.tracked, 1 / self._spread(), 1).astype(np.float32),
            np.where(self.tracked, FEATURE_LIMIT, np.inf).astype(np.float32),
        )

    def adopt(self, shift: Floats, scale: Floats) -> None:
        """Start from a trained policy's scaling. The policy depends on this scaling, so the
        statistics get a large count and move only slowly."""
        self.count, self.mean, self.foreign = _ADOPTED_COUNT, shift.astype(float), True
        self.variance = np.maximum(scale.astype(float) ** -2 - self._least_variance(), 0)

    def state(self) -> dict[str, Any]:
        return {
            **{name: getattr(self, name) for name in ("count", "mean", "variance", "foreign")},
            "least_spread": self.least_spread.copy(),
            "clipped": [[column, latest] for column, latest in self._clipped.items()],
            "robust": True,  # marks the format: see `restore`
        }

    def restore(self, state: dict[str, Any]) -> None:
        self.count, self.foreign = int(state["count"]), bool(state.get("foreign"))
        self.mean = state["mean"].reshape(self.mean.shape)
        self.variance = state["variance"].reshape(self.variance.shape)
        self.least_spread = np.array(state.get("least_spread", np.zeros_like(self.mean)))
        self._clipped = dict(state.get("clipped", []))
        if not state.get("robust"):
            # Release 0.1 added 1e-8 to the variance at each use. Adding it once keeps the scaling.
            self.variance = self.variance + 1e-8

    def _spread(self) -> Doubles:
        return np.maximum(np.sqrt(self.variance + self._least_variance()), self.least_spread)

    def _least_variance(self) -> Doubles:
        """A floor under the variance: a spread below float32's resolution at the mean is noise."""
        return (2.0**-22 * self.mean) ** 2 + 1e-30

    def _find_clipped(
        self, rows: Floats, columns: slice, farthest: Doubles
    ) -> dict[int, list[float]]:
        """The distances from the mean of the latest values that the scaling would clip, by column.

        `farthest` is an upper bound on each column's distances, so most columns can be skipped.
        """
        limits, clipped = FEATURE_LIMIT * self._spread()[columns], {}
        for index in np.flatnonzero(self.tracked[columns] & (farthest > limits)).tolist():
            column = columns.start + index
            distances = np.abs(rows[:, index] - self.mean[column])
            clipped[column] = distances[distances > limits[index]][-_FREQUENT_CLIPS:].tolist()
        return clipped

    def _widen_if_often_clipped(self, clipped: dict[int, list[float]]) -> None:
        """Widen a column whose clipped values are frequent and differ, since a policy may have to
        tell them apart. Clipping one recurring value, such as a code for "missing", loses nothing.
        """
        for column, distances in clipped.items():
            latest = self._clipped.get(column, []) + [[value, self.count] for value in distances]
            self._clipped[column] = latest = latest[-_FREQUENT_CLIPS:]
            if len(latest) < _FREQUENT_CLIPS or self.count - latest[0][1] > _WITHIN_ROWS:
                continue
            nearest, *_, farthest, _possible_glitch = sorted(distance for distance, _ in latest)
            if farthest > 1.2 * nearest:
                self.least_spread[column] = farthest / FEATURE_LIMIT
                del self._clipped[column]


class Normalizer:
    """The running statistics of one policy's features, global states, and images' channels."""

    def __init__(self, spec: ModelSpec, enabled: bool) -> None:
        self._spec = spec
        self.moments = {
            "features": RunningMoments(spec.standardized_features & enabled),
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
        """Pixels pass unchanged: the model standardises images itself, on its device."""
        inputs = standardize_features(self._spec, inputs, self.moments["features"].scaling())
        return inputs._replace(states=standardize(inputs.states, *self.moments["states"].scaling()))

    def measure(self, batch: SampleBatch) -> dict[str, BatchMoments]:
        measured = {}
        for name, moments in self.moments.items():
            if not (moments.tracked.any() and len(batch)):
                continue
            if name == "features" and self._spec.scores_rows:
                measured[name] = _measure_candidates(moments, batch, self._spec.candidate_rows)
            else:
                image = self.images.get(name)
                rows = _sample_pixels(batch, image) if image else batch.steps[name]
                measured[name] = moments.measure(rows)
                if name == "features":
                    _pool_over_cells(measured[name], self._spec.grids)
        return measured

    def merge(self, measured: dict[str, BatchMoments]) -> None:
        for name, moments in measured.items():
            self.moments[name].merge(moments)


def standardize_features(
    spec: ModelSpec, inputs: Inputs, scaling: Sequence[Floats] | Floats
) -> Inputs:
    """Standardise the features. Candidates share their scaling, and absent ones become zeros."""
    if not spec.scores_rows:
        return inputs._replace(features=standardize(inputs.features, *scaling))
    context = spec.candidate_rows.context
    features = _standardize_candidates(inputs.features, inputs.masks, context, np.array(scaling))
    return inputs._replace(features=features)


def _measure_candidates(
    moments: RunningMoments, batch: SampleBatch, layout: CandidateRows
) -> BatchMoments:
    """The statistics of the steps' context, and then those of all their legal rows together."""
    features = batch.steps["features"]
    context = moments.measure(features[:, : layout.context])
    rows = moments.measure(layout.of(features)[batch.steps["masks"]], layout.context)
    mean, variance = np.r_[context.mean, rows.mean], np.r_[context.variance, rows.variance]
    return BatchMoments(len(batch), mean, variance, context.clipped | rows.clipped)


def _pool_over_cells(moments: BatchMoments, grids: Sequence[Grid]) -> None:
    """Give all cells of a grid the statistics of their channel, so a filter sees them alike."""
    for grid in grids:
        shape = (grid.planes, -1, grid.depth)
        mean, variance = (part[grid.columns].reshape(shape) for part in moments[1:3])
        pooled = mean.mean(axis=1, keepdims=True)
        variance[:] = (variance + (mean - pooled) ** 2).mean(axis=1, keepdims=True)
        mean[:] = pooled
        if moments.clipped:
            columns = np.arange(grid.columns.start, grid.columns.stop).reshape(shape)
            for channel in columns.transpose(0, 2, 1).reshape(-1, columns.shape[1]).tolist():
                if distances := [d for column in channel for d in moments.clipped.get(column, ())]:
                    moments.clipped.update(dict.fromkeys(channel, distances[-_FREQUENT_CLIPS:]))


def _inliers(values: Floats, least_spread: float) -> NDArray[np.bool_]:
    """Which values lie within OUTLIER spreads of the median.

    The spread is the range of the middle 96% of the values. That is 0 for a sparse signal, so the
    spread is also at least the typical distance of those values that differ from the median.
    """
    low, middle, high = np.quantile(values, [0.02, 0.5, 0.98], method="nearest").astype(float)
    gaps = np.abs(values - middle)
    usual = np.median(gaps[gaps > 0]) if np.count_nonzero(gaps) > 2 else 0.0
    return np.asarray(gaps <= (OUTLIER * max(high - low, usual, least_spread) or np.inf))


def _sample_pixels(batch: SampleBatch, image: Part) -> Floats:
    """An image's pixels in evenly spaced steps of the batch, as [pixel, channel]."""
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
def _standardize_candidates(
    features: Floats, masks: Flags, context: int, scaling: Floats
) -> Floats:
    out, width = np.zeros(features.shape, np.float32), scaling.shape[1] - context
    for step in range(len(features)):
        for j in range(context):
            out[step, j] = standardized(features[step, j], scaling, j)
        for slot in range(masks.shape[1]):
            if masks[step, slot]:
                for j in range(context, context + width):
                    column = slot * width + j
                    out[step, column] = standardized(features[step, column], scaling, j)
    return out


@inner
def standardized(value: Any, scaling: Floats, column: int) -> Any:
    """One value of a `column`, under a Scaling that has been stacked into one array."""
    limit = scaling[2, column]
    return min(max((value - scaling[0, column]) * scaling[1, column], -limit), limit)


@kernel()
def column_moments(rows: Floats) -> tuple[Doubles, Doubles, Doubles]:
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
