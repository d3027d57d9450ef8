"""Learning from replayed experience on the torch engine."""

import copy
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from paceline.data.replay_buffer import Draws, ReplayBuffer
from paceline.engines.base import ACTOR, CRITIC, GRAD_NORM, Floats, Indices, Metrics, Rates
from paceline.engines.replay import ReplayLoss, Transitions
from paceline.engines.torch.engine import TorchEngine


class TorchReplay:
    """ReplayNetworks for any Model that is not recurrent."""

    def __init__(self, engine: TorchEngine) -> None:
        self._engine, self._model = engine, engine.model
        self._target = copy.deepcopy(engine.model)

    @torch.no_grad()
    def descend(
        self,
        loss: ReplayLoss,
        buffer: ReplayBuffer,
        draws: Draws,
        steps: int,
        rates: Rates,
        tau: float,
    ) -> Metrics:
        model, target, optimizer = self._model, self._target, self._engine.optimizer
        size, means = len(draws.slots) // steps, []
        pairs = list(zip(target.parameters(), model.parameters(), strict=True))
        self._engine.scale_images()
        for ours, theirs in zip(target.buffers(), model.buffers(), strict=True):
            ours.copy_(theirs)
        optimizer.set_rates(rates)
        model.train()
        for first in range(0, len(draws.slots), size):
            batch = self._transitions(buffer, draws, slice(first, first + size))
            with torch.enable_grad():
                total, metrics = loss.torch(model, target, batch)
                gradient = optimizer.gradient(total)
            norm = optimizer.step(gradient, rates)[ACTOR if ACTOR in rates else CRITIC]
            means.append(torch.stack([*(metric.mean() for metric in metrics), norm]))
            for ours, theirs in pairs:
                ours.lerp_(theirs, tau)
        model.eval()
        names = (*loss.metrics, GRAD_NORM)
        return dict(zip(names, torch.stack(means).mean(dim=0).tolist(), strict=True))

    def flat_parameters(self) -> Floats:
        return self._engine.parameters()

    def state(self) -> dict[str, NDArray[Any]]:
        return self._engine.state() | {"targets": self._target.flat_parameters()}

    def restore(self, state: dict[str, NDArray[Any]]) -> None:
        self._engine.restore(state)
        self._target.load_flat(state["targets"])

    @property
    def own_parameter(self) -> float:
        return self._model.log_std.item()

    @own_parameter.setter
    def own_parameter(self, value: float) -> None:
        self._engine.clip_log_std(value, value)

    def set_max_grad_norm(self, limit: float | None) -> None:
        self._engine.set_max_grad_norm(limit)

    def _transitions(self, buffer: ReplayBuffer, draws: Draws, part: slice) -> Transitions:
        def tensor(array: NDArray[Any]) -> Tensor:
            return torch.from_numpy(array).to(self._model.log_std.device)

        def observed(slots: Indices) -> tuple[tuple[Tensor, Tensor], Tensor]:
            inputs = self._engine.normalizer.standardize(buffer.inputs(slots))
            masks = buffer.records["masks"][slots]
            return (tensor(inputs.features), tensor(inputs.pixels)), tensor(masks)

        slots, followers, returns, discounts = Draws._make(field[part] for field in draws)
        outcomes = map(tensor, (buffer.records["actions"][slots], returns, discounts))
        return Transitions._make((part, *observed(slots), *outcomes, *observed(followers)))
