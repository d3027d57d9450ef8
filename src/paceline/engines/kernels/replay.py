"""Many gradient steps on replayed experience in one call, which any number of threads share.

A minibatch is cut into shares, by its size alone. Each network's gradient on each share is a task,
and they are added in order, so the result does not depend on who does which.
"""

from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from paceline.engines.base import Floats, Indices
from paceline.engines.kernels.adam import Adam, step_segment, sum_segment
from paceline.engines.kernels.layers import ZERO, Net
from paceline.engines.kernels.target import BLOCK_ROWS, TARGET
from paceline.engines.kernels.team import NO_TASK, claim, finish
from paceline.engines.kernels.vectors import Pointer, at
from paceline.runtime.jit import compiled_method, inner, kernel


class ReplayModel(Protocol):
    """A NamedTuple of networks, their losses, the steps drawn, and one thread's working memory."""

    @compiled_method
    def differentiate_draws(
        self, group: int, first: int, count: int, share: Any, gradient: Floats, totals: Floats
    ) -> None:
        """For `count` draws from `first` on, at most BLOCK_ROWS: add their metrics to `totals`, and
        to `gradient` that of their loss for one `group` of parameters. Each counts for `share`."""


class Replayed(NamedTuple):
    """The slots of a ReplayBuffer, the fields of its Draws, and how to standardise features."""

    floats: Floats  # [slot]: the features that are kept as floats, then the action
    bytes: NDArray[np.uint8]  # the same memory
    float_columns: Indices
    byte_columns: Indices
    masks_at: int  # in a row of `bytes`
    bytes_at: int  # likewise, the features that are kept as bytes
    scaling: Floats  # the three rows of a Scaling
    slots: Indices
    followers: Indices
    returns: Floats
    discounts: Floats


class Schedule(NamedTuple):
    """The tasks of each gradient step: every group's shares, then sums, then Adam's steps."""

    after: Indices  # for every task of every step, how many must have finished before it begins
    shares: Indices  # the first row of each, and last the size of the minibatch
    groups: Indices  # [group that moves]: its number, its start and its stop
    segments: Indices  # Adam's, of those groups
    rates: NDArray[np.float64]  # of every group
    tracked: int  # the group that the target networks follow
    tau: float


@inner
def gather(net: Net, replayed: Replayed, slots: Indices, pitch: int) -> Pointer:
    """Put the standardised features in `slots` among the network's inputs, as [feature, row].
    Returns the place of its further inputs."""
    x, floats, table = at(net.activations, 0), replayed.floats, replayed.bytes
    float_columns, byte_columns = replayed.float_columns, replayed.byte_columns
    for r in range(len(slots)):
        for j in range(len(float_columns)):
            x[float_columns[j] * pitch + r] = floats[slots[r], j]
        for j in range(len(byte_columns)):
            x[byte_columns[j] * pitch + r] = table[slots[r], replayed.bytes_at + j]
    scaling = replayed.scaling
    for j in range(scaling.shape[1]):
        line, shift, scale, limit = at(x, j * pitch), scaling[0, j], scaling[1, j], scaling[2, j]
        for r in range(len(slots)):
            line[r] = min(max((line[r] - shift) * scale, -limit), limit)
    for r in range(len(slots), pitch):
        for j in range(net.widths[0]):
            x[j * pitch + r] = ZERO
    return at(x, scaling.shape[1] * pitch)


@inner
def copy_inputs(source: Net, target: Net, pitch: int) -> None:
    """As many as both networks have. Any more that the target has are 0."""
    given, x = at(source.activations, 0), at(target.activations, 0)
    shared = min(source.widths[0], target.widths[0]) * pitch
    for n in range(shared):
        x[n] = given[n]
    for n in range(shared, target.widths[0] * pitch):
        x[n] = ZERO


@kernel(nogil=True, variant=TARGET.name)
def descend(
    model: ReplayModel,
    schedule: Schedule,
    counters: Indices,
    adam: Adam,
    partials: Floats,
    targets: Floats,
    totals: Floats,
) -> None:
    """One thread's part. Each gradient task has a row of `totals`, as [step, task]: its metrics,
    and last the gradient's norm in the earliest group that moves."""
    shares, groups, segments = schedule.shares, schedule.groups, schedule.segments
    size, share_count = shares[-1], len(shares) - 1
    gradient_tasks = share_count * len(groups)
    task = claim(counters, schedule.after)
    while task != NO_TASK:
        step, place = divmod(task, gradient_tasks + 2 * len(segments))
        if place < gradient_tasks:
            group, share = groups[place // share_count], place % share_count
            gradient = partials[share - 1] if share else adam.gradient
            zeros = at(gradient, group[1])
            for n in range(group[2] - group[1]):
                zeros[n] = ZERO
            for row in range(shares[share], shares[share + 1], BLOCK_ROWS):
                first, count = step * size + row, min(BLOCK_ROWS, shares[share + 1] - row)
                model.differentiate_draws(
                    group[0], first, count, np.float32(1 / size), gradient, totals[step, place]
                )
        elif (place := place - gradient_tasks) < len(segments):
            sum_segment(adam, segments[place], partials, share_count - 1)
        else:
            segment = segments[place - len(segments)]
            number = adam.segments[segment, 2]
            norm = step_segment(
                adam, segment, schedule.rates[number], adam.steps[number] + step + 1
            )
            if place == len(segments):
                totals[step, 0, -1] = norm
            if number == schedule.tracked:
                _track(adam, segment, targets, np.float32(schedule.tau))
        finish(counters)
        task = claim(counters, schedule.after)


@inner
def _track(adam: Adam, segment: int, targets: Floats, tau: Any) -> None:
    start, stop = adam.segments[segment, 0], adam.segments[segment, 1]
    target, online = at(targets, start), at(adam.parameters, start)
    for n in range(stop - start):
        target[n] += tau * (online[n] - target[n])
