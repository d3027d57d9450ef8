"""The built-in recurrent model, without images, on the fused engine."""

from collections.abc import Collection, Mapping

import numpy as np

from paceline.data.layers import ENCODER
from paceline.data.model_spec import ModelSpec
from paceline.data.spaces import Inputs
from paceline.engines.base import ACTOR, CRITIC, Floats, Indices
from paceline.engines.fused.passes import Trainable
from paceline.engines.kernels.layers import Net, aligned
from paceline.engines.kernels.lstm import Lstm, transpose_weights
from paceline.engines.kernels.network import FusedLoss
from paceline.engines.kernels.recurrent import Head, RecurrentModel, infer_step

# A block turns the weights anew and has a gradient of its own, which costs as much as ten steps.
_BLOCK_STEPS = 128


def _networks(spec: ModelSpec, parameters: Floats, rows: int) -> tuple[Lstm, Net, Net, Net]:
    """The Lstm, the encoder, the actor and the critic, with working memory for so many rows."""
    table = spec.layers
    encoder, actor, critic = (
        Net.over(parameters, table.network(name)) for name in (ENCODER, ACTOR, CRITIC)
    )
    return Lstm.over(parameters, table, spec.state_size, rows), encoder, actor, critic


class FusedLstmNetwork:
    """The recurrent model as a Network, for acting."""

    def __init__(self, spec: ModelSpec) -> None:
        self._parameters = aligned(spec.layers.size)
        self._lstm, encoder, self._actor, self._critic = _networks(spec, self._parameters, rows=32)
        self._shared = (self._lstm[:], encoder[:])
        self._log_std = self._parameters[spec.layers.distribution]

    def load(self, parameters: Floats) -> None:
        self._parameters[: len(parameters)] = parameters
        transpose_weights(self._lstm)

    def value(self, inputs: Inputs) -> Floats:
        values, _ = infer_step(*self._shared, self._critic[:], inputs.features, inputs.rnn_state)
        return values[:, 0]

    def forward(self, inputs: Inputs) -> tuple[Floats, Floats, Floats]:
        outputs, state = infer_step(
            *self._shared, self._actor[:], inputs.features, inputs.rnn_state
        )
        return outputs, self._log_std, state


class FusedLstm(Trainable):
    """The recurrent model under any two FusedLosses. Its groups are the actor and the critic."""

    block_steps, adds_in_place = _BLOCK_STEPS, False

    def __init__(self, spec: ModelSpec, initial: Floats, max_norm: float | None) -> None:
        self._spec, self._layout = spec, spec.layers
        super().__init__(initial, (self._layout.actor.stop, self._layout.size), max_norm)
        self._rows = np.arange(0)
        self._networks: list[tuple[Lstm, Net, Net, Net]] = []

    def load(self, inputs: Inputs, bounds: Indices) -> None:
        """Take the steps that `models` read. Sequence `s` begins at `bounds[s]`."""
        self._data = (inputs.features, inputs.states, inputs.rnn_state, bounds)
        if (longest := max(self.block_steps, np.diff(bounds).max())) > len(self._rows):
            self._rows, self._networks = np.arange(longest), []

    def models(
        self, losses: Mapping[str, FusedLoss], running: Collection[str], threads: int
    ) -> list[RecurrentModel]:
        """The metrics of the `running` networks come one after another."""
        while len(self._networks) < threads:
            self._networks.append(_networks(self._spec, self.parameters, len(self._rows)))
        layout, before = self._layout, len(losses[ACTOR].metrics()) * (ACTOR in running)
        actor = (
            losses[ACTOR],
            ACTOR in running,
            layout.network(ACTOR).span.start,
            layout.actor.stop,
            0,
        )
        critic = (losses[CRITIC], CRITIC in running, layout.critic.start, layout.size, before)
        return [
            RecurrentModel(
                lstm, encoder, Head(own, *actor), Head(other, *critic), *self._data, self._rows
            )
            for lstm, encoder, own, other in self._networks[:threads]
        ]
