"""The built-in MLP's parameters: one flat layout that both engines and all files share.

The actor's layers come first, each as weights [outputs, inputs] then biases; then the log
standard deviations; then the layers of each critic.
"""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from paceline.data.model_spec import ModelSpec
from paceline.engines.base import Floats
from paceline.engines.distributions import distribution_of

HIDDEN_GAIN = 2**0.5
POLICY_GAIN = 0.01  # so that the first policy is all but uniform
VALUE_GAIN = 1.0
INITIAL_LOG_STD = -0.5


class MlpLayout:
    """Where each part of the MLP lies in its flat parameters."""

    def __init__(self, spec: ModelSpec) -> None:
        features, hidden = spec.observations.features, spec.hidden
        self.actor_widths = (features, *hidden, distribution_of(spec).outputs(spec.actions))
        self.critic_widths = (features + spec.critic_extras, *hidden, 1)
        layers_end = count_parameters(self.actor_widths)
        self.log_std = slice(
            layers_end, layers_end + distribution_of(spec).own_parameters(spec.actions)
        )
        self.actor = slice(0, self.log_std.stop)
        self._critics = spec.critics
        self.size = self.actor.stop + spec.critics * count_parameters(self.critic_widths)
        self.critic = slice(self.actor.stop, self.size)

    def initial_parameters(self, seed: int) -> Floats:
        random = np.random.default_rng(seed)
        actor = initial_layers(self.actor_widths, POLICY_GAIN, random)
        log_std = np.full(self.log_std.stop - self.log_std.start, INITIAL_LOG_STD, np.float32)
        widths = [self.critic_widths] * self._critics
        critics = (initial_layers(own, VALUE_GAIN, random) for own in widths)
        return np.concatenate([actor, log_std, *critics])


def initial_layers(
    widths: tuple[int, ...], last_gain: float, random: np.random.Generator
) -> Floats:
    """Orthogonal weights (Saxe, McClelland and Ganguli, 2014) and zero biases."""
    parameters = np.zeros(count_parameters(widths), np.float32)
    *hidden, (last, _) = layers(parameters, widths)
    for weights, _ in hidden:
        weights[...] = HIDDEN_GAIN * orthogonal(random, *weights.shape)
    last[...] = last_gain * orthogonal(random, *last.shape)
    return parameters


def layers(parameters: Floats, widths: tuple[int, ...]) -> Iterator[tuple[Floats, Floats]]:
    """Views of each layer's weights and biases in one network's parameters."""
    start = 0
    for inputs, outputs in pairwise(widths):
        biases = start + inputs * outputs
        weights = parameters[start:biases].reshape(outputs, inputs)
        start = biases + outputs
        yield weights, parameters[biases:start]


def count_parameters(widths: tuple[int, ...]) -> int:
    return sum((inputs + 1) * outputs for inputs, outputs in pairwise(widths))


def orthogonal(random: np.random.Generator, rows: int, columns: int) -> Floats:
    q, r = np.linalg.qr(random.standard_normal((max(rows, columns), min(rows, columns))))
    tall: Floats = (q * np.sign(np.diag(r))).astype(np.float32)
    return tall if rows >= columns else tall.T
