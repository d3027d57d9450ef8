"""The torch engine: autograd behind the engine interface."""

import math
from collections.abc import Collection
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from paceline.data.model_spec import ModelSpec
from paceline.data.sample_batch import SampleBatch
from paceline.data.weights import Weights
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
    split,
)
from paceline.engines.distributions import distribution_of
from paceline.engines.normalizer import Normalizer
from paceline.engines.torch.data import DeviceData, Selection
from paceline.engines.torch.graphs import StepGraphs
from paceline.engines.torch.model import build_model, find_device
from paceline.engines.torch.optimizer import FlatAdam
from paceline.options import EngineOptions

# A model with fewer parameters loses more to PyTorch's threads than they give.
_WORTH_THREADS = 200_000
# Passes without gradients take about this many numbers of input at a time.
_PASS_SIZE = 4_000_000
_MOST_METRICS = 16


class TorchEngine(Engine):
    """An Engine for any Model, on any device."""

    def __init__(self, spec: ModelSpec, options: EngineOptions, seed: int) -> None:
        self.normalizer = Normalizer(spec, options.normalize_obs)
        self._spec, self._device = spec, find_device(options.device)
        self.model = model = build_model(spec, seed).to(self._device)
        actor, critic, _ = model.groups()
        self.optimizer = FlatAdam({ACTOR: actor, CRITIC: critic}, options.max_grad_norm)
        self._data = DeviceData(self._device, options.sequence_len if spec.rnn_size else None)
        self._distribution = distribution_of(spec)(spec.actions.branches.tolist(), model.log_std)
        self._targets: list[str] = []
        self._totals = torch.zeros(_MOST_METRICS, device=self._device)  # over an epoch
        graphed = self._device.type == "cuda" and not spec.rnn_size and spec.factory is None
        self.graphs = StepGraphs(self._device) if graphed else None
        self._users_threads = torch.get_num_threads()
        if sum(parameter.numel() for parameter in actor) < _WORTH_THREADS:
            torch.set_num_threads(1)

    def load(self, batch: SampleBatch) -> int:
        self.scale_images()
        self._data.load(batch, self.normalizer.standardize(batch.inputs()))
        return self._data.units

    def set_targets(self, **targets: Floats) -> None:
        self._targets = list(targets)
        for name, array in targets.items():
            self._data.put(name, array)

    @torch.no_grad()
    def predict(self, networks: Collection[str]) -> dict[str, Floats]:
        data, observations = self._data, self._spec.observations
        inputs = data.steps * (observations.features + observations.pixels)
        passes = split(np.arange(data.units), min(data.units, math.ceil(inputs / _PASS_SIZE)))
        parts: dict[str, list[Tensor]] = {name: [] for name in networks}
        finals = [np.arange(data.units, data.all_units)] * (data.all_units > data.units)
        for units in [*passes, *finals] if networks else []:
            selection = data.select(units)
            _, hidden = self._encode(selection)
            if ACTOR in networks and units[0] < data.units:
                parts[ACTOR].append(self._act(selection, hidden)["log_probs"])
            if CRITIC in networks:
                parts[CRITIC].append(self._value(selection, hidden))
        return {name: torch.cat(own).cpu().numpy() for name, own in parts.items()}

    @torch.no_grad()
    def measure(self, loss: Loss, units: Indices) -> Metrics:
        forward = self._forward(self._data.select(units), loss.networks)
        return {name: float(loss.torch_metric(name, forward).mean()) for name in loss.metrics}

    def gradient(self, loss: Loss, units: Indices) -> tuple[Tensor, Tensor]:
        self.model.train()
        gradient, metrics = self._gradient(loss, self._data.select(units))
        self.model.eval()
        return gradient, torch.stack(metrics) if metrics else gradient[:0]

    def step(self, gradient: Floats | Tensor, rates: Rates) -> float:
        self.optimizer.set_rates(rates)
        own = torch.asarray(gradient, device=self._device, copy=True)  # clipping writes to it
        return float(self.optimizer.step(own, rates)[ACTOR])

    def epoch(self, loss: Loss, units: Indices, minibatches: int, rates: Rates) -> Metrics:
        def step(selection: Selection) -> None:
            gradient, metrics = self._gradient(loss, selection)
            with torch.no_grad():
                norm = self.optimizer.step(gradient, rates)[ACTOR]
                totals.add_(torch.stack([*(mean * len(selection.steps) for mean in metrics), norm]))

        data, totals = self._data, self._totals[: len(loss.metrics) + 1].zero_()
        self.optimizer.set_rates(rates)
        self.model.train()
        # All indices go to the device first, so that nothing waits on a copy between steps.
        selections = [data.select(part) for part in split(units, minibatches)]
        for selection in selections:
            if self.graphs is None or loss.constants() is None:
                step(selection)
            else:
                kind = (
                    tuple(rates),
                    tuple(loss.metrics),
                    data.masked,
                    loss.constants(),
                    self.optimizer.max_norm,
                )
                self.graphs.run(
                    lambda s: step(Selection(s)), selection.steps, kind, data.generation
                )
        self.model.eval()
        *sums, norms = totals.tolist()
        steps = sum(len(selection.steps) for selection in selections)
        means = {name: total / steps for name, total in zip(loss.metrics, sums, strict=True)}
        return means | {GRAD_NORM: norms / minibatches}

    def parameters(self) -> Floats:
        self.scale_images()
        return self.model.flat_parameters()

    def state(self) -> dict[str, NDArray[Any]]:
        return {"parameters": self.parameters(), **self.optimizer.state()}

    def restore(self, state: dict[str, NDArray[Any]]) -> None:
        self.model.load_flat(state["parameters"])
        self.optimizer.restore(state)

    def start_from(self, weights: Weights) -> None:
        super().start_from(weights)
        for name in self.normalizer.images:
            self.normalizer.moments[name].adopt(
                *self.model.image_scalings.get_buffer(name).numpy(force=True)
            )

    def clip_log_std(self, low: float, high: float) -> None:
        self.model.log_std.detach().clamp_(low, high)

    def set_max_grad_norm(self, limit: float | None) -> None:
        self.optimizer.max_norm = limit

    def close(self) -> None:
        if self._users_threads > torch.get_num_threads():  # a 1 may have been another engine's
            torch.set_num_threads(self._users_threads)

    def scale_images(self) -> None:
        """Bring the model's buffers up to date with the normaliser."""
        for name in self.normalizer.images:
            if (moments := self.normalizer.moments[name]).count:
                scaling = torch.from_numpy(np.stack(moments.scaling()[:2]))
                self.model.image_scalings.get_buffer(name).copy_(scaling)

    def _encode(self, selection: Selection) -> tuple[Tensor, Tensor]:
        """The standardised features, and what both heads read."""
        take = self._data.take
        features = take("features", selection.steps)
        hidden = self.model.encode(features, take("pixels", selection.steps))
        if selection.padded is not None:
            sequences = hidden[selection.padded]
            hidden = self.model.unroll(sequences, take("rnn_state", selection.firsts))
            hidden = hidden.flatten(0, 1)[selection.unpadded]
        return features, hidden

    def _act(self, selection: Selection, hidden: Tensor) -> dict[str, Tensor]:
        data = self._data
        outputs, actions = self.model.module.actor(hidden), data.take("actions", selection.steps)
        masks = data.take("masks", selection.steps) if data.masked else None
        log_probs, entropy = self._distribution.evaluate_torch(outputs, masks, actions)
        return {"log_probs": log_probs, "entropy": entropy, "outputs": outputs, "actions": actions}

    def _value(self, selection: Selection, hidden: Tensor) -> Tensor:
        states = self._data.take("states", selection.steps) if self._spec.state_size else None
        return self.model.value(hidden, states)

    def _forward(self, selection: Selection, networks: Collection[str]) -> dict[str, Tensor]:
        features, hidden = self._encode(selection)
        with torch.set_grad_enabled(ACTOR in networks and torch.is_grad_enabled()):
            forward = self._act(selection, hidden)
        if CRITIC in networks:
            forward["values"] = self._value(selection, hidden)
        else:
            forward["values"] = torch.zeros_like(forward["log_probs"])
        targets = {name: self._data.take(name, selection.steps) for name in self._targets}
        return forward | targets | {"features": features}

    @torch.enable_grad()  # the user's program may have switched them off
    def _gradient(self, loss: Loss, selection: Selection) -> tuple[Tensor, list[Tensor]]:
        forward = self._forward(selection, loss.networks)
        gradient = self.optimizer.gradient(loss.torch(forward))
        with torch.no_grad():
            return gradient, [loss.torch_metric(name, forward).mean() for name in loss.metrics]
