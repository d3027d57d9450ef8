"""PyTorch's Adam on one flat tensor, with the actor and the critic clipped and stepped apart."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.optim.adam import adam

from paceline.engines.base import ADAM_BETAS, ADAM_EPSILON, Parts, Rates
from paceline.engines.torch.model import flatten


class FlatAdam:
    """The model's parameters become views of one tensor, so a step is a few large operations.
    Rates and step counts stay on the device, where a recorded graph can read them."""

    def __init__(self, actor: list[Tensor], critic: list[Tensor], max_norm: float | None) -> None:
        self._trained, self._max_norm = actor + critic, max_norm
        self._flat = flatten(parameter.detach() for parameter in self._trained)
        sizes = [parameter.numel() for parameter in self._trained]
        for parameter, view in zip(self._trained, self._flat.split(sizes), strict=True):
            parameter.data = view.view(parameter.shape)
        self._sizes = [sum(sizes[: len(actor)]), sum(sizes[len(actor) :])]
        self._first, self._second = torch.zeros_like(self._flat), torch.zeros_like(self._flat)
        self._steps, self._rates = self._flat.new_zeros(2), self._flat.new_zeros(2)
        halves = (whole.split(self._sizes) for whole in (self._flat, self._first, self._second))
        self._halves = list(zip(*halves, self._steps, self._rates, strict=True))

    def gradient(self, loss: Tensor) -> Tensor:
        return flatten(torch.autograd.grad(loss, self._trained, materialize_grads=True))

    def set_rates(self, rates: Rates) -> None:
        self._rates.copy_(torch.tensor(rates))

    def step(self, gradient: Tensor, parts: Parts) -> Tensor:
        """Returns the norm of the actor's gradient, before clipping."""
        norms = []
        for moves, own, half in zip(parts, gradient.split(self._sizes), self._halves, strict=True):
            norms.append(torch.linalg.vector_norm(own))
            if not moves:
                continue
            if self._max_norm is not None:
                own.div_(((norms[-1] + 1e-6) / self._max_norm).clamp_(min=1))
            parameters, first, second, steps, rate = half
            adam(
                [parameters],
                [own],
                [first],
                [second],
                [],
                [steps],
                fused=True,
                capturable=own.is_cuda,
                amsgrad=False,
                beta1=ADAM_BETAS[0],
                beta2=ADAM_BETAS[1],
                lr=rate,
                weight_decay=0,
                eps=ADAM_EPSILON,
                maximize=False,
            )
        norm: Tensor = norms[0]
        return norm

    def state(self) -> dict[str, NDArray[Any]]:
        arrays = {name: t.numpy(force=True).copy() for name, t in self._tensors().items()}
        return arrays | {"adam_steps": arrays["adam_steps"].astype(np.int64)}

    def restore(self, state: dict[str, NDArray[Any]]) -> None:
        for name, tensor in self._tensors().items():
            tensor.copy_(torch.from_numpy(state[name]))

    def _tensors(self) -> dict[str, Tensor]:
        moments = {"first_moments": self._first, "second_moments": self._second}
        return moments | {"adam_steps": self._steps}
