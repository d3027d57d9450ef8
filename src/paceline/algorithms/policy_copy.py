"""Asking a policy what it would do at steps of a replay buffer."""

from collections.abc import Callable
from typing import Any

import numpy as np

from paceline.data.model_spec import SQUASHED_GAUSSIAN, ModelSpec
from paceline.data.replay_buffer import ReplayBuffer, Slots
from paceline.data.steps import Flags
from paceline.data.weights import Weights
from paceline.engines import make_network
from paceline.engines.base import Floats
from paceline.engines.normalizer import standardize_features
from paceline.options import EngineOptions

# Limits on the input of one forward pass, so that images take little memory.
_MOST_BYTES, _MOST_ROWS = 1 << 22, 4096

Preferred = Callable[[ModelSpec, Floats, Flags], Floats]  # from outputs and masks to actions
Blur = Callable[..., Any]


class PolicyCopy:
    """A network that runs fixed versions of a policy, while the learner's networks are trained."""

    def __init__(self, spec: ModelSpec, options: EngineOptions, preferred: Preferred) -> None:
        self._spec, self._preferred = spec, preferred
        self._network = make_network(spec, options.engine, options.device)
        self._weights: Weights | None = None

    def actions(
        self, weights: Weights, buffer: ReplayBuffer, slots: Slots, blur: Blur | None = None
    ) -> Floats:
        """Return the action that these weights prefer for the observation in each slot. `blur`
        gives noise of the shape that it is asked for, to add to the standardised features."""
        if weights is not self._weights:
            self._network.load(weights.parameters)
            self._weights = weights
        distinct, places = np.unique(slots, return_inverse=True)
        rows, actions = min(_MOST_ROWS, 1 + _MOST_BYTES // buffer.bytes.shape[1]), []
        for part in np.split(distinct, range(rows, len(distinct), rows)):
            inputs = standardize_features(self._spec, buffer.inputs(part), weights.scaling)
            if blur:
                inputs.features[:] += blur(inputs.features.shape)
            outputs = self._network.forward(inputs)[0]
            actions.append(self._preferred(self._spec, outputs, inputs.masks))
        return np.concatenate(actions)[places]

    def executed(
        self, weights: Weights, buffer: ReplayBuffer, slots: Slots, blur: Blur | None = None
    ) -> Floats:
        """Return the same `actions` in the form in which a buffer stores executed ones."""
        actions = self.actions(weights, buffer, slots, blur)
        if self._spec.distribution == SQUASHED_GAUSSIAN:
            actions = np.tanh(actions)
        return self._spec.actions.executed(actions)

    def agrees(self, weights: Weights, buffer: ReplayBuffer, slots: Slots) -> Flags:
        """Return, for each slot, whether the stored action is the one that the weights prefer."""
        same = self.actions(weights, buffer, slots) == buffer.records["actions"][slots]
        return np.asarray(same.all(axis=1))
