"""The fused engine's Networks, and the Scheduler that runs their gradient steps on threads."""

import math
from collections.abc import Sequence
from functools import cache, partial
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from paceline.data.layers import CRITIC
from paceline.data.model_spec import ModelSpec
from paceline.engines.base import GRAD_NORM, NETWORKS, Floats, Indices, Metrics, Rates
from paceline.engines.interface import Limit
from paceline.engines.kernels.adam import Adam, step_network
from paceline.engines.kernels.layers import aligned
from paceline.engines.kernels.scheduler import (
    MEASURE,
    STEP,
    Model,
    Schedule,
    Stop,
    plan_tasks,
    work_through,
)
from paceline.engines.kernels.team import new_counters
from paceline.engines.models import initial_parameters
from paceline.engines.networks import Networks
from paceline.options import EngineOptions
from paceline.runtime.machine import usable_cores
from paceline.runtime.threads import ThreadTeam

if TYPE_CHECKING:
    from torch import Tensor


class FusedNetworks(Networks):
    """Networks whose arrays the kernels change in place."""

    def __init__(self, spec: ModelSpec, options: EngineOptions, seed: int) -> None:
        super().__init__(spec, options)
        self.spans = dict(zip(NETWORKS, (spec.layers.actor, spec.layers.critic), strict=True))
        self.adam = adam = Adam.over(initial_parameters(spec, seed), list(self.spans.values()))
        self.arrays: dict[str, NDArray[Any]] = adam._asdict() | {"adam_steps": adam.steps}
        self.arrays |= {name: adam.parameters[at] for name, at in spec.layers.parameters.items()}

    def read(self, name: str) -> NDArray[Any]:
        return self.arrays[name].copy()

    def write(self, name: str, values: NDArray[Any] | float) -> None:
        self.arrays[name][:] = values

    def step(self, gradient: "Floats | Tensor", rates: Rates) -> float:
        self.adam.gradient[:] = gradient
        norms = [
            step_network(self.adam, number, rates[name], self.max_grad_norm or math.inf)
            for number, name in enumerate(NETWORKS)
            if name in rates
        ]
        return norms[0]


class Work(NamedTuple):
    """One call's `units`, to be cut into minibatches, and its `goal`: MEASURE, GRADIENT or STEP."""

    goal: int
    units: Indices
    lengths: Indices  # the number of steps in each of the units
    minibatches: int = 1
    rates: Rates = MappingProxyType({})
    epochs: int = 1  # how many passes over one batch the units and minibatches make up
    limit: Limit | None = None


class Job(NamedTuple):
    """The part of the Work for networks that step together. Two jobs never wait for each other."""

    models: Sequence[Model]  # one for each thread
    networks: Sequence[str]  # in the order in which their blocks begin
    bounds: Indices  # where each block starts in `Work.units`, and where the last one stops
    partials: int  # how many blocks may have a gradient of their own at a time
    joint: bool = False  # whether a model differentiates all networks in one call


class Scheduler:
    """Plans Jobs as tasks, and runs them on a team of threads."""

    def __init__(self, networks: FusedNetworks, threads: int | None) -> None:
        self.networks, self._fixed_threads, self._cores = networks, threads, usable_cores()
        self.team = ThreadTeam("paceline-learner")
        self._partials = np.zeros((0, 0), np.float32)
        self._places = cache(partial(_find_places, networks))
        # A critic that steps beside the actor gets a gradient buffer of its own, in which its part
        # starts on a cache line. In one buffer the two threads would take lines from each other.
        size, padding = len(networks.adam.gradient), -networks.spans[CRITIC].start % 16
        self._critic_adam = networks.adam._replace(gradient=aligned(padding + size)[padding:])

    def count_threads(self, worthwhile: int, jobs: int = 1) -> int:
        """Return the user's number of threads, or else as many as the work and the cores allow."""
        threads = max(1, min(self._cores, worthwhile))
        # A job with fewer threads than another job would keep that job waiting.
        return self._fixed_threads or threads - threads % jobs or 1

    def run(
        self, jobs: Sequence[Job], work: Work, names: Sequence[str], threads: int
    ) -> tuple[Metrics, dict[str, int]]:
        """Do the work in each job. `names` names the metrics whose totals the models add up.

        Returns the means of those totals and, if the goal is STEP, the first job's GRAD_NORM. Also
        returns how many epochs each network took, if the limit stopped it.
        """
        goal, units, lengths, minibatches, rates, epochs, limit = work
        adam, max_norm = self.networks.adam, self.networks.max_grad_norm or math.inf
        step_rates = np.array([rates.get(name, 0.0) for name in NETWORKS], float)
        settings = (goal != MEASURE, step_rates, max_norm, float(self.networks.tau))
        partials = self._partial_gradients(max(job.partials for job in jobs))
        steps, metric, most = int(lengths.sum()), 0, math.inf
        if limit:
            metric, most = names.index(limit.metric), limit.most * steps / epochs
        calls, all_totals, stops = [], [], []
        for job in jobs:
            numbers, spans, segments = self._places(tuple(job.networks), job.joint)
            blocks = (lengths, job.bounds, minibatches, numbers)
            tasks = tuple(plan_tasks(*blocks, segments, job.partials, goal))
            totals = np.zeros((len(tasks[0]), len(names) + 1), np.float32)
            stop = Stop(minibatches // epochs, metric, most, np.array([minibatches]))
            shared = (new_counters(), units, spans, *settings, partials, totals, stop[:])
            fields = (self._critic_adam if goal == STEP and job is not jobs[0] else adam)[:]
            schedule = Schedule(tasks, *shared)[:]
            calls += [partial(work_through, model, schedule, fields) for model in job.models]
            all_totals.append(totals)
            stops.append(stop)
        for first in range(0, len(calls), threads):
            self.team.run(calls[first : first + threads])

        sums = [totals.sum(axis=0, dtype=float) for totals in all_totals]
        means = sum(sums[1:], sums[0])[:-1] / steps
        metrics = dict(zip(names, means.tolist(), strict=True))
        if goal != STEP:
            return metrics, {}
        metrics[GRAD_NORM] = float(sums[0][-1]) / _steps_taken(stops[0], minibatches)
        return metrics, self._count_steps(jobs, stops, minibatches)

    def _count_steps(
        self, jobs: Sequence[Job], stops: Sequence[Stop], minibatches: int
    ) -> dict[str, int]:
        """Advance Adam's step counts. Returns the epochs of each network that stopped early."""
        stopped = {}
        for job, stop in zip(jobs, stops, strict=True):
            taken = _steps_taken(stop, minibatches)
            for name in job.networks:
                self.networks.adam.steps[NETWORKS.index(name)] += taken
                if stop.last[0] < minibatches:
                    stopped[name] = taken // stop.every
        return stopped

    def _partial_gradients(self, count: int) -> Floats:
        """Return at least `count` gradient buffers. Jobs share them, but write disjoint columns."""
        if len(self._partials) < count:
            # Rows are padded, because the LSTM's vector code may write past the end of a row.
            self._partials = aligned(count, len(self.networks.adam.gradient) // 64 * 64 + 128)
        return self._partials


def _steps_taken(stop: Stop, minibatches: int) -> int:
    return min(int(stop.last[0]) + 1, minibatches)


def _find_places(
    networks: FusedNetworks, names: tuple[str, ...], joint: bool
) -> tuple[Indices, ...]:
    """For a job on the named networks, return the values of `Block.network`, the span of the
    gradient that belongs to each such value, and the Adam segments to sum and step."""
    adam, numbers = networks.adam, np.array([NETWORKS.index(name) for name in names])
    segments = np.flatnonzero(np.isin(adam.segments[:, 2], numbers))
    if joint:
        return np.array([0]), np.array([(0, len(adam.gradient))]), segments
    spans = [(span.start, span.stop) for span in networks.spans.values()]
    return numbers, np.array(spans), segments
