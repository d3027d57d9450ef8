"""The built-in MLP on the fused engine."""

from collections.abc import Collection, Mapping

import numpy as np

from paceline.data.layers import ACTOR, CRITIC, LayerTable
from paceline.data.model_spec import ModelSpec
from paceline.data.spaces import Inputs
from paceline.engines.base import Floats
from paceline.engines.fused.passes import Trainable
from paceline.engines.kernels.layers import Net, aligned
from paceline.engines.kernels.network import FusedLoss, MlpModel, infer
from paceline.engines.kernels.target import BLOCK_ROWS


class FusedNetwork:
    """The MLP as a Network, for acting."""

    def __init__(self, spec: ModelSpec) -> None:
        self._table, self._parameters = spec.layers, aligned(spec.layers.actor.stop)
        self.net = Net.over(self._parameters, self._table.network(ACTOR))
        self.log_std = self._parameters[self._table.distribution]

    def load(self, parameters: Floats) -> None:
        self._parameters[:], self._loaded = parameters[: len(self._parameters)], parameters

    def value(self, inputs: Inputs) -> Floats:
        critic = Net.over(self._loaded.copy(), self._table.network(CRITIC))
        return infer(critic[:], np.concatenate([inputs.features, inputs.states], axis=1))[:, 0]

    def forward(self, inputs: Inputs) -> tuple[Floats, Floats, Floats]:
        return infer(self.net[:], inputs.features), self.log_std, inputs.rnn_state


class FusedMlp(Trainable):
    """One MLP on compiled kernels, under any FusedLoss."""

    block_steps, adds_in_place = BLOCK_ROWS, True

    def __init__(self, initial: Floats, network: LayerTable, max_norm: float | None) -> None:
        super().__init__(initial, (len(initial),), max_norm)
        rows = (row._replace(offset=row.offset - network.span.start) for row in network.rows)
        self._network, self._nets = LayerTable(tuple(rows)), list[Net]()

    def load(self, inputs: Floats) -> None:
        """Take the rows that `models` read."""
        self._inputs = inputs

    def models(
        self, losses: Mapping[str, FusedLoss], running: Collection[str], threads: int
    ) -> list[MlpModel]:
        """The network, with working memory for each thread."""
        while len(self._nets) < threads:
            self._nets.append(Net.over(self.parameters, self._network))
        (loss,) = losses.values()
        return [MlpModel(net, loss, self._inputs) for net in self._nets[:threads]]
