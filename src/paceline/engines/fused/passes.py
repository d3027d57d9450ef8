"""Passes over a batch: planning their tasks, and giving them to threads."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from paceline.engines.base import Floats, Indices, Metrics
from paceline.engines.kernels.adam import Adam, step_group
from paceline.engines.kernels.descent import (
    MEASURE,
    STEP,
    Model,
    Schedule,
    plan_tasks,
    work_through,
)
from paceline.engines.kernels.layers import aligned
from paceline.engines.kernels.team import new_counters

_PARTIALS_A_THREAD = 4
_NO_PARTIALS = np.zeros((0, 0), np.float32)


class Trainable:
    """Parameters that one Model's gradient covers, with their optimiser."""

    block_steps: int  # the most in a block, unless one unit has more
    adds_in_place: bool  # whether a block adds to each element of the gradient only once

    def __init__(self, initial: Floats, group_stops: tuple[int, ...], max_norm: float | None):
        self.adam = Adam.over(initial, group_stops, max_norm)
        self.parameters, self.gradient = self.adam.parameters, self.adam.gradient
        self._partials = _NO_PARTIALS

    def step_group(self, group: int, rate: float) -> float:
        """Follow `gradient`. Returns its norm before clipping."""
        return step_group(self.adam, group, rate, _NO_PARTIALS)

    def partials(self, threads: int) -> Floats:
        """Room for the gradients of the blocks that are worked on side by side."""
        return self._room_for(
            0 if threads == 1 and self.adds_in_place else _PARTIALS_A_THREAD * threads
        )

    def set_max_grad_norm(self, limit: float | None) -> None:
        self.adam = self.adam._replace(max_norm=limit or math.inf)

    def state(self) -> dict[str, NDArray[Any]]:
        return {name: array.copy() for name, array in self._arrays().items()}

    def restore(self, state: dict[str, NDArray[Any]]) -> None:
        for name, array in self._arrays().items():
            array[:] = state[name]

    def _room_for(self, count: int) -> Floats:
        if len(self._partials) < count:
            # A tile may reach past a gradient's end, and must not reach another thread's.
            self._partials = aligned(count, len(self.gradient) // 64 * 64 + 128)
        return self._partials[:count]

    def _arrays(self) -> dict[str, NDArray[Any]]:
        return {
            "parameters": self.parameters,
            "first_moments": self.adam.first_moments,
            "second_moments": self.adam.second_moments,
            "adam_steps": self.adam.steps,
        }


class Pass:
    """One Trainable's pass over `units` of these `lengths`, with a Model for each thread.

    Make its `calls`, side by side or in turn, and then `finish` it.
    """

    def __init__(
        self,
        trainable: Trainable,
        models: Sequence[Model],
        metrics: Sequence[str],
        units: Indices,
        lengths: Indices,
        goal: int = MEASURE,
        minibatches: int = 1,
        rates: Sequence[float] = (),
    ) -> None:
        """`rates` has one for each group of parameters, NaN for those that stay."""
        adam, partials = trainable.adam, trainable.partials(len(models))
        sizes = (minibatches, trainable.block_steps, len(partials), len(adam.segments))
        plan, counters = Schedule(*plan_tasks(lengths, *sizes, goal)), new_counters()
        self._adam, self._metrics, self._lengths = adam, metrics, lengths
        self._rates, self._updates = np.array(rates, float), minibatches * (goal == STEP)
        self._totals = np.zeros((len(plan.after), len(metrics) + 1), np.float32)
        shared = (plan, counters, units, goal != MEASURE, adam, self._rates, partials, self._totals)
        self.calls: list[Callable[[], None]] = [partial(work_through, m, *shared) for m in models]

    def finish(self) -> tuple[Metrics, float]:
        """The means of the metrics, and of the first group's gradient norm."""
        *totals, norms = self._totals.sum(axis=0, dtype=float).tolist()
        steps = int(self._lengths.sum())
        metrics = {name: total / steps for name, total in zip(self._metrics, totals, strict=True)}
        if not self._updates:
            return metrics, math.nan
        self._adam.steps[~np.isnan(self._rates)] += self._updates
        return metrics, norms / self._updates
