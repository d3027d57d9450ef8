"""The table of layers: the one description of a built-in model's shape.

A model's weights are one flat vector of floats, and the table says where each layer lies in it.
The fused engine, PyTorch, ONNX and the memory estimate all read this table, and policy files
carry it. docs/architecture.md lists the entries that a new kind of layer needs.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

Shape = tuple[int, ...]

DENSE, LAYER_NORM, LSTM, CONVOLUTION = "dense", "layer_norm", "lstm", "convolution"
POOL, GRID_CONVOLUTION = "pool", "grid_convolution"


class GridShape(NamedTuple):
    """The shape of a grid convolution. Some of its inputs are a grid, and the rest pass through.

    The grid is [plane, height, width, depth], from the input `first` on. In the outputs, its place
    is taken by [height, width, filter]: the ReLU of each filter's sum over the square around each
    cell, with zeros beyond the edge. The ReLU is part of the kind, as it spares the other features.
    """

    outputs: int
    inputs: int
    first: int
    planes: int
    height: int
    width: int
    depth: int
    filters: int
    side: int  # of a filter; an odd number

    def tensors(self) -> list[Shape]:
        return [(self.planes, self.side, self.side, self.depth, self.filters), (self.filters,)]


# For each kind of layer, a function from its shape to the shapes of its tensors, in stored order.
KINDS: dict[str, Callable[..., list[Shape]]] = {
    # Weights, then biases.
    DENSE: lambda outputs, inputs: [(outputs, inputs), (outputs,)],
    # Gains, then biases.
    LAYER_NORM: lambda outputs, inputs: [(outputs,), (outputs,)],
    # As in torch.nn.LSTM: weights for the input, weights for the last output, and two biases.
    LSTM: lambda width, inputs: [(4 * width, inputs), (4 * width, width), *[(4 * width,)] * 2],
    # Square filters, then biases.
    CONVOLUTION: lambda filters, channels, side, _: [(filters, channels, side, side), (filters,)],
    # Weights as [plane, row, column, depth, filter], then biases.
    GRID_CONVOLUTION: lambda *shape: GridShape(*shape).tensors(),
    # No weights. It reads the encoded rows of a step's legal candidates, and gives the first
    # `outputs` of these: their mean, log(1 + their number), the context, and the global state.
    POOL: lambda outputs, inputs: [],
}
# Layer norm adds this to the variance. It is PyTorch's default.
LAYER_NORM_EPSILON = 1e-5

# The networks of a model. An encoder and an LSTM are optional, and feed both actor and critics.
ENCODER, RECURRENT, ACTOR, CRITIC = "encoder", "recurrent", "actor", "critic"
# The further networks of the candidates model: see RowNetworks.
POLICY_ROWS, SUMMARY, BASELINE, VALUE_ROWS = "policy_rows", "summary", "baseline", "value_rows"


class Layer(NamedTuple):
    """One row of the table."""

    network: str  # a name from above, or critic_N for a further critic, or image_N for a CNN
    kind: str
    # (outputs, inputs), or a GridShape, or an image convolution's (filters, channels, side, stride)
    shape: Shape
    offset: int  # the index of its first weight in the flat vector
    activation: str = "linear"  # applied to its outputs: linear, relu or tanh

    @property
    def stop(self) -> int:
        """The offset just after its last weight."""
        return self.offset + sum(map(math.prod, KINDS[self.kind](*self.shape)))

    def tensors(self) -> list[tuple[int, Shape]]:
        """The offset and the shape of each of its tensors."""
        tensors, offset = [], self.offset
        for shape in KINDS[self.kind](*self.shape):
            tensors.append((offset, shape))
            offset += math.prod(shape)
        return tensors


@dataclass(frozen=True)
class LayerTable:
    """A model's layers, in stored order. The table is empty for a model that the user wrote.

    The action distribution's parameters come after the actor's layers and before the critics'.
    """

    rows: tuple[Layer, ...] = ()
    # Where the action distribution's parameters lie in the flat vector: all of them, and by name.
    distribution: slice = field(default_factory=lambda: slice(0, 0))
    parameters: dict[str, slice] = field(default_factory=dict)

    def network(self, name: str) -> "LayerTable":
        """The layers of one network, in the order in which they run."""
        return LayerTable(tuple(layer for layer in self.rows if layer.network == name))

    def row_networks(self, name: str) -> "RowNetworks":
        """The networks that make up the ACTOR or the CRITIC of the candidates model."""
        if name == ACTOR:
            return RowNetworks(*map(self.network, (POLICY_ROWS, SUMMARY, BASELINE, ACTOR)))
        absent = LayerTable()
        return RowNetworks(self.network(VALUE_ROWS), absent, self.network(CRITIC), absent)

    @property
    def critics(self) -> list["LayerTable"]:
        names = dict.fromkeys(layer.network for layer in self.rows)
        return [self.network(name) for name in names if name.startswith(CRITIC)]

    @property
    def kinds(self) -> set[str]:
        return {layer.kind for layer in self.rows}

    @property
    def widths(self) -> Shape:
        """For one network: the size of its input, then that of each layer's output."""
        return (self.rows[0].shape[1], *(layer.shape[0] for layer in self.rows))

    @property
    def span(self) -> slice:
        """Where these layers lie in the flat vector."""
        return slice(self.rows[0].offset, self.rows[-1].stop)

    @property
    def actor(self) -> slice:
        """The slice of weights needed to act: the shared layers, the actor and the distribution."""
        return slice(0, self.distribution.stop)

    @property
    def critic(self) -> slice:
        """The slice that holds the weights of all the critics."""
        return slice(self.actor.stop, self.size)

    @property
    def size(self) -> int:
        """The length of the flat vector."""
        return self.rows[-1].stop if self.rows else 0

    def describe(self) -> dict[str, Any]:
        """The table as JSON, for policy files and for agents."""
        return {
            "layers": [layer._asdict() | {"shape": list(layer.shape)} for layer in self.rows],
            "distribution_parameters": [
                {"name": name, "size": place.stop - place.start, "offset": place.start}
                for name, place in self.parameters.items()
            ],
        }


class RowNetworks(NamedTuple):
    """The actor or the critic of the candidates model. For each legal row it gives

        scorer(encoded + summary(all encoded)) + baseline(all encoded)

    where `encoded` is encoder(context, row). A term is left out if its network has no layers. The
    critic has no scorer, and so gives one value. Only an actor that gives values has a baseline.

    The summary reads only the mean of the rows, which does not drift with their number. So choices
    hold up among far more rows than training had. A value may well depend on that number, so the
    baseline reads it, but adds the same to every row and changes no choice.
    """

    encoder: LayerTable
    summary: LayerTable
    baseline: LayerTable
    scorer: LayerTable
