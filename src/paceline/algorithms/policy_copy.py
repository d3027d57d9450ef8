"""Asking a policy what it would do at steps of a replay buffer."""

from collections.abc import Callable

import numpy as np

from paceline.data.model_spec import ModelSpec
from paceline.data.replay_buffer import ReplayBuffer, Slots
from paceline.data.steps import Flags
from paceline.data.weights import Weights
from paceline.engines import make_network
from paceline.engines.base import Floats
from paceline.engines.normalizer import standardize
from paceline.options import EngineOptions

# The most that the network runs on at a time, so that images take little memory.
_MOST_BYTES, _MOST_ROWS = 1 << 22, 4096


class PolicyCopy:
    """One version of a policy, which stays unchanged while the learner's networks are trained."""

    def __init__(
        self,
        spec: ModelSpec,
        options: EngineOptions,
        preferred: Callable[[ModelSpec, Floats, Flags], Floats],
        weights: Weights,
    ) -> None:
        """`preferred` turns the network's outputs, and their masks, into actions."""
        self._spec, self._preferred = spec, preferred
        self._network = make_network(spec, options.engine, options.device)
        self.load(weights)

    def load(self, weights: Weights) -> None:
        self.weights = weights
        self._network.load(weights.parameters)

    def actions(self, buffer: ReplayBuffer, slots: Slots) -> Floats:
        """Return the policy's preferred action for the observation in each slot."""
        distinct, places = np.unique(slots, return_inverse=True)
        rows = min(_MOST_ROWS, 1 + _MOST_BYTES // buffer.bytes.shape[1])
        parts = np.split(distinct, range(rows, len(distinct), rows))
        return np.concatenate([self._actions(buffer, part) for part in parts])[places]

    def agrees(self, buffer: ReplayBuffer, slots: Slots) -> Flags:
        """Return, for each slot, whether the stored action is the one that the policy prefers."""
        same = self.actions(buffer, slots) == buffer.records["actions"][slots]
        return np.asarray(same.all(axis=1))

    def _actions(self, buffer: ReplayBuffer, slots: Slots) -> Floats:
        inputs = buffer.inputs(slots)
        inputs = inputs._replace(features=standardize(inputs.features, *self.weights.scaling))
        outputs = self._network.forward(inputs)[0]
        return self._preferred(self._spec, outputs, buffer.records["masks"][slots])
