"""The kernels that run the built-in MLP, for training and for acting."""

from typing import Any, NamedTuple, Protocol

import numpy as np

from paceline.data.steps import Flags
from paceline.engines.base import Floats
from paceline.engines.kernels.layers import NOT_TO_INPUTS, Net, backward, forward, pitch_for
from paceline.engines.kernels.scheduler import Block
from paceline.engines.kernels.target import BLOCK_ROWS, TARGET
from paceline.engines.kernels.vectors import Pointer
from paceline.runtime.jit import compiled_method, inlined_method, kernel


class FusedLoss(Protocol):
    """A loss on one network's outputs: a NamedTuple of its settings and of every step's data."""

    @compiled_method
    def differentiate(self, net: Net, outputs: Pointer, block: Block) -> None:
        """Add the block's metrics to its `totals`, and write the loss's gradient with respect to
        the `outputs` to `net.deltas[0]`, with 0 for the padding rows. The block's units are steps.

        The loss may also add to the gradient of the distribution's parameters, once per element.
        """


class EitherLoss(NamedTuple):
    """A FusedLoss that is one of two. A kernel is compiled anew for each type of loss, with all of
    the network's code, so losses that share this type save most of that time."""

    first: FusedLoss
    second: FusedLoss
    is_first: bool

    def differentiate(self, net: Net, outputs: Pointer, block: Block) -> None:
        if self.is_first:
            self.first.differentiate(net, outputs, block)
        else:
            self.second.differentiate(net, outputs, block)


class FusedLosses(NamedTuple):
    """A loss for each network. Both add their metrics to the same `totals`."""

    actor: FusedLoss
    critic: FusedLoss
    metrics: tuple[str, ...] = ()  # the names of those totals, in order


class FusedActor(Protocol):
    """An actor without a recurrent state, which kernels can run: a NamedTuple of one field."""

    def __init__(self, fields: tuple[Any, ...], /) -> None: ...

    @property
    def fields(self) -> tuple[Any, ...]:
        """Its weights and working memory as plain tuples, which Numba accepts quickly."""

    @inlined_method
    def outputs_for(self, features: Floats, masks: Flags, scaling: Floats) -> Floats:
        """Standardise the raw `features` of some steps, and return the outputs for each step."""


class MlpModel(NamedTuple):
    """One MLP as the scheduler's Model. A block is at most BLOCK_ROWS rows of `inputs`.

    A block adds to each element of the gradient once, so blocks may add in place.
    """

    net: Net
    loss: FusedLoss
    inputs: Floats

    def differentiate_block(self, block: Block) -> None:
        net, pitch = self.net, pitch_for(len(block.units))
        outputs = forward(net, self.inputs, block.units, pitch)
        self.loss.differentiate(net, outputs, block)
        if block.needs_gradient:
            backward(net, block.gradient, outputs, pitch, NOT_TO_INPUTS)


# This kernel keeps the GIL: for the few rows of an acting step, handing it over costs too much.
@kernel(variant=TARGET.name)
def infer(fields: tuple[Any, ...], inputs: Floats) -> Floats:
    """Return the outputs of the Net with these `fields`. No row affects another row's result.

    Numba accepts a plain tuple from Python much faster than the NamedTuple itself.
    """
    net, rows = Net(*fields), np.arange(len(inputs))
    outputs = np.empty((len(inputs), net.widths[-1]), np.float32)
    for start in range(0, len(rows), BLOCK_ROWS):
        part = rows[start : start + BLOCK_ROWS]
        pitch = pitch_for(len(part))
        results = forward(net, inputs, part, pitch)
        for r in range(len(part)):
            for j in range(outputs.shape[1]):
                outputs[start + r, j] = results[j * pitch + r]
    return outputs
