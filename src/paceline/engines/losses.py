"""The losses that belong to no algorithm."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from paceline.engines.base import ACTOR, OUTPUTS, Columns, Floats, Indices
from paceline.engines.kernels.layers import ZERO, Net, pitch_for
from paceline.engines.kernels.vectors import Pointer, at

if TYPE_CHECKING:
    from torch import Tensor


class OutputGradient:
    """The Loss whose gradient at the actor's outputs is the target `output_gradient`."""

    networks, metrics = (ACTOR,), ()

    def constants(self) -> tuple[float, ...]:
        return ()

    def fused(self, network: str, columns: Columns, distribution: Any) -> "FusedOutputGradient":
        return FusedOutputGradient(columns["output_gradient"])

    def torch(self, forward: Mapping[str, "Tensor"]) -> "Tensor":
        return (forward[OUTPUTS] * forward["output_gradient"]).sum(dim=1).mean()

    def torch_metric(self, name: str, forward: Mapping[str, "Tensor"]) -> "Tensor":
        raise KeyError(name)


class FusedOutputGradient(NamedTuple):
    """The same, for any network of the fused engine."""

    slopes: Floats  # [row, output]

    @staticmethod
    def metrics() -> tuple[str, ...]:
        return ()

    def differentiate(
        self,
        net: Net,
        rows: Indices,
        outputs: Pointer,
        share: float,
        gradient: Floats,
        totals: Floats,
    ) -> None:
        pitch = pitch_for(len(rows))
        for j in range(self.slopes.shape[1]):
            delta = at(net.deltas, j * pitch)
            for r in range(pitch):
                delta[r] = np.float32(share) * self.slopes[rows[r], j] if r < len(rows) else ZERO


class Outputs(NamedTuple):
    """A FusedLoss that only fills in the network's `outputs`."""

    outputs: Floats  # [row, output]

    @staticmethod
    def metrics() -> tuple[str, ...]:
        return ()

    def differentiate(
        self,
        net: Net,
        rows: Indices,
        outputs: Pointer,
        share: float,
        gradient: Floats,
        totals: Floats,
    ) -> None:
        pitch = pitch_for(len(rows))
        for j in range(self.outputs.shape[1]):
            for r in range(len(rows)):
                self.outputs[rows[r], j] = outputs[j * pitch + r]
