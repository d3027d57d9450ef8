"""Autograd behind the engine interface."""

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from paceline.blueprint import Blueprint
from paceline.config import Options
from paceline.engines.base import (
    Batch,
    EpochFigures,
    Figures,
    Floats,
    Indices,
    Loss,
    Minibatch,
    Parts,
    Rates,
    Targets,
    split,
)
from paceline.engines.torch.data import DeviceData, Selection
from paceline.engines.torch.distribution import log_probs_and_entropy
from paceline.engines.torch.graphs import StepGraphs
from paceline.engines.torch.model import build_model, find_device
from paceline.engines.torch.optimizer import FlatAdam
from paceline.errors import TrainingError

# A model with fewer parameters loses more to PyTorch's threads than they give.
_WORTH_THREADS = 200_000
# Passes without gradients take about this many numbers of input at a time.
_PASS_SIZE = 4_000_000


class TorchEngine:
    def __init__(self, blueprint: Blueprint, options: Options, loss: Loss, seed: int) -> None:
        self._blueprint, self._options, self._loss = blueprint, options, loss
        self._device = device = find_device(options.device)
        self._model = build_model(blueprint, seed).to(device)
        actor, critic, _ = self._model.groups()
        self._optimizer = FlatAdam(actor, critic, options.max_grad_norm)
        self._data = DeviceData(device, options.sequence_len if blueprint.memory_size else None)
        self._branches = blueprint.actions.branches.tolist()
        self._totals = torch.zeros(2, device=device)  # an epoch's KL and gradient norms
        graphed = device.type == "cuda" and not blueprint.memory_size
        self.graphs = StepGraphs(device) if graphed else None
        self._users_threads = torch.get_num_threads()
        if sum(parameter.numel() for parameter in actor) < _WORTH_THREADS:
            torch.set_num_threads(1)

    def load(self, batch: Batch) -> int:
        self._data.load(batch)
        return self._data.units

    @torch.no_grad()
    def predict(self, parts: Parts) -> tuple[Floats | None, Floats | None]:
        data, observations = self._data, self._blueprint.observations
        inputs = data.steps * (observations.features + observations.pixels)
        passes = split(np.arange(data.units), min(data.units, math.ceil(inputs / _PASS_SIZE)))
        log_probs, values = [], []
        for selection in map(data.select, passes if any(parts) else []):
            _, hidden = self._encode(selection)
            if parts.actor:
                log_probs.append(self._act(selection, hidden)[0])
            if parts.critic:
                values.append(self._value(selection, hidden))
        if parts.critic and data.all_units > data.units:
            selection = data.select(np.arange(data.units, data.all_units))
            values.append(self._value(selection, self._encode(selection)[1]))
        first, second = (torch.cat(x).cpu().numpy() if x else None for x in (log_probs, values))
        return first, second

    def aim(self, targets: Targets) -> None:
        self._data.aim(targets)

    @torch.no_grad()
    def measure(self, units: Indices, parts: Parts) -> Figures:
        batch = self._minibatch(self._data.select(units), parts)
        ratio = batch.log_ratios().exp()
        return Figures(
            float(self._checked(self._loss.policy_loss(batch, self._options))),
            float(self._loss.value_loss(batch, self._options)) if parts.critic else math.nan,
            float(_kl(batch).mean()),
            float(batch.entropy.mean()),
            float(((ratio - 1).abs() > self._options.clip).float().mean()),
        )

    def gradient(self, units: Indices, parts: Parts) -> tuple[Tensor, Tensor]:
        self._model.train()
        gradient, batch = self._gradient(self._data.select(units), parts)
        self._model.eval()
        with torch.no_grad():
            return gradient, _kl(batch).mean()

    def apply(self, gradient: Floats | Tensor, parts: Parts, rates: Rates) -> float:
        self._optimizer.set_rates(rates)
        own = torch.asarray(gradient, device=self._device, copy=True)  # clipping writes to it
        return float(self._optimizer.step(own, parts))

    def epoch(self, units: Indices, minibatches: int, parts: Parts, rates: Rates) -> EpochFigures:
        def step(selection: Selection) -> None:
            gradient, batch = self._gradient(selection, parts)
            with torch.no_grad():
                norm = self._optimizer.step(gradient, parts)
                self._totals += torch.stack([_kl(batch).sum(), norm])

        data = self._data
        self._optimizer.set_rates(rates)
        self._totals.zero_()
        self._model.train()
        # All indices go to the device first, so that nothing waits on a copy between steps.
        for selection in [data.select(part) for part in split(units, minibatches)]:
            if self.graphs is None:
                step(selection)
            else:
                kind = (parts, data.masked)
                self.graphs.run(
                    lambda s: step(Selection(s)), selection.steps, kind, data.generation
                )
        self._model.eval()
        kl, norms = self._totals.tolist()
        return EpochFigures(kl / (data.steps * len(units) / data.units), norms / minibatches)

    def parameters(self) -> Floats:
        return self._model.flat_parameters()

    def state(self) -> dict[str, NDArray[Any]]:
        return {"parameters": self.parameters(), **self._optimizer.state()}

    def restore(self, state: dict[str, NDArray[Any]]) -> None:
        self._model.load_flat(state["parameters"])
        self._optimizer.restore(state)

    def close(self) -> None:
        torch.set_num_threads(max(self._users_threads, torch.get_num_threads()))

    def _encode(self, selection: Selection) -> tuple[Tensor, Tensor]:
        """The standardised features, and what both heads read."""
        take = self._data.take
        features = take("features", selection.steps)
        hidden = self._model.encode(features, take("pixels", selection.steps))
        if selection.padded is not None:
            sequences = hidden[selection.padded]
            hidden = self._model.recall(sequences, take("memory", selection.firsts))
            hidden = hidden.flatten(0, 1)[selection.unpadded]
        return features, hidden

    def _act(self, selection: Selection, hidden: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        data, model = self._data, self._model
        outputs, actions = model.module.actor(hidden), data.take("actions", selection.steps)
        masks = data.take("masks", selection.steps) if data.masked else None
        figures = log_probs_and_entropy(outputs, model.log_std, self._branches, masks, actions)
        return *figures, outputs, actions

    def _value(self, selection: Selection, hidden: Tensor) -> Tensor:
        states = self._data.take("states", selection.steps) if self._blueprint.state_size else None
        return self._model.value(hidden, states)

    def _minibatch(self, selection: Selection, parts: Parts) -> Minibatch:
        features, hidden = self._encode(selection)
        with torch.set_grad_enabled(parts.actor and torch.is_grad_enabled()):
            log_probs, entropy, outputs, actions = self._act(selection, hidden)
        values = self._value(selection, hidden) if parts.critic else torch.zeros_like(log_probs)
        old, advantages, returns = (self._data.take(n, selection.steps) for n in Targets._fields)
        return Minibatch(
            log_probs, entropy, values, outputs, old, advantages, returns, features, actions
        )

    def _gradient(self, selection: Selection, parts: Parts) -> tuple[Tensor, Minibatch]:
        batch, options = self._minibatch(selection, parts), self._options
        if not parts.critic:
            loss = self._loss.policy_loss(batch, options)
        elif not parts.actor:
            loss = options.vf_coef * self._loss.value_loss(batch, options)
        else:
            value_loss = self._loss.value_loss(batch, options)
            loss = self._loss.policy_loss(batch, options).add(value_loss, alpha=options.vf_coef)
        return self._optimizer.gradient(loss), batch

    @staticmethod
    def _checked(loss: object) -> Tensor:
        if not isinstance(loss, Tensor) or loss.ndim:
            got = f"the shape {list(loss.shape)}" if isinstance(loss, Tensor) else repr(loss)
            raise TrainingError(f"policy_loss() must return one number as a tensor, not {got}.")
        return loss


def _kl(batch: Minibatch) -> Tensor:
    """(ratio - 1) - log ratio: unbiased for KL(old, new), and never negative."""
    log_ratio = batch.log_ratios()
    return log_ratio.expm1() - log_ratio
