"""The built-in MLP on the fused engine."""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from paceline.data.layers import ACTOR, CRITIC
from paceline.data.model_spec import ModelSpec
from paceline.data.spaces import Inputs
from paceline.data.steps import Flags
from paceline.engines.base import Floats, Indices
from paceline.engines.fused.batch import FusedBatch
from paceline.engines.fused.scheduler import Scheduler
from paceline.engines.kernels.layers import Net, aligned
from paceline.engines.kernels.lone_row import LoneRow, forward_lone_row
from paceline.engines.kernels.network import EitherLoss, FusedLosses, MlpModel, infer
from paceline.engines.kernels.target import BLOCK_ROWS
from paceline.engines.normalizer import standardize


class MlpActor(NamedTuple):
    """The MLP as a FusedActor."""

    fields: tuple[Any, ...]  # of its Net, and of its LoneRow

    def outputs_for(self, features: Floats, masks: Flags, scaling: Floats) -> Floats:
        lone = LoneRow(*self.fields[1])
        if len(features) == 1 and len(lone.layers):
            forward_lone_row(lone, features, scaling)
            return lone.outputs
        return infer(self.fields[0], standardize(features, scaling[0], scaling[1], scaling[2]))


class FusedNetwork:
    """The MLP as a Network, for acting."""

    def __init__(self, spec: ModelSpec) -> None:
        self._table, self._parameters = spec.layers, aligned(spec.layers.actor.stop)
        self._layers = layers = self._table.network(ACTOR)
        self._lone = LoneRow.shaped_like(layers)
        self.actor = MlpActor((Net.over(self._parameters, layers)[:], self._lone[:]))
        self.distribution_parameters = self._parameters[self._table.distribution]

    def load(self, parameters: Floats) -> None:
        self._parameters[:], self._loaded = parameters[: len(self._parameters)], parameters
        self._lone.load(self._parameters, self._layers)

    def value(self, inputs: Inputs) -> Floats:
        critic = Net.over(self._loaded.copy(), self._table.network(CRITIC))
        return infer(critic[:], np.concatenate([inputs.features, inputs.states], axis=1))[:, 0]

    def forward(self, inputs: Inputs) -> tuple[Floats, Floats, Floats]:
        outputs = infer(self.actor.fields[0], inputs.features)
        return outputs, self.distribution_parameters, inputs.rnn_state


class MlpBatch(FusedBatch):
    """Epochs of the MLP. Its actor and critic share nothing, so each is a Job of its own."""

    block_steps, one_job, joint = BLOCK_ROWS, False, False

    def __init__(self, spec: ModelSpec, scheduler: Scheduler, sequence_len: int) -> None:
        super().__init__(spec, scheduler, sequence_len)
        flat = self._parameters
        self._net_of = cache(lambda name, thread: Net.over(flat, spec.layers.network(name)))

    def _take_inputs(self, inputs: Inputs, bounds: Indices) -> None:
        self._inputs = {ACTOR: inputs.features, CRITIC: inputs.features}
        if inputs.states.size:
            self._inputs[CRITIC] = np.concatenate([inputs.features, inputs.states], axis=1)

    def _model(self, networks: Sequence[str], losses: FusedLosses, thread: int) -> MlpModel:
        (name,) = networks
        loss = EitherLoss(losses.actor, losses.critic, name == ACTOR)
        return MlpModel(self._net_of(name, thread), loss, self._inputs[name])
