"""How large a model is, without building it."""

import itertools
from collections.abc import Iterable

from paceline.data.model_spec import OWN_MODEL, ModelSpec
from paceline.data.spaces.observations import Part, channels_first
from paceline.engines.distributions import distribution_of


def least_parameters(spec: ModelSpec) -> int:
    """The weights of a built-in model's large layers. Nothing is known of the user's own."""
    if spec.model == OWN_MODEL:
        return 0
    outputs = distribution_of(spec).outputs(spec.actions)
    if spec.model == "mlp":  # the actor and the critic have the same hidden layers
        widths = (spec.observations.features, *spec.hidden)
        return 2 * _weights(widths) + widths[-1] * outputs
    widths = spec.hidden or (1,)
    inputs = int(spec.plain_features.sum()) + sum(map(_convolved, spec.images))
    recurrent = 8 * widths[0] ** 2 if spec.model == "lstm" else 0
    heads = 2 * _weights(widths) + widths[-1] * outputs + spec.state_size
    return inputs * widths[0] + recurrent + heads


def _weights(widths: Iterable[int]) -> int:
    return sum(before * after for before, after in itertools.pairwise(widths))


def _convolved(image: Part) -> int:
    """The fewest numbers that the built-in convolutions leave of an image."""
    _, height, width = channels_first(image.leaf.space.shape)[1]
    return 64 * max(0, height // 8 - 4) * max(0, width // 8 - 4)
