"""The torch engine's Networks: a Model, its target copy, and PyTorch's fused Adam."""

import copy
from collections.abc import Collection
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.optim.adam import adam

from paceline.data.model_spec import ModelSpec
from paceline.data.weights import Weights
from paceline.engines.base import ADAM_BETAS, ADAM_EPSILON, NETWORKS, Floats, Rates
from paceline.engines.networks import Networks
from paceline.engines.torch.model import Model, build_model, find_device, flatten
from paceline.options import EngineOptions


class TorchNetworks(Networks):
    """The gradient and Adam's moments are each one flat tensor. Learning rates and step counts
    stay on the device, where a recorded CUDA graph can read their current values.

    Each parameter tensor keeps its own memory. Packed together they would lose the alignment that
    CUDA's libraries need, and cuDNN moves an LSTM's parameters into a buffer of its own.
    """

    def __init__(self, spec: ModelSpec, options: EngineOptions, seed: int) -> None:
        super().__init__(spec, options)
        self.device = find_device(options.device)
        self.model = build_model(spec, seed).to(self.device)
        self._groups = groups = self.model.groups()[: len(NETWORKS)]
        self._trained = [parameter for group in groups for parameter in group]
        for parameter in self._trained:  # the fused step pairs elements by their order in memory
            parameter.data = parameter.data.contiguous()
        self.sizes = [sum(parameter.numel() for parameter in group) for group in groups]
        zeros = self._trained[0].new_zeros
        first, second = zeros(sum(self.sizes)), zeros(sum(self.sizes))
        self._rates = zeros(len(groups))
        # PyTorch counts steps per parameter tensor. Each row holds one network's (equal) counts.
        self._steps = zeros(len(groups), max(map(len, groups)))
        self._adams = [
            partial(
                adam,
                group,
                exp_avgs=_shaped_like(group, first.split(self.sizes)[index]),
                exp_avg_sqs=_shaped_like(group, second.split(self.sizes)[index]),
                max_exp_avg_sqs=[],
                state_steps=list(self._steps[index, : len(group)]),
                fused=True,
                capturable=self.device.type == "cuda",
                amsgrad=False,
                beta1=ADAM_BETAS[0],
                beta2=ADAM_BETAS[1],
                lr=self._rates[index],
                weight_decay=0,
                eps=ADAM_EPSILON,
                maximize=False,
            )
            for index, group in enumerate(groups)
        ]
        self._tensors = {"first_moments": first, "second_moments": second}
        offset, values = spec.layers.distribution.start, self.model.distribution_parameters.detach()
        for name, place in spec.layers.parameters.items():
            self._tensors[name] = values[place.start - offset : place.stop - offset]

    @cached_property
    def target(self) -> Model:
        return copy.deepcopy(self.model)

    def read(self, name: str) -> NDArray[Any]:
        if name == "parameters":
            self.scale_images()
            return self.model.flat_parameters()
        if name == "targets":
            return self.target.flat_parameters()
        if name == "adam_steps":
            return self._steps[:, 0].numpy(force=True).astype(np.int64)
        return self._tensors[name].numpy(force=True).copy()

    @torch.no_grad()
    def write(self, name: str, values: NDArray[Any] | float) -> None:
        if name in ("parameters", "targets"):
            model = self.model if name == "parameters" else self.target
            model.load_flat(np.asarray(values))
        else:
            tensor = self._steps.T if name == "adam_steps" else self._tensors[name]
            tensor.copy_(torch.tensor(values, dtype=tensor.dtype))

    def step(self, gradient: Floats | Tensor, rates: Rates) -> float:
        self.set_rates(rates)
        # Clipping changes the gradient in place, so the caller's is copied.
        return float(self.apply(torch.asarray(gradient, device=self.device, copy=True), rates))

    def start_from(self, weights: Weights) -> None:
        super().start_from(weights)
        for name in self.normalizer.images:
            scaling = self.model.image_scalings.get_buffer(name).numpy(force=True)
            self.normalizer.moments[name].adopt(*scaling)

    def scale_images(self) -> None:
        """Copy the normaliser's statistics of images into the model, which applies them."""
        for name in self.normalizer.images:
            if (moments := self.normalizer.moments[name]).count:
                scaling = torch.from_numpy(np.stack(moments.scaling()[:2]))
                self.model.image_scalings.get_buffer(name).copy_(scaling)

    def gradient(self, loss: Tensor) -> Tensor:
        # In PyTorch 2.9, the zeros for unused parameters themselves require gradients.
        return flatten(torch.autograd.grad(loss, self._trained, materialize_grads=True)).detach()

    def set_rates(self, rates: Rates) -> None:
        self._rates.copy_(torch.tensor([rates.get(name, 0.0) for name in NETWORKS]))

    @torch.no_grad()
    def apply(self, gradient: Tensor, networks: Collection[str]) -> Tensor:
        """Do `step` at the rates that were last set, without any copy to or from the device."""
        norms = []
        for index, part in enumerate(gradient.split(self.sizes)):
            if NETWORKS[index] in networks:
                norms.append(torch.linalg.vector_norm(part))
                if self.max_grad_norm is not None:
                    part.div_(((norms[-1] + 1e-6) / self.max_grad_norm).clamp_(min=1))
                self._adams[index](_shaped_like(self._groups[index], part))
        first_norm: Tensor = norms[0]
        return first_norm


def _shaped_like(parameters: list[Tensor], flat: Tensor) -> list[Tensor]:
    """Return views of `flat` in the parameters' shapes. CUDA's fused Adam takes any alignment."""
    parts = flat.split_with_sizes([parameter.numel() for parameter in parameters])
    return [part.view_as(parameter) for part, parameter in zip(parts, parameters, strict=True)]
