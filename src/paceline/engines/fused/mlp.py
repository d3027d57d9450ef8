"""The built-in MLP on the fused engine."""

from collections.abc import Collection, Mapping

import numpy as np

from paceline.data.model_spec import ModelSpec
from paceline.data.spaces import Inputs
from paceline.engines.base import Floats
from paceline.engines.fused.passes import Trainable
from paceline.engines.kernels.layers import Net, aligned
from paceline.engines.kernels.network import FusedLoss, MlpModel, infer
from paceline.engines.kernels.target import BLOCK_ROWS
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
        seen = np.concatenate([inputs.features, inputs.states], axis=1)
        return infer(Net.over(critic, widths, self._activation)[:], seen)[:, 0]

    def forward(self, inputs: Inputs) -> tuple[Floats, Floats, Floats]:
        return infer(self.net[:], inputs.features), self.log_std, inputs.rnn_state


class FusedMlp(Trainable):
    """One MLP on compiled kernels, under any FusedLoss."""

    block_steps, adds_in_place = BLOCK_ROWS, True

    def __init__(
        self, initial: Floats, widths: tuple[int, ...], activation: str, max_norm: float | None
    ) -> None:
        super().__init__(initial, (len(initial),), max_norm)
        self._shape, self._nets = (widths, activation), list[Net]()

    def load(self, inputs: Floats) -> None:
        """Take the rows that `models` read."""
        self._inputs = inputs

    def models(
        self, losses: Mapping[str, FusedLoss], running: Collection[str], threads: int
    ) -> list[MlpModel]:
        """The network, with working memory for each thread."""
        while len(self._nets) < threads:
            self._nets.append(Net.over(self.parameters, *self._shape))
        (loss,) = losses.values()
        return [MlpModel(net, loss, self._inputs) for net in self._nets[:threads]]
