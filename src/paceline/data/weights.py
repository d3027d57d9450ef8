"""A policy's weights, as the learner publishes them to actors."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

# Standardised features are clipped here, so that one outlier cannot swamp a network.
FEATURE_LIMIT = 10.0


class Scaling(NamedTuple):
    """Networks read `clip((x - shift) * scale, -limit, limit)`, column by column."""

    shift: NDArray[np.float32]
    scale: NDArray[np.float32]
    limit: NDArray[np.float32]


@dataclass(frozen=True)
class Weights:
    """One version of one policy. Its arrays never change after it is published."""

    version: int
    parameters: NDArray[np.float32]
    scaling: Scaling
    # The mean and spread that convert the critic's output to reward units. None if it is untrained.
    value_scale: tuple[float, float] | None = None
    # Actors explore with noise at least this correlated over time: 0 is white noise, 1 is pink.
    noise_exponent: float = 0.0
    # Whether rollouts have their full length, even if they have yet to grow to it.
    full_rollouts: bool = False
    # Sent to actors and never stored: the snapshots to play against, and the chance of each.
    past_selves: tuple[tuple["Weights", float], ...] = ()

    def arrays(self) -> dict[str, NDArray[np.float32]]:
        return {"parameters": self.parameters, **self.scaling._asdict()}

    def describe(self) -> dict[str, Any]:
        critic = {"value_scale": self.value_scale} if self.value_scale else {}
        noise = {"noise_exponent": self.noise_exponent} if self.noise_exponent else {}
        rollouts = {"full_rollouts": True} if self.full_rollouts else {}
        return {"version": self.version, **self.arrays(), **critic, **noise, **rollouts}

    @classmethod
    def rebuild(cls, description: dict[str, Any]) -> "Weights":
        """The inverse of `describe`. It copies the arrays, which may be shared or read-only."""
        parameters, *scaling = (
            np.array(description[name], np.float32) for name in ("parameters", *Scaling._fields)
        )
        scale = description.get("value_scale")
        value_scale = (float(scale[0]), float(scale[1])) if scale else None
        noise = float(description.get("noise_exponent", 0))
        if not 0 <= noise <= 2:
            raise ValueError(f"its noise has the exponent {noise}")
        version, full = int(description["version"]), bool(description.get("full_rollouts"))
        return cls(version, parameters, Scaling(*scaling), value_scale, noise, full)
