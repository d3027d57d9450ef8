"""The built-in MLP on the fused engine."""

from collections.abc import Collection, Mapping

import numpy as np

from paceline.data.model_spec import ModelSpec
from paceline.data.spaces import Inputs
from paceline.engines.base import Floats
from paceline.engines.fused.passes import Pass, Trainable
from paceline.engines.kernels.descent import GRADIENT
from paceline.engines.kernels.layers import Net, aligned
from paceline.engines.kernels.network import FusedLoss, MlpModel, infer
from paceline.engines.kernels.target import BLOCK_ROWS
from paceline.engines.losses import FusedOutputGradient
from paceline.engines.mlp import MlpLayout


class FusedNetwork:
    """The MLP as a Network, for acting."""

    def __init__(self, spec: ModelSpec) -> None:
        self._layout, self._activation = MlpLayout(spec), spec.activation
        parameters = aligned(self._layout.actor.stop)
        self.net = Net.over(parameters, self._layout.actor_widths, spec.activation)
        self.log_std = parameters[self._layout.log_std]

    def load(self, parameters: Floats) -> None:
        self.net.parameters[:], self._loaded = parameters[self._layout.actor], parameters

    def value(self, inputs: Inputs) -> Floats:
        widths, critic = self._layout.critic_widths, self._loaded[self._layout.critic].copy()
        return infer(Net.over(critic, widths, self._activation)[:], inputs.features)[:, 0]

    def forward(self, inputs: Inputs) -> tuple[Floats, Floats, Floats]:
        return infer(self.net[:], inputs.features), self.log_std, inputs.rnn_state


class FusedMlp(Trainable):
    """An Mlp on compiled kernels, under any FusedLoss."""

    block_steps, adds_in_place = BLOCK_ROWS, True

    def __init__(
        self, initial: Floats, widths: tuple[int, ...], activation: str, max_norm: float | None
    ) -> None:
        super().__init__(initial, (len(initial),), max_norm)
        self._shape = (widths, activation)
        self.net = Net.over(self.parameters, widths, activation)
        self._nets = [self.net]

    def nets(self, threads: int) -> list[Net]:
        """The network, with working memory for each thread."""
        while len(self._nets) < threads:
            self._nets.append(Net.over(self.parameters, *self._shape))
        return self._nets[:threads]

    def load(self, inputs: Floats) -> None:
        """Take the rows that `models` read."""
        self._inputs = inputs

    def models(
        self, losses: Mapping[str, FusedLoss], running: Collection[str], threads: int
    ) -> list[MlpModel]:
        (loss,), inputs = losses.values(), self._inputs
        return [MlpModel(net, loss, inputs, inputs[:0]) for net in self.nets(threads)]

    def forward(self, inputs: Floats) -> Floats:
        return infer(self.net[:], inputs)

    def backward(self, inputs: Floats, output_gradient: Floats) -> Floats:
        rows, at_inputs = np.arange(len(inputs)), np.empty_like(inputs)
        model = MlpModel(self.net, FusedOutputGradient(output_gradient), inputs, at_inputs)
        Pass(self, [model], (), rows, np.ones_like(rows), GRADIENT).calls[0]()
        return at_inputs * np.float32(len(rows))

    def step(self, rate: float) -> float:
        return self.step_group(0, rate)
