"""Minibatch gradient descent as a list of tasks, which any number of threads work through.

A minibatch is cut into blocks, and its gradient is the sum of the blocks' gradients in order. The
first block writes the gradient itself. Later blocks write partial gradients, which further tasks
add to it segment by segment. A single thread may instead add each block in place. Both ways make
the same additions, so the result does not depend on the number of threads.
"""

from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from paceline.engines.base import Floats, Indices
from paceline.engines.kernels.adam import Adam, move_targets, step_segment, sum_segment
from paceline.engines.kernels.layers import ZERO
from paceline.engines.kernels.target import TARGET
from paceline.engines.kernels.team import NO_TASK, claim, finish
from paceline.engines.kernels.vectors import at
from paceline.runtime.jit import compiled_method, inner, kernel
from paceline.runtime.lean_calls import borrowed

# The goal for each minibatch: only its metrics, also its gradient, or also an Adam step.
MEASURE, GRADIENT, STEP = range(3)
# The kinds of task. Reaching a goal takes every kind whose number is at most the goal's.
_BLOCK, _SUM, _STEP = MEASURE, GRADIENT, STEP
# A block's destination: overwrite the gradient, add to it, or (if >= 0) fill that partial gradient.
_NEW_GRADIENT, _IN_PLACE = -2, -1


class Block(NamedTuple):
    """The part of a minibatch that one task runs through a Model."""

    network: int  # 0 for the actor and 1 for the critics, if the Model offers that choice
    units: Indices
    share: float  # the weight of each step in the minibatch's mean loss
    needs_gradient: bool
    # The network's span of the flat gradient. The actor's ends with the distribution's parameters.
    gradient: Floats
    totals: Floats  # the sums of the metrics


class Model(Protocol):
    """A NamedTuple of networks, their losses, their inputs, and one thread's working memory."""

    @compiled_method
    def differentiate_block(self, block: Block) -> None:
        """Add the block's metrics to its `totals`, and its loss's gradient to its `gradient`."""


class Tasks(NamedTuple):
    """A list of tasks, stored as one array for each field."""

    after: Indices  # how many tasks must have finished before this task begins
    kinds: Indices
    minibatches: Indices
    networks: Indices  # the network that a block differentiates
    firsts: Indices  # a block's first unit, or the segment of a sum or an Adam step
    stops: Indices  # the unit after a block's last, or how many partial gradients a sum adds
    destinations: Indices  # where a block's gradient goes
    steps: Indices  # the number of steps in the minibatch


class Stop(NamedTuple):
    """Ends the work early, after an epoch in which a metric's total is above `most`."""

    every: int  # the minibatches in an epoch
    metric: int  # a column of the totals
    most: float
    last: Indices  # one number: the last minibatch to do, which the kernel lowers to stop


class Schedule(NamedTuple):
    """Tasks, with everything that the threads which work on them share."""

    tasks: tuple[Indices, ...]  # the fields of the Tasks
    counters: Indices  # see team.py
    units: Indices
    spans: Indices  # for each network, the start and stop of the gradient that its blocks write
    needs_gradient: bool
    rates: NDArray[np.float64]  # the learning rate of each network
    max_norm: float
    tau: float  # how far the target networks move after an Adam step
    partials: Floats
    totals: Floats  # a row per task: a block's metrics, then an Adam step's gradient norm
    stop: tuple[Any, ...]  # the fields of the Stop


@kernel()
def cut_blocks(lengths: Indices, minibatches: int, block_steps: int) -> Indices:
    """Return the bounds of the blocks, for units of these lengths in near-equal minibatches.

    A block has at most `block_steps` steps, unless it is a single longer unit.
    """
    bounds, count, units = np.empty(len(lengths) + 1, np.int64), 0, len(lengths)
    for minibatch in range(minibatches):
        steps = block_steps  # so that the minibatch begins with a new block
        for unit in range(minibatch * units // minibatches, (minibatch + 1) * units // minibatches):
            if steps + lengths[unit] > block_steps:
                bounds[count], count, steps = unit, count + 1, 0
            steps += lengths[unit]
    bounds[count] = units
    return bounds[: count + 1]


@kernel()
def plan_tasks(
    lengths: Indices,
    bounds: Indices,
    minibatches: int,
    networks: Indices,
    segments: Indices,
    partials: int,
    goal: int,
) -> Indices:
    """Return the fields of the Tasks for the blocks with these `bounds`.

    Each block is one task for each of `networks`, and only `segments` are summed and stepped.
    Blocks are planned in rounds, each of which fills up to `partials` partial gradients. With no
    partial gradients the blocks add in place, so a network's blocks must not run side by side.
    """
    blocks = len(bounds) - 1
    rounds = minibatches + (blocks // partials if partials else 0)
    tasks = np.empty((8, blocks * len(networks) + 2 * rounds * len(segments)), np.int64)
    count = after = block = np.intp(0)
    for minibatch in range(minibatches):
        stop, last, steps = (minibatch + 1) * len(lengths) // minibatches, block, 0
        while bounds[last] < stop:
            last += 1
        for unit in range(bounds[block], stop):
            steps += lengths[unit]
        first_partial = block + 1  # the minibatch's first block needs no partial gradient
        while block < last:
            is_last_round = not partials or first_partial + partials >= last
            round_stop = last if is_last_round else first_partial + partials
            for network in networks:
                for b in range(block, round_stop):
                    row = b - first_partial if partials else _IN_PLACE
                    destination = _NEW_GRADIENT if b < first_partial else row
                    place = (network, bounds[b], bounds[b + 1], destination, steps)
                    count = _add_task(tasks, count, (after, _BLOCK, minibatch, *place))
            filled = round_stop - first_partial if partials else 0
            for kind in range(_SUM, goal + 1):
                if kind == _SUM or is_last_round:
                    after = count
                    for segment in segments:
                        place = (0, segment, filled, 0, 0)
                        count = _add_task(tasks, count, (after, kind, minibatch, *place))
                    after = count
            block = first_partial = round_stop
    return tasks[:, :count]


@inner
def _add_task(tasks: Indices, count: Any, fields: tuple[Any, ...]) -> Any:
    for field in range(len(fields)):
        tasks[field, count] = fields[field]
    return count + 1


@kernel(nogil=True, variant=TARGET.name)
def work_through(model: Model, schedule_fields: Any, adam_fields: Any) -> None:
    """Claim and do tasks on this thread, until the Schedule has none left.

    The Schedule and Adam come as plain tuples, which Numba accepts much faster than NamedTuples.
    """
    # Threads that count references to the same arrays would take cache lines from each other.
    model, schedule_fields, adam_fields = borrowed((model, schedule_fields, adam_fields))
    schedule, adam = Schedule(*schedule_fields), Adam(*adam_fields)
    tasks, totals, limit = Tasks(*schedule.tasks), schedule.totals, Stop(*schedule.stop)
    task = claim(schedule.counters, tasks.after)
    while task != NO_TASK:
        kind, first, stop = tasks.kinds[task], tasks.firsts[task], tasks.stops[task]
        minibatch = tasks.minibatches[task]
        if minibatch > limit.last[0]:
            pass
        elif kind == _BLOCK:
            network, destination = tasks.networks[task], tasks.destinations[task]
            whole = adam.gradient if destination < 0 else schedule.partials[destination]
            gradient = whole[schedule.spans[network, 0] : schedule.spans[network, 1]]
            if schedule.needs_gradient and destination != _IN_PLACE:
                zeros = at(gradient, 0)
                for n in range(len(gradient)):
                    zeros[n] = ZERO
            units, share = schedule.units[first:stop], 1 / tasks.steps[task]
            block = Block(network, units, share, schedule.needs_gradient, gradient, totals[task])
            model.differentiate_block(block)
        elif kind == _SUM:
            sum_segment(adam, first, schedule.partials, stop)
        else:
            network = adam.segments[first, 2]
            step = adam.steps[network] + minibatch + 1
            norm = step_segment(adam, first, schedule.rates[network], schedule.max_norm, step)
            if tasks.kinds[task - 1] == _SUM:  # the first segment reports its network's norm
                totals[task, -1] = norm
                if (minibatch + 1) % limit.every == 0:
                    total, earlier = 0.0, task - 1
                    while earlier >= 0 and tasks.minibatches[earlier] > minibatch - limit.every:
                        total, earlier = total + totals[earlier, limit.metric], earlier - 1
                    if total > limit.most:
                        limit.last[0] = minibatch
            if schedule.tau:
                move_targets(adam, first, schedule.tau)
        finish(schedule.counters)
        task = claim(schedule.counters, tasks.after)
