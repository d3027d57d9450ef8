"""The built-in models: from options to a table of layers, and from that to the first weights."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from paceline.data.layers import (
    ACTOR,
    BASELINE,
    CONVOLUTION,
    CRITIC,
    DENSE,
    ENCODER,
    GRID_CONVOLUTION,
    KINDS,
    LAYER_NORM,
    LSTM,
    POLICY_ROWS,
    POOL,
    RECURRENT,
    SUMMARY,
    VALUE_ROWS,
    GridShape,
    Layer,
    LayerTable,
    Shape,
)
from paceline.data.model_spec import (
    BUILT_IN_MODELS,
    EPSILON_GREEDY,
    GRID_MODEL,
    OWN_MODEL,
    Critics,
    ModelSpec,
    observation_layout,
)
from paceline.data.spaces import ActionLayout
from paceline.data.spaces.grids import MOST_CELLS, cells_of_choices
from paceline.data.spaces.observations import channels_first
from paceline.data.spaces.tree import Space
from paceline.engines.distributions import DISTRIBUTIONS, distribution_of
from paceline.errors import EnvError, OptionError, did_you_mean
from paceline.options import SHAPE_OPTIONS, ModelOptions
from paceline.runtime.imports import Reference

_RELU_BIAS = 0.01
# Keyed by the minimum image side in pixels: (filters, kernel size, stride) of each convolution. The
# first entry is the network of Mnih et al. (2015) for Atari.
_CONVOLUTIONS = {
    36: ((32, 8, 4), (64, 4, 2), (64, 3, 1)),
    12: ((16, 4, 2), (32, 3, 1)),
    0: ((16, 2, 1), (32, 2, 1)),
}
# The sides of the grid model's filters. A wide first layer is cheap, as it reads few channels.
_FIRST_SIDE, _LATER_SIDE = 5, 3
USUAL_FILTERS = (32, 16)
_TIED_WEIGHT = 0.12  # see `_tie_to_cells`


def make_spec(
    agents: tuple[str, ...],
    observation_space: Space,
    action_space: Space,
    options: ModelOptions,
    state_size: int,
    distribution: str,
    critics: Critics,
) -> ModelSpec:
    """The model that the user's options ask for, for one policy. `with_layers` completes it."""
    model = OWN_MODEL
    factory: Callable[..., Any] | Reference | None = None
    if not isinstance(options.model, str):
        factory = options.model
    elif options.model in BUILT_IN_MODELS:
        model = options.model
    elif ":" in options.model:
        factory = Reference.parse(options.model)
    else:
        raise OptionError(
            f"There is no model {options.model!r}.{did_you_mean(options.model, BUILT_IN_MODELS)} "
            f"Choose from {', '.join(BUILT_IN_MODELS)}, or name your own as module:name."
        )
    observations = observation_layout(observation_space, action_space, model)
    if not observations.features + observations.pixels:
        raise EnvError(
            f"The observation space {observation_space} holds nothing for a policy to read."
        )
    convolves = model == "cnn" or (model == "lstm" and bool(observations.pixels))
    spec = ModelSpec(
        agents,
        observations,
        ActionLayout(action_space),
        model,
        state_size=state_size,
        distribution=distribution,
        normalize_images=options.normalize_images and convolves,
        critics=critics,
        factory=factory,
        **{name: getattr(options, name) for name in SHAPE_OPTIONS},
    )
    if convolves and not spec.images:
        raise OptionError(
            "The cnn model needs an image, which is a Box of 2 to 4 dimensions with sides of 5 or "
            f"more (of uint8, without normalize_images), and {observation_space} has none. "
            "Use model mlp."
        )
    if model == GRID_MODEL and not spec.grids:
        raise OptionError(
            "The grid model needs an array of 2 to 4 dimensions, with sides of 3 or more and at "
            f"most {MOST_CELLS} cells, and {observation_space} has none. Use model cnn for a large "
            "image, and otherwise mlp."
        )
    if bool(options.filters) != (model == GRID_MODEL):
        raise OptionError(
            "The grid model needs at least one number in `filters`, and other models take none. "
            "Leave filters out, or set model to match."
        )
    if factory and options.layer_norm:
        raise OptionError(
            "layer_norm is for the built-in models. Leave it out, and put torch.nn.LayerNorm in "
            "your own."
        )
    if options.layer_norm and 1 in options.hidden:
        raise OptionError(
            "layer_norm turns a layer of width 1 into a constant. Widen it in `hidden`, or leave "
            "layer_norm out."
        )
    return spec


def read_spec(description: dict[str, Any]) -> ModelSpec:
    """The inverse of `ModelSpec.describe`. A malformed description raises ValueError or the like.

    The table of layers is always recomputed. Older files have none, and a bad table from a file or
    a server could make the kernels, which do not check their indices, write anywhere.
    """
    if unknown := {layer["kind"] for layer in description.get("layers", ())} - KINDS.keys():
        raise ValueError(f"its layers of the kind {min(unknown)!r} need a newer Paceline")
    stored = ModelSpec.without_layers(description)
    if stored.distribution not in DISTRIBUTIONS:
        raise ValueError(f"its action distribution, {stored.distribution!r}, is unknown")
    spec = with_layers(stored)
    if spec.rnn_size != stored.rnn_size:
        raise ValueError("its recurrent state does not fit its layers")
    if any(description.get(key, part) != part for key, part in spec.layers.describe().items()):
        raise ValueError("its table of layers does not fit its model")
    return spec


def with_layers(spec: ModelSpec) -> ModelSpec:
    """The spec with its table of layers and, for a built-in model, its `rnn_size` filled in."""
    table, distribution = _TableBuilder(spec), distribution_of(spec)
    parameters = distribution.parameters(spec.actions)
    if spec.model == OWN_MODEL:
        table.add_parameters(parameters)
        return replace(spec, layers=table.finish())

    if spec.scores_rows:
        return replace(spec, layers=_candidates_table(spec))

    inputs, hidden = int(spec.plain_features.sum()), list(spec.hidden)
    if spec.model not in ("mlp", GRID_MODEL):
        # The first hidden layer is an encoder that actor and critic share.
        for index, image in enumerate(spec.images):
            inputs += table.add_convolutions(f"image_{index}", image.leaf.space.shape)
        width, *hidden = hidden or [64]
        inputs = table.add_hidden(ENCODER, inputs, [width])
        if spec.critic_extras and not hidden:  # a linear critic could not combine its two inputs
            hidden = [width]
    table.add_head(ACTOR, inputs, hidden, distribution.outputs(spec.actions))
    if spec.model == "lstm":
        table.add(RECURRENT, LSTM, (inputs, inputs))
    table.add_parameters(parameters)
    for name in [CRITIC, *(f"{CRITIC}_{n}" for n in range(2, spec.critics.count + 1))]:
        table.add_head(name, inputs + spec.critic_extras, hidden, 1)
    return replace(spec, layers=table.finish(), rnn_size=2 * inputs if spec.model == "lstm" else 0)


def _candidates_table(spec: ModelSpec) -> LayerTable:
    """The first hidden layer encodes each row, and the others come after the pool."""
    table, inputs = _TableBuilder(spec), spec.scaled_features
    width, *hidden = spec.hidden or [64]
    # Without a hidden layer after it, the summary would add the same to every row's score.
    hidden = hidden or [width]
    pooled = width + 1 + spec.candidate_rows.context

    table.add_hidden(POLICY_ROWS, inputs, [width])
    table.add(SUMMARY, POOL, (width, width))
    table.add(SUMMARY, DENSE, (width, width))
    # A bandit's reward hardly depends on the rows that were not chosen, and its scorer reads the
    # context. So a baseline would only fit noise.
    if spec.distribution == EPSILON_GREEDY:
        table.add(BASELINE, POOL, (pooled, width))
        table.add_head(BASELINE, pooled, hidden, 1)
    table.add_head(ACTOR, width, hidden, 1)
    table.add_parameters(distribution_of(spec).parameters(spec.actions))
    table.add_hidden(VALUE_ROWS, inputs, [width])
    table.add(CRITIC, POOL, (pooled + spec.state_size, width))
    table.add_head(CRITIC, pooled + spec.state_size, hidden, 1)
    return table.finish()


class _TableBuilder:
    """Lays layers end to end in the flat vector of weights."""

    def __init__(self, spec: ModelSpec) -> None:
        self._spec, self._offset = spec, 0
        self._rows: list[Layer] = []
        self._parameters: dict[str, slice] = {}

    def add(self, network: str, kind: str, shape: Shape, activation: str = "linear") -> None:
        self._rows.append(Layer(network, kind, shape, self._offset, activation))
        self._offset = self._rows[-1].stop

    def add_hidden(self, network: str, inputs: int, widths: Sequence[int]) -> int:
        """Add a hidden layer of each width. Returns the size of the last one's output."""
        for width in widths:
            if self._spec.layer_norm:
                self.add(network, DENSE, (width, inputs))
                self.add(network, LAYER_NORM, (width, width), self._spec.activation)
            else:
                self.add(network, DENSE, (width, inputs), self._spec.activation)
            inputs = width
        return inputs

    def add_head(self, network: str, inputs: int, hidden: Sequence[int], outputs: int) -> None:
        inputs = self._add_grid_convolutions(network, inputs)
        self.add(network, DENSE, (outputs, self.add_hidden(network, inputs, hidden)))

    def _add_grid_convolutions(self, network: str, inputs: int) -> int:
        """Add the convolutions of each grid among the inputs. Returns the size of the result."""
        for grid in reversed(self._spec.grids):  # so that each grid is still at its first column
            for index, filters in enumerate(self._spec.filters):
                growth = grid.height * grid.width * (filters - grid.planes * grid.depth)
                side = _LATER_SIDE if index else _FIRST_SIDE
                shape = GridShape(inputs + growth, inputs, *grid, filters, side)
                self.add(network, GRID_CONVOLUTION, tuple(shape))
                inputs, grid = shape.outputs, grid._replace(planes=1, depth=filters)
        return inputs

    def add_convolutions(self, network: str, image_shape: Shape) -> int:
        """Add the convolutions for one image. Returns the size of their flattened output."""
        channels, height, width = channels_first(image_shape)[1]
        least_side = max(side for side in _CONVOLUTIONS if side <= min(height, width))
        for filters, side, stride in _CONVOLUTIONS[least_side]:
            self.add(network, CONVOLUTION, (filters, channels, side, stride), "relu")
            channels = filters
            height, width = (height - side) // stride + 1, (width - side) // stride + 1
        return channels * height * width

    def add_parameters(self, parameters: dict[str, NDArray[np.float32]]) -> None:
        start = self._offset
        for name, values in parameters.items():
            self._parameters[name] = slice(self._offset, self._offset + len(values))
            self._offset += len(values)
        self._distribution = slice(start, self._offset)

    def finish(self) -> LayerTable:
        return LayerTable(tuple(self._rows), self._distribution, self._parameters)


def initial_parameters(spec: ModelSpec, seed: int) -> NDArray[np.float32]:
    """Orthogonal weights (Saxe, McClelland and Ganguli, 2014) for a fusable model.

    Both engines start from these, so that the same seed gives them the same first policy.
    """
    table, random = spec.layers, np.random.default_rng(seed)
    flat = np.zeros(table.size, np.float32)
    for layer in table.rows:
        for offset, shape in layer.tensors():
            if len(shape) >= 2:
                rows, columns = math.prod(shape[:-1]), shape[-1]
                matrix = initial_gain(table, layer) * _orthogonal(random, rows, columns)
                flat[offset : offset + matrix.size] = matrix.ravel()
        if layer.activation == "relu" or layer.kind == GRID_CONVOLUTION:
            # ReLU passes no gradient at exactly 0, which is where a constant observation lies once
            # it is standardised. With biases of 0, only the last layer's biases could then learn.
            flat[layer.tensors()[-1][0] : layer.stop] = _RELU_BIAS
        if layer.kind == LAYER_NORM:  # its gains start at 1
            flat[layer.offset : layer.offset + layer.shape[0]] = 1
    for name, values in distribution_of(spec).parameters(spec.actions).items():
        flat[table.parameters[name]] = values
    if spec.grids and not spec.hidden:
        _tie_to_cells(spec, flat)
    return flat


def _tie_to_cells(spec: ModelSpec, flat: NDArray[np.float32]) -> None:
    """On a board, start each choice's output as a sum over its own cells, and the value as a sum
    over all. Half of the last filters count for it and half against, alike in every cell.

    With random weights here, each cell would ask something else of the shared filters. This way, a
    lesson from one place on the board helps in all others from the first update on.
    """
    actor, critic = (spec.layers.network(name).rows[-1] for name in (ACTOR, CRITIC))
    cells = cells_of_choices(spec.observations, actor.shape[0])
    if cells is None or spec.actions.gaussians:
        return
    signs = _TIED_WEIGHT * (-1.0) ** np.arange(spec.filters[-1])
    for layer, read in ((actor, cells), (critic, np.ones_like(cells[:1]))):
        weights = (read[:, :, None] * signs / np.sqrt(read[0].sum())).ravel()
        flat[layer.offset : layer.offset + weights.size] = weights


def initial_gain(table: LayerTable, layer: Layer) -> float:
    """The gain of a layer's orthogonal initialisation."""
    if layer.network in (ACTOR, BASELINE) and layer == table.network(layer.network).rows[-1]:
        return 0.01  # so that the first policy is almost uniform
    if layer.network == SUMMARY:
        return 0.0  # a score depends on the other rows only as far as training finds that useful
    if layer.kind == LSTM or any(layer == critic.rows[-1] for critic in table.critics):
        return 1.0
    return float(2**0.5)


def _orthogonal(random: np.random.Generator, rows: int, columns: int) -> NDArray[np.float32]:
    q, r = np.linalg.qr(random.standard_normal((max(rows, columns), min(rows, columns))))
    tall: NDArray[np.float32] = (q * np.sign(np.diag(r))).astype(np.float32)
    return tall if rows >= columns else tall.T
