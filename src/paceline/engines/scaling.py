"""Standardising features, to the bit alike for actors and learners."""

import numpy as np

from paceline.engines.base import Floats
from paceline.jit import kernel
from paceline.weights import Scaling


def standardize(features: Floats, scaling: Scaling) -> Floats:
    result = np.empty_like(features)
    standardize_into(features, *scaling, result)
    return result


@kernel()
def standardize_into(
    features: Floats, shift: Floats, scale: Floats, limit: Floats, out: Floats
) -> None:
    for row in range(features.shape[0]):
        for column in range(features.shape[1]):
            value = (features[row, column] - shift[column]) * scale[column]
            out[row, column] = min(max(value, -limit[column]), limit[column])
