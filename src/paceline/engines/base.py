"""The types and constants that all parts of the engines share."""

from collections.abc import Mapping
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from paceline.data.layers import ACTOR, CRITIC
from paceline.data.spaces import Inputs

Floats = NDArray[np.float32]
Indices = NDArray[np.int64]
Metrics = dict[str, float]
Rates = Mapping[str, float]  # the learning rate of each network that a gradient step changes

# The two groups of parameters that are clipped and stepped separately, in their order in the flat
# parameters. Shared layers belong to the actor, and all critics together are one group.
NETWORKS = (ACTOR, CRITIC)
GRAD_NORM = "GradNorm"  # the name of the metric for the gradient's norm before clipping
ADAM_BETAS = (0.9, 0.999)
ADAM_EPSILON = 1e-5


class Network(Protocol):
    """A policy's network for acting. It has no optimiser; training uses `Networks`."""

    def load(self, parameters: Floats) -> None: ...

    def forward(self, inputs: Inputs) -> tuple[Floats, Floats, Floats]:
        """For standardised inputs, return the actor's outputs, the parameters of the action
        distribution, and the next recurrent state."""
