"""Minibatch gradient descent as a list of tasks, which any number of threads work through.

A minibatch is cut into blocks, and its gradient is the sum of theirs in order. A lone thread adds
each in place. Several write `partials`, and add those up segment by segment: the same additions.
"""

import math
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from paceline.engines.base import Floats, Indices
from paceline.engines.kernels.adam import Adam, step_segment, sum_segment
from paceline.engines.kernels.layers import ZERO
from paceline.engines.kernels.target import TARGET
from paceline.engines.kernels.team import NO_TASK, claim, finish
from paceline.engines.kernels.vectors import at
from paceline.runtime.jit import compiled_method, inner, kernel

# How far to go with each minibatch; and the kinds of task, of which each needs those before it.
MEASURE, GRADIENT, STEP = range(3)
_BLOCK, _SUM, _STEP = MEASURE, GRADIENT, STEP
_NEW_GRADIENT, _IN_PLACE = -2, -1  # where a block's gradient goes, if not to a row of `partials`


class Model(Protocol):
    """A NamedTuple of networks, their losses, their inputs, and one thread's working memory."""

    @compiled_method
    def differentiate_block(
        self, units: Indices, share: float, backpropagate: bool, gradient: Floats, totals: Floats
    ) -> None:
        """Add the block's metrics to `totals`, and perhaps the gradient of its part of the loss to
        `gradient`. Each step counts for `share` of the loss."""


class Schedule(NamedTuple):
    """The tasks of one pass over some units. Each field has an entry for every task."""

    after: Indices  # how many must have finished before it begins
    kinds: Indices
    minibatches: Indices
    firsts: Indices  # a block's first unit, or else the segment
    stops: Indices  # the unit after a block's last, or else how many partials a sum adds
    targets: Indices  # of a block's gradient
    steps: Indices  # in its minibatch


@kernel()
def plan_tasks(
    lengths: Indices, minibatches: int, block_steps: int, partials: int, segments: int, goal: int
) -> Indices:
    """A Schedule's fields, for units of these `lengths` in near-equal minibatches.

    With no `partials` the blocks add in place, so only one thread may work on the plan.
    """
    # Two blocks in a row have more than `block_steps`.
    most_blocks = 2 * lengths.sum() // block_steps + minibatches
    most_sums = (most_blocks // partials if partials else 0) + minibatches
    tasks = np.empty((7, most_blocks + (most_sums + minibatches) * segments), np.int64)
    count = after = 0
    for minibatch in range(minibatches):
        start = first = minibatch * len(lengths) // minibatches
        end, used = (minibatch + 1) * len(lengths) // minibatches, 0
        steps = lengths[start:end].sum()
        while first < end:
            stop, size = first + 1, lengths[first]
            while stop < end and size + lengths[stop] <= block_steps:
                stop, size = stop + 1, size + lengths[stop]
            target = _NEW_GRADIENT if first == start else used if partials else _IN_PLACE
            count = _add(tasks, count, (after, _BLOCK, minibatch, first, stop, target, steps))
            first, used = stop, used + (target >= 0 and goal != MEASURE)
            last_kind = goal if first == end else min(goal, _SUM * (0 < partials == used))
            for kind in range(_SUM, last_kind + 1):
                after = count
                for segment in range(segments):
                    count = _add(tasks, count, (after, kind, minibatch, segment, used, 0, steps))
                after, used = count, 0
    return tasks[:, :count].copy()


@inner
def _add(tasks: Indices, count: int, task: tuple[int, ...]) -> int:
    for field in range(len(task)):
        tasks[field, count] = task[field]
    return count + 1


@kernel(nogil=True, variant=TARGET.name)
def work_through(
    model: Model,
    plan: Schedule,
    counters: Indices,
    units: Indices,
    backpropagate: bool,
    adam: Adam,
    rates: NDArray[np.float64],
    partials: Floats,
    totals: Floats,
) -> None:
    """One thread's part of `plan`. A group whose rate is NaN stays as it is.

    Each task has a row of `totals`, for a block's metrics, and last the first group's norm.
    """
    task = claim(counters, plan.after)
    while task != NO_TASK:
        kind, first, stop = plan.kinds[task], plan.firsts[task], plan.stops[task]
        if kind == _BLOCK:
            target = plan.targets[task]
            gradient = adam.gradient if target < 0 else partials[target, : len(adam.gradient)]
            if backpropagate and target != _IN_PLACE:
                zeros = at(gradient, 0)
                for n in range(len(gradient)):
                    zeros[n] = ZERO
            share = 1 / plan.steps[task]
            model.differentiate_block(
                units[first:stop], share, backpropagate, gradient, totals[task]
            )
        elif kind == _SUM:
            sum_segment(adam, first, partials, stop)
        elif not math.isnan(rates[adam.segments[first, 2]]):
            group = adam.segments[first, 2]
            step = adam.steps[group] + plan.minibatches[task] + 1
            norm = step_segment(adam, first, rates[group], step)
            totals[task, -1] = norm * (first == 0)
        finish(counters)
        task = claim(counters, plan.after)
