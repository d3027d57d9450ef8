"""The torch engine's LoadedBatch: one update's data on the device, and epochs over it."""

import math
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from paceline.data.layers import ACTOR, CRITIC
from paceline.data.model_spec import ModelSpec
from paceline.data.sample_batch import SampleBatch
from paceline.engines.base import GRAD_NORM, Floats, Indices, Metrics, Rates
from paceline.engines.distributions import distribution_of
from paceline.engines.interface import LoadedBatch, Loss, split, unit_bounds
from paceline.engines.torch.graphs import StepGraphs
from paceline.engines.torch.parameters import TorchNetworks

_PREDICTION_SIZE = 4_000_000  # `predict` runs about this many numbers of input at a time
_MOST_METRICS = 16


class Selection(NamedTuple):
    """The indices of some steps. For a recurrent model, also their layout as padded sequences."""

    steps: Tensor
    padded: Tensor | None = None  # of shape [time, sequence]: an index into `steps`
    unpadded: Tensor | None = None  # for each of `steps`, its index in the flattened `padded`
    firsts: Tensor | None = None  # each sequence's first step


class TorchBatch(LoadedBatch):
    """A LoadedBatch that an engine refills for every update.

    On an accelerator each array goes into the same buffer as last time, because a recorded CUDA
    graph reads from fixed addresses.
    """

    def __init__(self, spec: ModelSpec, networks: TorchNetworks, sequence_len: int) -> None:
        self._spec, self._networks, self._model = spec, networks, networks.model
        self._device = device = networks.device
        self._sequence_len = sequence_len if spec.rnn_size else 1
        branches = spec.actions.branches.tolist()
        self._distribution = distribution_of(spec)(branches, self._model.distribution_parameters)
        self._tensors: dict[str, Tensor] = {}
        self._target_names: list[str] = []
        self._totals = torch.zeros(_MOST_METRICS, device=device)  # the metrics' sums in an epoch
        self.reuses_buffers = device.type != "cpu"
        # Sequences and packed rows differ in size from one minibatch to the next.
        fixed_sizes = not (spec.rnn_size or spec.scores_rows)
        can_record = device.type == "cuda" and fixed_sizes and spec.factory is None
        self.graphs = StepGraphs(device) if can_record else None

    def refill(self, batch: SampleBatch) -> None:
        self._networks.scale_images()
        for name, array in self._networks.normalizer.standardize(batch.inputs())._asdict().items():
            self._put(name, array)
        self._put("actions", batch.column("actions"))
        self._masked = not batch.steps["masks"].all()
        self._bounds, units = unit_bounds(batch, self._sequence_len)
        self.lengths: Indices = np.diff(self._bounds[: units + 1])

    def set_targets(self, **targets: Floats) -> None:
        self._target_names = list(targets)
        for name, array in targets.items():
            self._put(name, array)

    @torch.no_grad()
    def predict(self, loss: Loss) -> dict[str, Floats]:
        if not (networks := loss.networks):
            return {}
        observations, units = self._spec.observations, len(self.lengths)
        size = self.lengths.sum() * (observations.features + observations.pixels)
        log_probs, values = [], []
        for part in split(np.arange(units), min(units, math.ceil(size / _PREDICTION_SIZE))):
            selection = self._select(part)
            _, hidden = self._encode(selection)
            if ACTOR in networks:
                log_probs.append(self._act(selection, hidden)["log_probs"])
            if CRITIC in networks:
                values.append(self._value(selection, hidden))
        if CRITIC in networks and len(self._bounds) - 1 > units:
            finals = self._select(np.arange(units, len(self._bounds) - 1))
            values.append(self._value(finals, self._encode(finals)[1]))
        predicted = {ACTOR: log_probs, CRITIC: values}
        return {name: torch.cat(predicted[name]).cpu().numpy() for name in networks}

    @torch.no_grad()
    def measure(self, loss: Loss, units: Indices) -> Metrics:
        forward = self._forward(self._select(units), loss.networks)
        return {name: float(loss.torch_metric(name, forward).mean()) for name in loss.metrics}

    def gradient(self, loss: Loss, units: Indices) -> tuple[Tensor, Tensor]:
        self._model.train()
        gradient, metrics = self._gradient(loss, self._select(units))
        self._model.eval()
        return gradient, torch.stack(metrics) if metrics else gradient[:0]

    def epoch(self, loss: Loss, units: Indices, minibatches: int, rates: Rates) -> Metrics:
        def step(selection: Selection) -> None:
            gradient, metrics = self._gradient(loss, selection)
            with torch.no_grad():
                norm = networks.apply(gradient, rates)
                totals.add_(torch.stack([*(mean * len(selection.steps) for mean in metrics), norm]))

        networks, totals = self._networks, self._totals[: len(loss.metrics) + 1].zero_()
        constants = loss.constants()
        kind = (tuple(rates), tuple(loss.metrics), self._masked, constants, networks.max_grad_norm)
        networks.set_rates(rates)
        self._model.train()
        # All indices go to the device first, so that nothing waits on a copy between steps.
        for selection in [self._select(part) for part in split(units, minibatches)]:
            if self.graphs is None or constants is None:
                step(selection)
            else:
                self.graphs.run(lambda steps: step(Selection(steps)), selection.steps, kind)
        self._model.eval()
        *sums, norms = totals.tolist()
        steps = int(self.lengths[units].sum())
        means = {name: total / steps for name, total in zip(loss.metrics, sums, strict=True)}
        return means | {GRAD_NORM: norms / minibatches}

    def _put(self, name: str, array: NDArray[Any]) -> None:
        values = torch.from_numpy(array)
        if not self.reuses_buffers:
            self._tensors[name] = values
            return
        if name not in self._tensors or len(self._tensors[name]) < len(values):
            shape = (len(values) + len(values) // 4, *values.shape[1:])
            self._tensors[name] = values.new_empty(shape, device=self._device)
            if self.graphs is not None:
                self.graphs.clear()
        self._tensors[name][: len(values)] = values

    def _take(self, name: str, steps: Tensor) -> Tensor:
        tensor = self._tensors[name]
        return tensor.index_select(0, steps) if tensor.numel() else tensor[: len(steps)]

    def _select(self, units: Indices) -> Selection:
        if not self._spec.rnn_size:
            return Selection(torch.from_numpy(units).to(self._device))
        firsts = self._bounds[units]
        lengths = self._bounds[units + 1] - firsts
        sequence, time = np.nonzero(np.arange(lengths.max()) < lengths[:, None])
        padded = np.zeros((lengths.max(), len(units)), np.int64)
        padded[time, sequence] = np.arange(len(time))
        indices = (firsts[sequence] + time, padded, time * len(units) + sequence, firsts)
        return Selection._make(torch.from_numpy(index).to(self._device) for index in indices)

    def _encode(self, selection: Selection) -> tuple[Tensor, Tensor]:
        """Return the standardised features, and the hidden input of the actor and the critic."""
        features = self._take("features", selection.steps)
        masks = self._take("masks", selection.steps) if self._spec.scores_rows else None
        hidden = self._model.encode(features, self._take("pixels", selection.steps), masks)
        if selection.firsts is not None:
            sequences = hidden[selection.padded]
            hidden = self._model.unroll(sequences, self._take("rnn_state", selection.firsts))
            hidden = hidden.flatten(0, 1)[selection.unpadded]
        return features, hidden

    def _act(self, selection: Selection, hidden: Tensor) -> dict[str, Tensor]:
        outputs, actions = self._model.module.actor(hidden), self._take("actions", selection.steps)
        masks = self._take("masks", selection.steps) if self._masked else None
        log_probs, entropy = self._distribution.evaluate_torch(outputs, masks, actions)
        return {"log_probs": log_probs, "entropy": entropy, "outputs": outputs, "actions": actions}

    def _value(self, selection: Selection, hidden: Tensor) -> Tensor:
        states = self._take("states", selection.steps) if self._spec.state_size else None
        return self._model.value(hidden, states)

    def _forward(self, selection: Selection, networks: Collection[str]) -> dict[str, Tensor]:
        features, hidden = self._encode(selection)
        with torch.set_grad_enabled(ACTOR in networks and torch.is_grad_enabled()):
            forward = self._act(selection, hidden)
        if CRITIC in networks:
            forward["values"] = self._value(selection, hidden)
        else:
            forward["values"] = torch.zeros_like(forward["log_probs"])
        targets = {name: self._take(name, selection.steps) for name in self._target_names}
        return forward | targets | {"features": features}

    @torch.enable_grad()  # the user's program may have switched gradients off
    def _gradient(self, loss: Loss, selection: Selection) -> tuple[Tensor, list[Tensor]]:
        forward = self._forward(selection, loss.networks)
        gradient = self._networks.gradient(loss.torch(forward))
        with torch.no_grad():
            return gradient, [loss.torch_metric(name, forward).mean() for name in loss.metrics]
