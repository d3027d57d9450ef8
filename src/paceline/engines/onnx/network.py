"""A policy's network alone as an ONNX graph. The fused models need no PyTorch for it."""

from collections.abc import Callable
from itertools import pairwise
from types import ModuleType
from typing import Any

import numpy as np
import onnx

from paceline.data.model_spec import ModelSpec
from paceline.engines.base import Floats
from paceline.engines.lstm import LstmLayout, layout_of
from paceline.engines.onnx.graph import Graph
from paceline.engines.onnx.parameters import PREFIX
from paceline.errors import require

# From a start in the flat parameters, and a shape, to an operand.
Stretch = Callable[[int, tuple[int, ...]], Any]


def network_graph(spec: ModelSpec, parameters: Floats) -> onnx.ModelProto:
    """From standardised `features`, `pixels` and `memory`, those that have any width, to
    `outputs`, and `next_memory` if there is memory."""
    if not spec.fusable:
        model: onnx.ModelProto = _from_torch().network_graph(spec, parameters)
        return model
    graph = Graph()
    _add_model(graph, spec, lambda at, shape: parameters[at : at + np.prod(shape)].reshape(shape))
    return graph.model()


def open_graph(spec: ModelSpec) -> onnx.ModelProto:
    """Like `network_graph`, with the weights as further inputs, and `log_std` as a further output
    if there is any. An export may take seconds, so a server makes only this one."""
    if not spec.fusable:
        model: onnx.ModelProto = _from_torch().open_graph(spec)
        return model
    graph, log_std = Graph(), layout_of(spec).log_std
    _add_model(graph, spec, lambda at, shape: graph.weights(f"{PREFIX}{at}", shape))
    if size := log_std.stop - log_std.start:
        graph.unbatched_output("log_std", graph.weights(f"{PREFIX}{log_std.start}", [size]), size)
    return graph.model()


def _from_torch() -> ModuleType:
    require("onnxscript", "onnx", "Exporting a PyTorch model")
    from paceline.engines.onnx import from_torch

    return from_torch


def _add_model(graph: Graph, spec: ModelSpec, stretch: Stretch) -> None:
    def dense(value: str, start: int, widths: tuple[int, ...]) -> str:
        for depth, (inputs, outputs) in enumerate(pairwise(widths)):
            if depth:
                value = graph.add(spec.activation.title(), value)
            weights = stretch(start, (outputs, inputs))
            biases = stretch(start + inputs * outputs, (outputs,))
            value = graph.add("Gemm", value, weights, biases, transB=1)
            start += (inputs + 1) * outputs
        return value

    layout, start, state = layout_of(spec), 0, None
    value = graph.input("features", np.float32, [spec.observations.features])
    if isinstance(layout, LstmLayout):
        value = graph.add(spec.activation.title(), dense(value, 0, layout.encoder_widths))
        value, state = _add_lstm(graph, layout, value, stretch)
        start = layout.head.start
    value = dense(value, start, layout.actor_widths)
    graph.output("outputs", value, np.float32, layout.actor_widths[-1:])
    if state:
        graph.output("next_memory", state, np.float32, [spec.rnn_size])


def _add_lstm(graph: Graph, layout: LstmLayout, value: str, stretch: Stretch) -> tuple[str, str]:
    """One step: its output, and the next recurrent state."""
    width, start = layout.width, layout.lstm.start
    state = graph.input("memory", np.float32, [2 * width])
    last, cell = (graph.columns(state, first, width) for first in (0, width))
    sums = []
    for half, inputs in enumerate((value, last)):
        weights = stretch(start + half * 4 * width**2, (4 * width, width))
        biases = stretch(start + 8 * width**2 + half * 4 * width, (4 * width,))
        sums.append(graph.add("Gemm", inputs, weights, biases, transB=1))
    gates = graph.add("Add", *sums)
    input_gate, forget_gate, cell_gate, output_gate = (
        graph.add(operator, graph.columns(gates, gate * width, width))
        for gate, operator in enumerate(("Sigmoid", "Sigmoid", "Tanh", "Sigmoid"))
    )
    kept, added = graph.add("Mul", forget_gate, cell), graph.add("Mul", input_gate, cell_gate)
    cell = graph.add("Add", kept, added)
    output = graph.add("Mul", output_gate, graph.add("Tanh", cell))
    return output, graph.join([output, cell])
