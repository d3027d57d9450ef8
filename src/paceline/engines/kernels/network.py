"""The MLP under a loss, and for acting."""

from typing import Any, NamedTuple, Protocol

import numpy as np

from paceline.engines.base import Floats, Indices
from paceline.engines.kernels.layers import NOT_TO_INPUTS, Net, backward, forward, pitch_for
from paceline.engines.kernels.target import BLOCK_ROWS, TARGET
from paceline.engines.kernels.vectors import Pointer
from paceline.runtime.jit import compiled_method, kernel


class FusedLoss(Protocol):
    """A loss on one network's outputs: a NamedTuple of its settings and of every step's data."""

    @staticmethod
    def metrics() -> tuple[str, ...]:
        """The names of `totals`."""

    @compiled_method
    def differentiate(
        self,
        net: Net,
        rows: Indices,
        outputs: Pointer,
        share: float,
        gradient: Floats,
        totals: Floats,
    ) -> None:
        """Add one block's metrics to `totals`, and put in `net.deltas[0]` the gradient at its
        `outputs`, 0 in the padding. Each row counts for `share` of the mean loss. It may add one
        float32 to each of the distribution's own parameters, at the end of `gradient`."""


class MlpModel(NamedTuple):
    """One MLP as a Model. Its units are rows of `inputs`, at most BLOCK_ROWS to a block.

    A block adds to each element of the gradient once, so blocks may add in place.
    """

    net: Net
    loss: FusedLoss
    inputs: Floats

    def differentiate_block(
        self, units: Indices, share: float, backpropagate: bool, gradient: Floats, totals: Floats
    ) -> None:
        net, pitch = self.net, pitch_for(len(units))
        outputs = forward(net, self.inputs, units, pitch)
        self.loss.differentiate(net, units, outputs, share, gradient, totals)
        if backpropagate:
            backward(net, gradient, outputs, pitch, NOT_TO_INPUTS)


# Holds the GIL: for the few rows of an acting step, threads lose more by passing it around.
@kernel(variant=TARGET.name)
def infer(fields: tuple[Any, ...], inputs: Floats) -> Floats:
    """The outputs of the Net with these `fields`, which Numba takes much faster as a plain tuple.

    A row's result does not depend on the others.
    """
    net, rows = Net(*fields), np.arange(len(inputs))
    outputs = np.empty((len(inputs), net.widths[-1]), np.float32)
    for start in range(0, len(rows), BLOCK_ROWS):
        block = rows[start : start + BLOCK_ROWS]
        pitch = pitch_for(len(block))
        results = forward(net, inputs, block, pitch)
        for r in range(len(block)):
            for j in range(outputs.shape[1]):
                outputs[start + r, j] = results[j * pitch + r]
    return outputs
