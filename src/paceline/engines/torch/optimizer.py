"""PyTorch's Adam, with each network clipped and stepped apart."""

from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.optim.adam import adam

from paceline.engines.base import ADAM_BETAS, ADAM_EPSILON, Rates
from paceline.engines.torch.model import flatten


class _Network(NamedTuple):
    """What `adam` takes for one network. Each list has an entry for each parameter."""

    parameters: list[Tensor]
    first_moments: list[Tensor]
    second_moments: list[Tensor]
    steps: list[Tensor]
    rate: Tensor


class FlatAdam:
    """The optimiser of some networks, whose gradient and moments are each one flat tensor. Rates
    and step counts stay on the device, for a recorded graph to read.

    The parameters keep their own memory. Packed together they would lose the alignment that CUDA's
    libraries need, and cuDNN moves an LSTM's parameters into a buffer of its own.
    """

    def __init__(self, networks: dict[str, list[Tensor]], max_norm: float | None) -> None:
        self._trained = [parameter for own in networks.values() for parameter in own]
        self.max_norm = max_norm
        for parameter in self._trained:  # the fused step pairs elements by their order in memory
            parameter.data = parameter.data.contiguous()
        self._sizes = [sum(parameter.numel() for parameter in own) for own in networks.values()]
        zeros = self._trained[0].new_zeros
        self._first, self._second = zeros(sum(self._sizes)), zeros(sum(self._sizes))
        self._rates = zeros(len(networks))
        # PyTorch counts steps for each parameter. In one network's row, the counts are all equal.
        self._steps = zeros(len(networks), max(map(len, networks.values())))
        firsts, seconds = self._first.split(self._sizes), self._second.split(self._sizes)
        self._networks = {
            name: _Network(
                own,
                _shaped_like(own, firsts[index]),
                _shaped_like(own, seconds[index]),
                list(self._steps[index, : len(own)]),
                self._rates[index],
            )
            for index, (name, own) in enumerate(networks.items())
        }

    def gradient(self, loss: Tensor) -> Tensor:
        # In PyTorch 2.9, the zeros for unused parameters themselves require gradients.
        return flatten(torch.autograd.grad(loss, self._trained, materialize_grads=True)).detach()

    def set_rates(self, rates: Rates) -> None:
        self._rates.copy_(torch.tensor([rates.get(name, 0.0) for name in self._networks]))

    @torch.no_grad()
    def step(self, gradient: Tensor, networks: Collection[str]) -> dict[str, Tensor]:
        """Move `networks`. Returns every network's gradient norm, before clipping."""
        norms = {}
        for name, own in zip(self._networks, gradient.split(self._sizes), strict=True):
            norms[name] = torch.linalg.vector_norm(own)
            if name not in networks:
                continue
            if self.max_norm is not None:
                own.div_(((norms[name] + 1e-6) / self.max_norm).clamp_(min=1))
            network = self._networks[name]
            adam(
                network.parameters,
                _shaped_like(network.parameters, own),
                network.first_moments,
                network.second_moments,
                [],
                network.steps,
                fused=True,
                capturable=own.is_cuda,
                amsgrad=False,
                beta1=ADAM_BETAS[0],
                beta2=ADAM_BETAS[1],
                lr=network.rate,
                weight_decay=0,
                eps=ADAM_EPSILON,
                maximize=False,
            )
        return norms

    def state(self) -> dict[str, NDArray[Any]]:
        return {
            "first_moments": self._first.numpy(force=True).copy(),
            "second_moments": self._second.numpy(force=True).copy(),
            "adam_steps": self._steps[:, 0].numpy(force=True).astype(np.int64),
        }

    def restore(self, state: dict[str, NDArray[Any]]) -> None:
        self._first.copy_(torch.from_numpy(state["first_moments"]))
        self._second.copy_(torch.from_numpy(state["second_moments"]))
        self._steps.copy_(torch.from_numpy(state["adam_steps"])[:, None])


def _shaped_like(parameters: list[Tensor], flat: Tensor) -> list[Tensor]:
    """Views of `flat`. CUDA's fused Adam checks their alignment itself, and takes any."""
    parts = flat.split_with_sizes([parameter.numel() for parameter in parameters])
    return [part.view_as(parameter) for part, parameter in zip(parts, parameters, strict=True)]
