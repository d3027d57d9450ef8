"""The parameters of the built-in recurrent model without images, as both engines lay them out.

First the encoder and the actor's layers, as in an MLP; then the LSTM's as in `torch.nn.LSTM`: the
weights for the input and for the last output, and two biases; then the log standard deviations; and
last the critic's layers.
"""

from itertools import accumulate, pairwise

import numpy as np

from paceline.data.model_spec import ModelSpec
from paceline.engines.base import Floats
from paceline.engines.distributions import distribution_of
from paceline.engines.mlp import (
    HIDDEN_GAIN,
    INITIAL_LOG_STD,
    POLICY_GAIN,
    VALUE_GAIN,
    MlpLayout,
    count_parameters,
    initial_layers,
    orthogonal,
)


class LstmLayout:
    """Where each part of the recurrent model lies in its flat parameters."""

    def __init__(self, spec: ModelSpec) -> None:
        width, *rest = spec.hidden or (64,)
        rest = rest or [width] * bool(spec.state_size)
        distribution = distribution_of(spec)
        self.width, self.encoder_widths = width, (spec.observations.features, width)
        self.actor_widths = (width, *rest, distribution.outputs(spec.actions))
        self.critic_widths = (width + spec.state_size, *rest, 1)
        sizes = (
            count_parameters(self.encoder_widths),
            count_parameters(self.actor_widths),
            8 * width * (width + 1),
            distribution.own_parameters(spec.actions),
            count_parameters(self.critic_widths),
        )
        parts = [slice(*bounds) for bounds in pairwise(accumulate(sizes, initial=0))]
        self.encoder, self.head, self.lstm, self.log_std, self.critic = parts
        self.actor, self.size = slice(0, self.log_std.stop), self.critic.stop

    def initial_parameters(self, seed: int) -> Floats:
        random, width = np.random.default_rng(seed), self.width
        parts = [
            initial_layers(self.encoder_widths, HIDDEN_GAIN, random),
            initial_layers(self.actor_widths, POLICY_GAIN, random),
            *(orthogonal(random, 4 * width, width).ravel() for _ in range(2)),
            np.zeros(8 * width, np.float32),
            np.full(self.log_std.stop - self.log_std.start, INITIAL_LOG_STD, np.float32),
            initial_layers(self.critic_widths, VALUE_GAIN, random),
        ]
        return np.concatenate(parts)


def layout_of(spec: ModelSpec) -> MlpLayout | LstmLayout:
    """Where the parameters lie, in a model that is `fusable`."""
    return MlpLayout(spec) if spec.model == "mlp" else LstmLayout(spec)
