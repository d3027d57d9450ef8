"""The fused kernels behind the engine interface."""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from paceline.blueprint import Blueprint
from paceline.config import Options
from paceline.engines.base import (
    Batch,
    EpochFigures,
    Figures,
    Floats,
    Indices,
    Parts,
    Rates,
    Targets,
)
from paceline.engines.fused import kernels, losses
from paceline.engines.fused.layers import Net, aligned
from paceline.engines.mlp import MlpLayout
from paceline.machine import usable_cores
from paceline.spaces import Inputs

Result = TypeVar("Result")

# Rows times parameters below which handing the critic to another thread costs more than it saves.
_WORTH_A_THREAD = 2_000_000


class FusedNetwork:
    def __init__(self, blueprint: Blueprint) -> None:
        self._layout = MlpLayout(blueprint)
        parameters = aligned(self._layout.actor.stop)
        self.net = Net.over(parameters, self._layout.actor_widths, blueprint.activation)
        self.log_std = parameters[self._layout.log_std]

    def load(self, parameters: Floats) -> None:
        self.net.parameters[:] = parameters[self._layout.actor]

    def forward(self, features: Floats, inputs: Inputs) -> tuple[Floats, Floats, Floats]:
        return kernels.infer_all(self.net[:], features), self.log_std, inputs.memory


@dataclass
class _Half:
    """The actor or the critic. They share nothing, so two threads need no locks."""

    net: Net
    adam: kernels.Adam
    gradient: Floats
    objective: losses.Objective = field(init=False)

    @classmethod
    def of(cls, initial: Floats, widths: tuple[int, ...], activation: str, limit: float) -> "_Half":
        parameters, first, second, gradient = (aligned(len(initial)) for _ in range(4))
        parameters[:] = initial
        adam = kernels.Adam(first, second, np.zeros(1, np.int64), limit)
        return cls(Net.over(parameters, widths, activation), adam, gradient)

    def sweep(self, rows: Indices, *, differentiate: bool = False) -> tuple[Floats, Floats]:
        """The mean figures of `rows`, and an array with their log-probabilities filled in."""
        totals, log_probs = np.zeros(4, np.float32), np.empty_like(self.objective.goals)
        kernels.sweep(
            self.net, self.objective, rows, differentiate, self.gradient, log_probs, totals
        )
        return totals / np.float32(len(rows)), log_probs

    def epoch(self, rows: Indices, minibatches: int, rate: float) -> EpochFigures:
        totals = np.zeros(4, np.float32)
        norm = kernels.epoch(
            self.net, self.objective, rows, minibatches, self.gradient, self.adam, rate, totals
        )
        return EpochFigures(float(totals[losses.KL]) / len(rows), norm)

    def arrays(self) -> dict[str, NDArray[Any]]:
        return {
            "parameters": self.net.parameters,
            "first_moments": self.adam.first_moments,
            "second_moments": self.adam.second_moments,
            "adam_steps": self.adam.steps,
        }


class FusedEngine:
    def __init__(self, blueprint: Blueprint, options: Options, clipped: bool, seed: int) -> None:
        self._blueprint, self._options, self._clipped = blueprint, options, clipped
        self._layout = layout = MlpLayout(blueprint)
        initial = layout.initial_parameters(seed)
        settings = (blueprint.activation, options.max_grad_norm or math.inf)
        self._actor = _Half.of(initial[layout.actor], layout.actor_widths, *settings)
        self._critic = _Half.of(initial[layout.critic], layout.critic_widths, *settings)
        self._helper = ThreadPoolExecutor(1, "paceline-learner") if usable_cores() > 1 else None

    def load(self, batch: Batch) -> int:
        features, _, states, _ = batch.inputs
        options, unknown = self._options, np.zeros(len(batch.actions), np.float32)
        self._actor.objective = losses.Objective(
            is_critic=False,
            clipped=self._clipped,
            clip=float(options.clip),
            coefficient=float(options.ent_coef),
            branches=self._blueprint.actions.branches,
            inputs=features,
            masks=batch.masks,
            actions=batch.actions,
            old_log_probs=unknown,
            goals=unknown,
        )
        self._critic.objective = self._actor.objective._replace(
            is_critic=True,
            coefficient=float(options.vf_coef),
            inputs=np.concatenate([features, states], axis=1) if states.size else features,
        )
        return len(batch.actions)

    def predict(self, parts: Parts) -> tuple[Floats | None, Floats | None]:
        steps = np.arange(len(self._actor.objective.actions))

        def values() -> Floats:
            return kernels.infer_all(self._critic.net[:], self._critic.objective.inputs)[:, 0]

        return self._both(parts, len(steps), lambda: self._actor.sweep(steps)[1], values)

    def aim(self, targets: Targets) -> None:
        actor, critic = self._actor, self._critic
        actor.objective = actor.objective._replace(
            old_log_probs=targets.old_log_probs, goals=targets.advantages
        )
        critic.objective = critic.objective._replace(goals=targets.returns)

    def measure(self, units: Indices, parts: Parts) -> Figures:
        policy, value = self._both(
            parts,
            len(units),
            lambda: self._actor.sweep(units)[0].tolist(),
            lambda: self._critic.sweep(units)[0].tolist(),
        )
        policy_loss, kl, entropy, clip_fraction = policy or [math.nan] * 4
        value_loss = value[losses.LOSS] if value else math.nan
        return Figures(policy_loss, value_loss, kl, entropy, clip_fraction)

    def gradient(self, units: Indices, parts: Parts) -> tuple[Floats, float]:
        actor, critic = self._actor, self._critic
        kl = float(actor.sweep(units, differentiate=True)[0][losses.KL]) if parts.actor else 0.0
        if parts.critic:
            critic.sweep(units, differentiate=True)
        halves = zip((actor.gradient, critic.gradient), parts, strict=True)
        return np.concatenate([own if moves else np.zeros_like(own) for own, moves in halves]), kl

    def apply(self, gradient: Floats, parts: Parts, rates: Rates) -> float:
        def step(half: _Half, part: slice, rate: float) -> float:
            return kernels.adam_step(half.net.parameters, gradient[part], half.adam, rate)

        if parts.critic:
            step(self._critic, self._layout.critic, rates.critic)
        return step(self._actor, self._layout.actor, rates.actor) if parts.actor else math.nan

    def epoch(self, units: Indices, minibatches: int, parts: Parts, rates: Rates) -> EpochFigures:
        figures, _ = self._both(
            parts,
            3 * len(units),
            lambda: self._actor.epoch(units, minibatches, rates.actor),
            lambda: self._critic.epoch(units, minibatches, rates.critic),
        )
        return figures or EpochFigures(math.nan, math.nan)

    def parameters(self) -> Floats:
        return np.concatenate([self._actor.net.parameters, self._critic.net.parameters])

    def state(self) -> dict[str, NDArray[Any]]:
        actor, critic = self._actor.arrays(), self._critic.arrays()
        return {name: np.concatenate([actor[name], critic[name]]) for name in actor}

    def restore(self, state: dict[str, NDArray[Any]]) -> None:
        critic = self._critic.arrays()
        for name, actor in self._actor.arrays().items():
            actor[:], critic[name][:] = np.split(state[name], [len(actor)])

    def close(self) -> None:
        if self._helper:
            self._helper.shutdown()

    def _both(
        self, parts: Parts, rows: int, actor: Callable[[], Result], critic: Callable[[], Result]
    ) -> tuple[Result | None, Result | None]:
        """Do the actor's work and the critic's, side by side where that pays."""
        if self._helper and all(parts) and rows * self._layout.size > _WORTH_A_THREAD:
            pending = self._helper.submit(critic)
            return actor(), pending.result()
        return actor() if parts.actor else None, critic() if parts.critic else None
