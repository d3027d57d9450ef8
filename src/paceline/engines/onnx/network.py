"""A policy's network alone as an ONNX graph. The fused models need no PyTorch for it."""

import math
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np
import onnx

from paceline.data.layers import (
    ACTOR,
    DENSE,
    ENCODER,
    LAYER_NORM,
    LAYER_NORM_EPSILON,
    LSTM,
    RECURRENT,
    Shape,
)
from paceline.data.model_spec import ModelSpec
from paceline.engines.base import Floats
from paceline.engines.onnx.graph import Graph
from paceline.engines.onnx.parameters import PREFIX
from paceline.errors import require

# From a tensor's offset in the flat parameters, and its shape, to an operand of the graph.
TensorAt = Callable[[int, Shape], Any]


def network_graph(spec: ModelSpec, parameters: Floats) -> onnx.ModelProto:
    """The graph with these weights built in.

    Its inputs are the standardised `features`, `pixels` and `memory`, each if the model has any.
    Its outputs are `outputs` and, for a recurrent model, `next_memory`.
    """
    if not spec.fusable:
        model: onnx.ModelProto = _from_torch().network_graph(spec, parameters)
        return model
    graph = Graph()
    _add_model(graph, spec, lambda at, shape: parameters[at : at + math.prod(shape)].reshape(shape))
    return graph.model()


def open_graph(spec: ModelSpec) -> onnx.ModelProto:
    """Like `network_graph`, but the weights are inputs, so one graph serves every version.

    The action distribution's parameters, if it has any, are a further output, which the protocol
    names `log_std` whatever they are.
    """
    if not spec.fusable:
        model: onnx.ModelProto = _from_torch().open_graph(spec)
        return model
    graph, place = Graph(), spec.layers.distribution
    _add_model(graph, spec, lambda at, shape: graph.weights(f"{PREFIX}{at}", shape))
    if size := place.stop - place.start:
        graph.unbatched_output("log_std", graph.weights(f"{PREFIX}{place.start}", [size]), size)
    return graph.model()


def _from_torch() -> ModuleType:
    require("onnxscript", "onnx", "Exporting a PyTorch model")
    from paceline.engines.onnx import from_torch

    return from_torch


def _add_model(graph: Graph, spec: ModelSpec, tensor_at: TensorAt) -> None:
    value = graph.input("features", np.float32, [spec.observations.features])
    for network in (ENCODER, RECURRENT, ACTOR):
        for layer in spec.layers.network(network).rows:
            tensors = [tensor_at(offset, shape) for offset, shape in layer.tensors()]
            value = _LAYERS[layer.kind](graph, value, layer.shape[0], *tensors)
            if layer.activation != "linear":
                value = graph.add(layer.activation.title(), value)
    graph.output("outputs", value, np.float32, spec.layers.network(ACTOR).widths[-1:], first=True)


def _add_dense(graph: Graph, value: str, width: int, weights: Any, biases: Any) -> str:
    return graph.add("Gemm", value, weights, biases, transB=1)


def _add_layer_norm(graph: Graph, value: str, width: int, gains: Any, biases: Any) -> str:
    return graph.add("LayerNormalization", value, gains, biases, epsilon=LAYER_NORM_EPSILON)


def _add_lstm(graph: Graph, value: str, width: int, *tensors: Any) -> str:
    """One step. The recurrent state, which is the last output and the cell, goes in and out."""
    input_weights, last_weights, input_biases, last_biases = tensors
    state = graph.input("memory", np.float32, [2 * width])
    last, cell = (graph.columns(state, first, width) for first in (0, width))
    gates = graph.add(
        "Add",
        _add_dense(graph, value, 4 * width, input_weights, input_biases),
        _add_dense(graph, last, 4 * width, last_weights, last_biases),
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


# For each kind of layer: what adds it to a graph, given its input, its width and its tensors.
_LAYERS: dict[str, Callable[..., str]] = {
    DENSE: _add_dense,
    LAYER_NORM: _add_layer_norm,
    LSTM: _add_lstm,
}
