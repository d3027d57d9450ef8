"""Warnings about observations and rewards that are valid, but probably not what was meant."""

import numpy as np
from numpy.typing import NDArray

from paceline.data.model_spec import OWN_MODEL, ModelSpec
from paceline.data.sample_batch import SampleBatch
from paceline.data.spaces.observations import Part
from paceline.data.spaces.tree import name_of

_MOST_VALUES = 1 << 16  # about this many numbers of a batch are checked
_FIRST_BATCHES, _THEN_EVERY = 32, 8
_FLOAT32_STEP = 2.0**-23  # the gap between neighbouring float32 values, relative to their size
_REWARD_OFFSET = 200  # warn if the rewards' mean is this many times their range


class DataChecks:
    """Checks one policy's first 32 batches, and then every eighth. Each warning is given once."""

    def __init__(self, spec: ModelSpec) -> None:
        self._spec, self._said, self._batches = spec, set[tuple[str, str]](), 0
        self._bounds = [(p, p.leaf.bounds()) for p in spec.observations.parts if p.codes is None]

    def notices(self, batch: SampleBatch) -> list[str]:
        self._batches += 1
        if self._batches > _FIRST_BATCHES and self._batches % _THEN_EVERY:
            return []
        warnings = {("rewards", ""): _reward_offset(batch)}
        steps = batch.steps[:: 1 + batch.steps.nbytes // 4 // _MOST_VALUES]
        for part, bounds in self._bounds:
            values = steps[part.field][:, part.columns]
            if len(values) > 1 and values.size:
                path = name_of(part.leaf.path)
                name = f"The observation at {path!r}" if path else "The observation"
                columns = np.array(values.T, order="C")  # NumPy reduces fastest along rows
                seen = np.array([columns.min(axis=1), columns.max(axis=1)], float)
                for check in (self._outside, self._rounded, self._dim):
                    if fault := check(part, bounds, seen):
                        warnings[check.__name__, path] = f"{name} {fault}"
        new = {key: text for key, text in warnings.items() if text and key not in self._said}
        self._said.update(new)
        return list(new.values())

    def _outside(self, part: Part, bounds: NDArray[np.float64], seen: NDArray[np.float64]) -> str:
        """Warn of values outside the space. Floats get slack, as simulators often overshoot."""
        low, high = bounds
        loose = part.leaf.space.dtype.kind == "f"
        slack = (high - low) * (0.5 if part in self._spec.images else 10) if loose else 0
        outside = np.array([seen[0] < low - slack, seen[1] > high + slack])
        if not outside.any():
            return ""
        return (
            f"holds {seen[outside][0]:g}, which is outside its space, {part.leaf.space}. It is "
            "used as it is. Correct the space, or the values."
        )

    def _rounded(self, part: Part, bounds: NDArray[np.float64], seen: NDArray[np.float64]) -> str:
        size = np.abs(seen).max(axis=0)
        lost = (size > 1e5) & (seen[1] - seen[0] < 8 * _FLOAT32_STEP * size)
        if part.leaf.space.dtype.itemsize < 4 or not lost.any():
            return ""
        index = int(lost.argmax())
        return (
            f"stays near {size[index]:g} at flat index {index}, where float32 cannot hold changes "
            f"below {size[index] * _FLOAT32_STEP:.2g}. If they matter, subtract the offset."
        )

    def _dim(self, part: Part, bounds: NDArray[np.float64], seen: NDArray[np.float64]) -> str:
        if not part.is_image or self._spec.normalize_images:
            return ""
        if not 0 < 8 * np.ptp(seen) < bounds.max():
            return ""
        fix = "Rescale it" if self._spec.model == OWN_MODEL else "Train with normalize_images"
        return (
            f"has values from {seen.min():g} to {seen.max():g} only, and the model divides them by "
            f"{bounds.max():g}, so sees next to nothing. {fix}, or narrow the space."
        )


def _reward_offset(batch: SampleBatch) -> str:
    """Warn of a large constant in the rewards: with uncertain episode lengths, it acts as noise."""
    rewards = batch.column("rewards")[~batch.ends()]
    if len(rewards) < 2 or not 0 < _REWARD_OFFSET * np.ptp(rewards) < abs(rewards.mean()):
        return ""
    return (
        f"The rewards lie between {rewards.min():.9g} and {rewards.max():.9g}, so their offset "
        "can drown their differences. Unless it is meant to reward or punish long episodes, "
        "subtract it."
    )
