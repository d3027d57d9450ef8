"""A policy's network alone as an ONNX graph. The fused models need no PyTorch for it."""

from collections.abc import Callable

import numpy as np
import onnx

from paceline.data.layers import (
    ACTOR,
    CRITIC,
    DENSE,
    ENCODER,
    GRID_CONVOLUTION,
    LAYER_NORM,
    LAYER_NORM_EPSILON,
    LSTM,
    POOL,
    RECURRENT,
    GridShape,
    LayerTable,
    Shape,
)
from paceline.data.model_spec import ModelSpec
from paceline.engines.base import Floats
from paceline.engines.onnx.graph import ALL_COLUMNS, Graph
from paceline.engines.onnx.parameters import PREFIX, as_inputs
from paceline.errors import require


def network_graph(spec: ModelSpec, parameters: Floats, critic: bool) -> onnx.ModelProto:
    """The graph with these weights built in.

    Its inputs are the standardised `features`, `pixels` and `memory`, each if the model has any,
    and for the candidates model the `mask` of the legal rows, which may be of any number.
    Its outputs are `outputs` and, for a recurrent model, `next_memory`. With `critic`, it also
    gives the first critic's `value` as [batch, 1], and takes the `action` if that critic reads it.
    """
    model = _graph_of_table(spec, critic).model() if spec.fusable else _from_torch(spec, critic)
    graph = model.graph
    shapes = {v.name: [d.dim_value for d in v.type.tensor_type.shape.dim] for v in graph.input}
    weights = as_inputs(parameters, shapes)
    graph.initializer.extend(onnx.numpy_helper.from_array(w, name) for name, w in weights.items())
    for values in (graph.input, graph.output):
        for value in [port for port in values if port.name in (*weights, "log_std")]:
            values.remove(value)
    if spec.fusable:
        return model
    from onnxscript.optimizer import optimize

    # The optimiser drops unused critics, and precomputes whatever depends on the weights alone.
    return optimize(model, input_size_limit=len(parameters), output_size_limit=len(parameters))


def open_graph(spec: ModelSpec) -> onnx.ModelProto:
    """Like `network_graph`, but the weights are inputs, so one graph serves every version.

    The action distribution's parameters, if it has any, are a further output. It is named `log_std`
    for every distribution, because the protocol expects that name.
    """
    if not spec.fusable:
        return _from_torch(spec, critic=False)
    graph, place = _graph_of_table(spec, critic=False), spec.layers.distribution
    if size := place.stop - place.start:
        graph.unbatched_output("log_std", graph.weights(f"{PREFIX}{place.start}", [size]), size)
    return graph.model()


def _from_torch(spec: ModelSpec, critic: bool) -> onnx.ModelProto:
    require("onnxscript", "onnx", "Exporting a PyTorch model")
    from paceline.engines.onnx import from_torch

    return from_torch.open_graph(spec, critic)


def _graph_of_table(spec: ModelSpec, critic: bool) -> Graph:
    if spec.scores_rows:
        return _graph_of_candidates(spec, critic)
    graph = Graph()
    value = graph.input("features", np.float32, [spec.observations.features])
    for network in (ENCODER, RECURRENT):
        value = _add_network(graph, value, spec.layers.network(network))
    actor = spec.layers.network(ACTOR)
    outputs = _add_network(graph, value, actor)
    graph.output("outputs", outputs, np.float32, actor.widths[-1:], first=True)
    if critic:
        if spec.critics.reads_action:
            value = graph.join([value, graph.input("action", np.float32, [spec.actions.width])])
        value = _add_network(graph, value, spec.layers.network(CRITIC))
        graph.output("value", value, np.float32, [1])
    return graph


def _graph_of_candidates(spec: ModelSpec, critic: bool) -> Graph:
    """Its RowNetworks take the rows of all steps as one long batch."""
    graph, layout, networks = Graph(), spec.candidate_rows, spec.layers.row_networks(ACTOR)
    features = graph.input("features", np.float32, ["columns"])
    mask = graph.input("mask", np.bool_, ["rows"])
    legal, width = graph.per_step(mask, [-1, 1]), networks.encoder.widths[-1]

    def by_row(columns: int) -> str:
        return graph.add("Concat", graph.add("Shape", mask), np.array([columns], np.int64), axis=0)

    def total(value: str) -> str:
        """It is in float64, as on the fused engine, so that the rows' order leaves no trace."""
        return graph.add("ReduceSum", graph.cast(value, float), np.array([1], np.int64), keepdims=0)

    context, counts = graph.columns(features, 0, layout.context), total(legal)
    rows = graph.per_step(graph.columns(features, layout.context, ALL_COLUMNS), [-1, layout.width])
    if layout.context:
        repeated = graph.add("Expand", graph.per_step(context, [1, -1]), by_row(layout.context))
        rows = graph.add("Concat", repeated, rows, axis=2)

    def encode(encoder: LayerTable) -> tuple[str, str]:
        """The encoded rows, and the mean of the legal ones."""
        encoded = _add_network(graph, graph.reshape(rows, [spec.scaled_features]), encoder)
        encoded = graph.add("Reshape", encoded, by_row(width))
        # Where, unlike a product with the mask, also removes a NaN that came from the padding.
        encoded = graph.add("Where", legal, encoded, np.float32(0))
        means = graph.add("Div", total(encoded), graph.add("Max", counts, 1.0))
        return encoded, graph.cast(means, np.float32)

    def baseline(means: str, network: LayerTable) -> str:
        log_counts = graph.cast(graph.add("Log", graph.add("Add", counts, 1.0)), np.float32)
        return _add_network(graph, graph.join([means, log_counts, context]), network)

    encoded, means = encode(networks.encoder)
    summaries = graph.per_step(_add_network(graph, means, networks.summary), [1, width])
    informed = graph.reshape(graph.add("Add", encoded, summaries), [width])
    scores = _add_network(graph, informed, networks.scorer)
    scores = graph.add("Reshape", scores, graph.add("Shape", mask))
    if networks.baseline.rows:
        scores = graph.add("Add", scores, baseline(means, networks.baseline))
    graph.output("outputs", scores, np.float32, ["rows"])
    if critic:
        valuing = spec.layers.row_networks(CRITIC)
        value = baseline(encode(valuing.encoder)[1], valuing.baseline)
        graph.output("value", value, np.float32, [1])
    return graph


def _add_network(graph: Graph, value: str, network: LayerTable) -> str:
    for layer in network.rows:
        tensors = [graph.weights(f"{PREFIX}{start}", shape) for start, shape in layer.tensors()]
        value = _LAYERS[layer.kind](graph, value, layer.shape, *tensors)
        if layer.activation != "linear":
            value = graph.add(layer.activation.title(), value)
    return value


def _add_dense(graph: Graph, value: str, shape: Shape, weights: str, biases: str) -> str:
    return graph.add("Gemm", value, weights, biases, transB=1)


def _add_layer_norm(graph: Graph, value: str, shape: Shape, gains: str, biases: str) -> str:
    return graph.add("LayerNormalization", value, gains, biases, epsilon=LAYER_NORM_EPSILON)


def _add_grid_convolution(graph: Graph, value: str, shape: Shape, weights: str, biases: str) -> str:
    _, inputs, first, planes, height, width, depth, filters, side = GridShape(*shape)
    stop = first + planes * height * width * depth
    grid = graph.reshape(graph.columns(value, first, stop - first), [planes, height, width, depth])
    # Conv takes channels first, in the grid and in the weights.
    grid = graph.add("Transpose", grid, perm=[0, 1, 4, 2, 3])
    grid = graph.reshape(grid, [planes * depth, height, width])
    weights = graph.add("Transpose", weights, perm=[4, 0, 3, 1, 2])
    weights = graph.reshape(weights, [planes * depth, side, side])
    maps = graph.add("Conv", grid, weights, biases, kernel_shape=[side] * 2, pads=[side // 2] * 4)
    maps = graph.add("Transpose", graph.add("Relu", maps), perm=[0, 2, 3, 1])
    before = [graph.columns(value, 0, first)] if first else []
    after = [graph.columns(value, stop, inputs - stop)] if stop < inputs else []
    return graph.join([*before, graph.reshape(maps, [height * width * filters]), *after])


def _add_lstm(graph: Graph, value: str, shape: Shape, *tensors: str) -> str:
    """Add one LSTM step. Its state (output, then cell) is the graph's `memory`, `next_memory`."""
    input_weights, last_weights, input_biases, last_biases = tensors
    width = shape[0]
    state = graph.input("memory", np.float32, [2 * width])
    last, cell = (graph.columns(state, first, width) for first in (0, width))
    gates = graph.add(
        "Add",
        _add_dense(graph, value, shape, input_weights, input_biases),
        _add_dense(graph, last, shape, last_weights, last_biases),
    )
    input_gate, forget_gate, cell_gate, output_gate = (
        graph.add(operator, graph.columns(gates, gate * width, width))
        for gate, operator in enumerate(("Sigmoid", "Sigmoid", "Tanh", "Sigmoid"))
    )
    kept, added = graph.add("Mul", forget_gate, cell), graph.add("Mul", input_gate, cell_gate)
    cell = graph.add("Add", kept, added)
    output = graph.add("Mul", output_gate, graph.add("Tanh", cell))
    graph.output("next_memory", graph.join([output, cell]), np.float32, [2 * width])
    return output


# For each kind of layer, the function that adds it to a graph, given its input, shape and tensors.
_LAYERS: dict[str, Callable[..., str]] = {
    DENSE: _add_dense,
    LAYER_NORM: _add_layer_norm,
    GRID_CONVOLUTION: _add_grid_convolution,
    LSTM: _add_lstm,
    POOL: lambda graph, pooled, shape: pooled,  # `_graph_of_candidates` has pooled the rows
}
