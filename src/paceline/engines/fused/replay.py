"""Learning from replayed experience on the fused engine."""

import math
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from paceline.data.model_spec import ModelSpec
from paceline.data.replay_buffer import Draws, ReplayBuffer
from paceline.engines.base import ACTOR, CRITIC, GRAD_NORM, Floats, Indices, Metrics, Rates
from paceline.engines.fused.engine import FusedEngine
from paceline.engines.fused.passes import Trainable
from paceline.engines.kernels.layers import Net, aligned
from paceline.engines.kernels.replay import Replayed, Schedule, descend
from paceline.engines.kernels.team import new_counters
from paceline.engines.replay import Nets, ReplayLoss
from paceline.options import EngineOptions
from paceline.runtime.machine import usable_cores

_GROUPS = (ACTOR, CRITIC)
# A share has whole strips of rows on every target. Each costs a gradient to clear and to add.
_STRIP, _SHARE_ROWS, _MOST_SHARES = 32, 96, 8
# Rows times parameters of a gradient step, for each thread that is worth waiting for.
_WORTH_A_THREAD = 200_000


class FusedReplay(Trainable):
    """ReplayNetworks for the built-in MLP. They take over from the engine's own."""

    def __init__(self, engine: FusedEngine, spec: ModelSpec, options: EngineOptions) -> None:
        self._layout = layout = spec.layers
        super().__init__(
            engine.parameters(), (layout.actor.stop, layout.size), options.max_grad_norm
        )
        self._engine, self._spec, self._nets = engine, spec, list[Nets]()
        self._given_threads, self._cores = options.threads, usable_cores()
        self._targets = aligned(layout.size)
        self._targets[:] = self.parameters

    def descend(
        self,
        loss: ReplayLoss,
        buffer: ReplayBuffer,
        draws: Draws,
        steps: int,
        rates: Rates,
        tau: float,
    ) -> Metrics:
        size = len(draws.slots) // steps
        schedule = self._schedule(steps, size, rates, _GROUPS.index(loss.tracked), tau)
        shares, groups = len(schedule.shares) - 1, schedule.groups
        work = size * int((groups[:, 2] - groups[:, 1]).sum())
        worthwhile = max(1, min(self._cores, work // _WORTH_A_THREAD))
        threads = min(self._given_threads or worthwhile, shares * len(groups))
        while len(self._nets) < threads:
            self._nets.append(
                Nets(*self._nets_over(self.parameters), *self._nets_over(self._targets))
            )

        replayed = self._replayed(buffer, draws)
        totals = np.zeros((steps, shares * len(groups), len(loss.metrics) + 1), np.float32)
        shared = (
            schedule,
            new_counters(),
            self.adam,
            self._room_for(shares - 1),
            self._targets,
            totals,
        )
        models = (loss.fused(nets, replayed) for nets in self._nets[:threads])
        self._engine.team.run([partial(descend, model, *shared) for model in models])
        self.adam.steps[groups[:, 0]] += steps
        *sums, norms = totals.sum(axis=(0, 1), dtype=float).tolist()
        means = {name: own / len(draws.slots) for name, own in zip(loss.metrics, sums, strict=True)}
        return means | {GRAD_NORM: norms / steps}

    def flat_parameters(self) -> Floats:
        return self.parameters.copy()

    @property
    def own_parameter(self) -> float:
        return float(self.parameters[self._layout.distribution.start])

    @own_parameter.setter
    def own_parameter(self, value: float) -> None:
        self.parameters[self._layout.distribution] = value

    def _arrays(self) -> dict[str, NDArray[Any]]:
        return super()._arrays() | {"targets": self._targets}

    def _nets_over(self, parameters: Floats) -> tuple[Net, tuple[Net, ...]]:
        critics = tuple(Net.over(parameters, critic) for critic in self._layout.critics)
        actor = Net.over(parameters, self._layout.network(ACTOR))
        return actor._replace(parameters=parameters[self._layout.actor]), critics

    def _schedule(self, steps: int, size: int, rates: Rates, tracked: int, tau: float) -> Schedule:
        spans = (self._layout.actor, self._layout.critic)
        # The critics' tasks are the longer ones, so they begin first.
        moving = [group for group in (1, 0) if _GROUPS[group] in rates]
        groups = np.array([(group, spans[group].start, spans[group].stop) for group in moving])
        segments = np.flatnonzero(np.isin(self.adam.segments[:, 2], moving))
        shares = _shares(size)
        phases = np.tile([(len(shares) - 1) * len(groups), len(segments), len(segments)], steps)
        after = np.repeat(phases.cumsum() - phases, phases)
        own_rates = np.array([rates.get(name, 0.0) for name in _GROUPS], float)
        return Schedule(after, shares, groups, segments, own_rates, tracked, float(tau))

    def _replayed(self, buffer: ReplayBuffer, draws: Draws) -> Replayed:
        fields: Any = buffer.records.dtype.fields
        return Replayed(
            buffer.bytes.view(np.float32),
            buffer.bytes,
            buffer.float_columns,
            buffer.byte_columns,
            fields["masks"][1],
            fields["bytes"][1],
            np.array(self._engine.normalizer.moments["features"].scaling()),
            *draws,
        )


def _shares(rows: int) -> Indices:
    """The bounds of near-equal shares, longest first: two at least, unless there is one strip."""
    strips = math.ceil(rows / _STRIP)
    count = min(strips, _MOST_SHARES, max(2, math.ceil(rows / _SHARE_ROWS)))
    return np.minimum((np.arange(count + 1) * strips + count - 1) // count * _STRIP, rows)
