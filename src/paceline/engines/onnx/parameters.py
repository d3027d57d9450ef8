"""How a graph's inputs refer to slices of the flat parameters."""

import math
from collections.abc import Mapping, Sequence

from paceline.engines.base import Floats

# An input named "parameters_120" is the slice of the flat parameters that begins at 120.
PREFIX = "parameters_"


def as_inputs(parameters: Floats, shapes: Mapping[str, Sequence[int]]) -> dict[str, Floats]:
    """The values of those of a graph's inputs that are weights."""
    values = {}
    for name, shape in shapes.items():
        if name.startswith(PREFIX):
            start = int(name.removeprefix(PREFIX))
            values[name] = parameters[start : start + math.prod(shape)].reshape(shape)
    return values
