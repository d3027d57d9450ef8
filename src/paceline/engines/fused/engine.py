"""The fused engine behind the Engine interface, and how it spends its threads."""

import math
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from paceline.data.model_spec import ModelSpec
from paceline.data.sample_batch import SampleBatch
from paceline.engines.base import (
    ACTOR,
    CRITIC,
    GRAD_NORM,
    Engine,
    Floats,
    Indices,
    Loss,
    Metrics,
    Rates,
)
from paceline.engines.distributions import distribution_of
from paceline.engines.fused.lstm import FusedLstm
from paceline.engines.fused.mlp import FusedMlp
from paceline.engines.fused.passes import Pass
from paceline.engines.fused.predictions import LogProbs, Values
from paceline.engines.kernels.descent import GRADIENT, MEASURE, STEP
from paceline.engines.kernels.network import FusedLoss
from paceline.engines.models import initial_parameters
from paceline.engines.normalizer import Normalizer
from paceline.options import EngineOptions
from paceline.runtime.machine import usable_cores
from paceline.runtime.threads import ThreadTeam

# Steps times parameters. A thread needs this many in a pass to be worth waking, and this many in
# each minibatch to be worth waiting for.
_WORTH_WAKING, _WORTH_SHARING = 3_000_000, 500_000

Names = tuple[str, ...]


class FusedEngine(Engine):
    """An Engine whose results do not depend on its number of threads.

    Its parts are two FusedMlps, which share nothing and so never wait for each other, or one
    FusedLstm.
    """

    def __init__(self, spec: ModelSpec, options: EngineOptions, seed: int) -> None:
        self.normalizer = Normalizer(spec, options.normalize_obs)
        self._layout = layout = spec.layers
        initial = initial_parameters(spec, seed)
        max_norm = options.max_grad_norm
        self._parts: dict[Names, FusedMlp | FusedLstm]
        if spec.rnn_size:
            self._parts = {(ACTOR, CRITIC): FusedLstm(spec, initial, options.max_grad_norm)}
        else:
            self._parts = {
                (ACTOR,): FusedMlp(initial[layout.actor], layout.network(ACTOR), max_norm),
                (CRITIC,): FusedMlp(initial[layout.critic], layout.network(CRITIC), max_norm),
            }
        self._log_std = next(iter(self._parts.values())).parameters[layout.distribution]
        self._distribution = distribution_of(spec)(spec.actions.branches, self._log_std)
        self._sequence_len = options.sequence_len if spec.rnn_size else 1
        self._given_threads, self._cores = options.threads, usable_cores()
        self.team = ThreadTeam("paceline-learner")

    def load(self, batch: SampleBatch) -> int:
        inputs = self.normalizer.standardize(batch.inputs())
        self._count = len(inputs.features)
        # Each input that is only bootstrapped from is one more unit, after those that train.
        firsts = batch.sequence_starts(self._sequence_len)
        bounds = np.concatenate([firsts, np.arange(len(batch), self._count + 1)])
        self._lengths = np.diff(bounds)
        for names, part in self._parts.items():
            if isinstance(part, FusedLstm):
                part.load(inputs, bounds)
            elif CRITIC in names and inputs.states.size:
                part.load(np.concatenate([inputs.features, inputs.states], axis=1))
            else:
                part.load(inputs.features)
        self._columns = {name: batch.column(name) for name in ("masks", "actions")}
        return len(firsts)

    def set_targets(self, **targets: Floats) -> None:
        self._columns |= targets

    def predict(self, networks: Collection[str]) -> dict[str, Floats]:
        masks, actions, count = self._columns["masks"], self._columns["actions"], self._count
        steps, units = len(actions), np.arange(len(self._lengths))
        if ACTOR in networks:  # the final inputs come along, with any action
            masks, actions = (np.resize(own, (count, own.shape[1])) for own in (masks, actions))
        log_probs = LogProbs(self._distribution, masks, actions, np.empty(count, np.float32))
        values = Values(np.empty(count, np.float32))
        losses: dict[str, FusedLoss] = {ACTOR: log_probs, CRITIC: values}
        self._run(losses.__getitem__, networks, units)
        found = {ACTOR: log_probs.log_probs[:steps], CRITIC: values.values}
        return {name: found[name] for name in networks}

    def measure(self, loss: Loss, units: Indices) -> Metrics:
        return _pick(loss.metrics, self._run(self._fuse(loss), loss.networks, units))

    def gradient(self, loss: Loss, units: Indices) -> tuple[Floats, Floats]:
        metrics = _pick(loss.metrics, self._run(self._fuse(loss), loss.networks, units, GRADIENT))
        whole = np.concatenate([part.gradient for part in self._parts.values()])
        for name, own in ((ACTOR, self._layout.actor), (CRITIC, self._layout.critic)):
            if name not in loss.networks:
                whole[own] = 0
        return whole, np.array(list(metrics.values()), np.float32)

    def step(self, gradient: Floats, rates: Rates) -> float:
        norms, start = dict[str, float](), 0
        for names, part in self._parts.items():
            part.gradient[:] = gradient[start : (start := start + len(part.gradient))]
            norms |= {n: part.step_group(names.index(n), rates[n]) for n in names if n in rates}
        return norms.get(ACTOR, math.nan)

    def epoch(self, loss: Loss, units: Indices, minibatches: int, rates: Rates) -> Metrics:
        metrics = self._run(self._fuse(loss), rates, units, STEP, minibatches, rates)
        return _pick([*loss.metrics, GRAD_NORM], metrics)

    def parameters(self) -> Floats:
        return np.concatenate([part.parameters for part in self._parts.values()])

    def state(self) -> dict[str, NDArray[Any]]:
        states = [part.state() for part in self._parts.values()]
        return {name: np.concatenate([own[name] for own in states]) for name in states[0]}

    def restore(self, state: dict[str, NDArray[Any]]) -> None:
        *earlier, last = self._parts.values()
        for part in earlier:
            ends = {name: len(array) for name, array in part.state().items()}
            part.restore({name: state[name][:end] for name, end in ends.items()})
            state = {name: state[name][end:] for name, end in ends.items()}
        last.restore(state)

    def clip_log_std(self, low: float, high: float) -> None:
        self._log_std.clip(low, high, out=self._log_std)

    def set_max_grad_norm(self, limit: float | None) -> None:
        for part in self._parts.values():
            part.set_max_grad_norm(limit)

    def close(self) -> None:
        self.team.close()

    def _fuse(self, loss: Loss) -> Callable[[str], FusedLoss]:
        return lambda name: loss.fused(name, self._columns, self._distribution)

    def _run(
        self,
        loss_of: Callable[[str], FusedLoss],
        networks: Collection[str],
        units: Indices,
        goal: int = MEASURE,
        minibatches: int = 1,
        rates: Mapping[str, float] | None = None,
    ) -> Metrics:
        """Pass `units` through each part that has one of the `networks`, side by side."""
        parts = {names: part for names, part in self._parts.items() if set(names) & set(networks)}
        if not parts:
            return {}
        lengths, passes = self._lengths[units], {}
        threads = self._count_threads(parts.values(), int(lengths.sum()), goal, minibatches)
        for index, (names, part) in enumerate(parts.items()):
            losses, running = {n: loss_of(n) for n in names}, [n for n in names if n in networks]
            models = part.models(losses, running, len(range(index, threads, len(parts))) or 1)
            metrics = [metric for name in running for metric in losses[name].metrics()]
            own_rates = [(rates or {}).get(name, math.nan) for name in names]
            passes[names] = Pass(
                part, models, metrics, units, lengths, goal, minibatches, own_rates
            )
        calls = [call for own in passes.values() for call in own.calls]
        for first in range(0, len(calls), threads):
            self.team.run(calls[first : first + threads])
        found: Metrics = {}
        for names, own in passes.items():
            means, norm = own.finish()
            found |= means | ({GRAD_NORM: norm} if ACTOR in names and ACTOR in networks else {})
        return found

    def _count_threads(
        self, parts: Collection[FusedMlp | FusedLstm], steps: int, goal: int, minibatches: int
    ) -> int:
        if self._given_threads:
            return self._given_threads
        if goal == GRADIENT:  # these are for learner groups, whose processes have one core each
            return 1
        size, minibatch = sum(len(part.parameters) for part in parts), steps // minibatches
        blocks = sum(math.ceil(minibatch / part.block_steps) for part in parts)
        sharing = max(len(parts), min(blocks, minibatch * size // _WORTH_SHARING))
        waking = steps * size * (3 if goal == STEP else 1) // _WORTH_WAKING
        threads = max(1, min(self._cores, sharing, waking))
        # A part with fewer threads than the other would keep it waiting.
        return threads - threads % len(parts) or 1


def _pick(names: Collection[str], found: Metrics) -> Metrics:
    return {name: found.get(name, math.nan) for name in names}
