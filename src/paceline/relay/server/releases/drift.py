"""Noticing that the traffic is no longer what the release was made for."""

from typing import Any, NamedTuple

import numpy as np

from paceline.data.model_spec import ModelSpec
from paceline.data.steps import Records
from paceline.engines.base import Floats
from paceline.relay.server.releases.history import Snapshot
from paceline.relay.server.releases.outcomes import Doubles
from paceline.runs.report.features import plain_features, row_features

_FEWEST_BLOCKS = 5  # of traffic, before it is known what is usual

_FEATURE_BLOCK = 200  # decisions that are checked together
_TAIL = 0.01  # a block's range leaves out this share at each end, so that no glitch widens it
_SLACK = 0.05  # a value may pass the range by this share of its width
_MOST_OUTSIDE = 0.1  # the share of a block that may lie outside the range
# The same few candidates are offered again and again, so a few new ones make up a large share.
_MOST_ROWS_OUTSIDE = 0.3
_SPREADS = 4  # by Chebyshev's inequality, less than _MOST_OUTSIDE of any distribution lies beyond
_NEW_BLOCKS = 25  # a value counts as new for this long, where the release has no range of its own
_BLOCKS_SHOWN = 10  # a feature is shown as drifting for this long after it last was
_MOST_NAMED = 10

_REWARD_BLOCK, _KEPT_REWARD_BLOCKS = 100, 512
_WINDOWS = 2 ** np.arange(7)  # how many of the latest blocks are compared with those before
_STANDARD_ERRORS = 5  # a fall must be this large, since it is looked for after every block
_FALL_BLOCKS = 80  # after this many, a lower reward is the usual one


class Drift(NamedTuple):
    """A feature that has left its range."""

    feature: str
    low: float
    high: float
    share_outside: float
    median: float  # of the values outside
    block: int  # the latest in which it was seen

    def __str__(self) -> str:
        return (
            f"{self.feature} is known from {self.low:.4g} to {self.high:.4g}, and now "
            f"{self.share_outside:.0%} of its values are outside that, around {self.median:.4g}"
        )


class FeatureWatch:
    """Learns each feature's range from the decisions, and finds those that leave a given range.

    A range is an array [2, features], of lows and highs. All candidates share their features.
    """

    def __init__(self, spec: ModelSpec) -> None:
        layout = spec.observations
        self._spec, self._names = spec, list[str]()
        width = layout.features
        if rows := layout.candidates:
            width = rows.context + rows.width
        self._pending = np.zeros(0, spec.step_type)
        self._blocks, self.drifting = 0, list[Drift]()
        self._older = np.array([[np.inf], [-np.inf]], np.float32).repeat(width, axis=1)
        self._newer = np.zeros((0, 2, width), np.float32)  # the ranges of the latest blocks

    @property
    def seen(self) -> Floats | None:
        """The range of all decisions so far, once there have been enough."""
        return _hull([self._older, *self._newer]) if self._blocks >= _FEWEST_BLOCKS else None

    def add(self, steps: Records, release: Snapshot | None) -> list[Drift]:
        """Check decisions against the range of the `release`, or else against that of earlier
        traffic. Returns the features that have begun to drift."""
        trained = self._range_of(release) if release else None
        known = {drift.feature for drift in self.drifting}
        # Join the raw bytes: NumPy joins records field by field, which is far slower.
        steps = np.frombuffer(self._pending.tobytes() + steps.tobytes(), steps.dtype)
        whole = len(steps) - len(steps) % _FEATURE_BLOCK
        for block in steps[:whole].reshape(-1, _FEATURE_BLOCK):
            self._check(block, trained)
        self._pending = steps[whole:]
        return [drift for drift in self.drifting if drift.feature not in known]

    def state(self) -> dict[str, Any]:
        ranges = {"older": self._older, "newer": self._newer}
        return {"blocks": self._blocks, "drifting": self.drifting, **ranges}

    def restore(self, state: dict[str, Any]) -> None:
        self._blocks, self._older, self._newer = state["blocks"], state["older"], state["newer"]
        self.drifting = [Drift(*fields) for fields in state["drifting"]]

    def _range_of(self, release: Snapshot) -> Floats | None:
        """For a policy that was trained elsewhere, its normaliser is all there is to go by."""
        shift, scale, limit = release.weights.scaling
        if release.ranges is not None or len(shift) != self._older.shape[1]:
            return release.ranges
        reach = np.where(np.isfinite(limit), _SPREADS / scale, np.inf)
        return np.array([shift - reach, shift + reach], np.float32)

    def _check(self, block: Records, trained: Floats | None) -> None:
        tables = [block["features"]]
        if rows := self._spec.observations.candidates:
            tables = [tables[0][:, : rows.context], rows.of(tables[0])[block["masks"]]]
        tables = [np.sort(table, axis=0) for table in tables]
        ends = np.hstack([table[[tail := int(_TAIL * len(table)), -1 - tail]] for table in tables])
        self._blocks += 1
        if trained is None and self._blocks > _FEWEST_BLOCKS:
            trained = self._older
        self.drifting = [d for d in self.drifting if self._blocks - d.block < _BLOCKS_SHOWN]
        if trained is not None:
            self._compare(tables, ends, trained)
        self._newer = np.concatenate([self._newer, ends[None]])
        if len(self._newer) > _NEW_BLOCKS or self._blocks <= _FEWEST_BLOCKS:
            self._older, self._newer = _hull([self._older, self._newer[0]]), self._newer[1:]

    def _compare(self, tables: list[Floats], ends: Floats, trained: Floats) -> None:
        slack = _SLACK * (trained[1].astype(float) - trained[0])
        lows, highs = trained[0] - slack, trained[1] + slack
        found, context = {drift.feature: drift for drift in self.drifting}, tables[0].shape[1]
        for column in np.flatnonzero((ends[0] < lows) | (ends[1] > highs)):
            is_context = column < context
            values = tables[0][:, column] if is_context else tables[1][:, column - context]
            outside = values[(values < lows[column]) | (values > highs[column])]
            share, name = len(outside) / len(values), self._name(int(column))
            if share > (_MOST_OUTSIDE if is_context else _MOST_ROWS_OUTSIDE):
                (low, high), median = trained[:, column].tolist(), float(outside[len(outside) // 2])
                found[name] = Drift(name, low, high, share, median, self._blocks)
        self.drifting = list(found.values())[:_MOST_NAMED]

    def _name(self, column: int) -> str:
        if not self._names:
            layout = self._spec.observations
            for name, _, categories in plain_features(layout):
                self._names += [name] if categories is None else [f"{name}={c}" for c in categories]
            if layout.candidates:
                self._names += [feature.name for feature in row_features(layout)]
        return self._names[column]


class Fall(NamedTuple):
    """The release's mean reward, before it fell and since."""

    before: float
    now: float
    blocks: int  # since it fell


class RewardWatch:
    """Finds a fall in the rewards of the release, beyond their usual ups and downs."""

    def __init__(self) -> None:
        self.fall: Fall | None = None
        self._pending = np.zeros(0)
        self._blocks = np.zeros((0, 2))  # each block's mean, and the variance of that mean

    def add(self, rewards: Doubles) -> Fall | None:
        """Returns the fall, if one has just been found."""
        rewards = np.concatenate([self._pending, rewards])
        count = len(rewards) // _REWARD_BLOCK
        blocks, self._pending = np.split(rewards, [count * _REWARD_BLOCK])
        if not count:
            return None
        blocks = blocks.reshape(count, _REWARD_BLOCK)
        new = np.column_stack([blocks.mean(axis=1), blocks.var(axis=1) / _REWARD_BLOCK])
        self._blocks = np.vstack([self._blocks, new])[-_KEPT_REWARD_BLOCKS:]
        if not self.fall:
            self.fall = self._find()
            return self.fall
        before, now, age = self.fall.before, self._blocks[-8:, 0].mean(), self.fall.blocks + count
        self.fall = Fall(before, float(now), age) if now < before and age < _FALL_BLOCKS else None
        return None

    def change_release(self) -> None:
        """Keep only the latest rewards, as a new release has a usual level of its own."""
        self._blocks = self._blocks[-_FEWEST_BLOCKS:]

    def state(self) -> dict[str, Any]:
        return {"blocks": self._blocks, "fall": self.fall}

    def restore(self, state: dict[str, Any]) -> None:
        self._blocks, self.fall = state["blocks"], state["fall"] and Fall(*state["fall"])

    def _find(self) -> Fall | None:
        means, variances = self._blocks.T
        windows = _WINDOWS[len(means) - _FEWEST_BLOCKS >= _WINDOWS]
        earlier, shifted = len(means) - windows, means - means[0]
        sums = np.cumsum([shifted, shifted**2, variances], axis=1)
        before, squares, variance_before = sums[:, earlier - 1] / earlier
        now, _, variance_now = (sums[:, -1:] - sums[:, earlier - 1]) / windows
        # Where outcomes come in runs, blocks differ more than their own variances suggest.
        variance = np.max([squares - before**2, variance_before, variance_now], axis=0)
        errors = np.sqrt(variance * (1 / windows + 1 / earlier)) + 1e-9 * abs(means[0])
        for place in np.flatnonzero(before - now > _STANDARD_ERRORS * errors):
            # A low that has been seen before, such as that of every night, is no news.
            span = min(windows[place], earlier[place])
            lows = np.convolve(shifted[: earlier[place]], np.ones(span) / span, "valid")
            if now[place] < lows.min() - errors[place]:
                self._blocks = self._blocks[earlier[place] :]
                return Fall(float(before[place] + means[0]), float(now[place] + means[0]), 0)
        return None


def _hull(ranges: list[Floats]) -> Floats:
    both = np.array(ranges)
    return np.array([both[:, 0].min(axis=0), both[:, 1].max(axis=0)])
