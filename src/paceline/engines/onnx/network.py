"""A policy's network alone as an ONNX graph."""

import logging
import warnings

import numpy as np
import onnx

from paceline.blueprint import Blueprint
from paceline.engines.base import Floats
from paceline.engines.mlp import MlpLayout, layers
from paceline.engines.onnx.graph import OPSET, Graph
from paceline.errors import require


def network_graph(blueprint: Blueprint, parameters: Floats) -> onnx.ModelProto:
    """From standardised `features`, `pixels` and `memory`, those that have any width, to
    `outputs`, and `next_memory` if there is memory. The MLP needs no PyTorch."""
    if blueprint.model != "mlp":
        return _from_torch(blueprint, parameters)
    graph, layout = Graph(), MlpLayout(blueprint)
    value = graph.input("features", np.float32, layout.actor_widths[:1])
    for depth, (weights, biases) in enumerate(layers(parameters, layout.actor_widths)):
        if depth:
            value = graph.add(blueprint.activation.title(), value)
        value = graph.add("Gemm", value, weights, biases, transB=1)
    graph.output("outputs", value, np.float32, layout.actor_widths[-1:])
    return graph.model()


def _from_torch(blueprint: Blueprint, parameters: Floats) -> onnx.ModelProto:
    require("onnxscript", "onnx", "Exporting a PyTorch model")
    import torch

    from paceline.engines.torch import build_model

    model = build_model(blueprint, seed=0)
    model.load_flat(parameters)
    example = blueprint.new_inputs(2)._asdict()
    names = [name for name in ("features", "pixels", "memory") if example[name].size]

    class Used(torch.nn.Module):
        """The model without the inputs and outputs that have no width."""

        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, inputs: list[torch.Tensor]) -> tuple[torch.Tensor, ...]:
            given, empty = dict(zip(names, inputs, strict=True)), inputs[0][:, :0].float()
            parts = (given.get(name, empty) for name in ("features", "pixels", "memory"))
            return tuple(self.model(*parts)[: 1 + ("memory" in names)])

    # The exporter warns of its own internals, and of optional packages that it lacks.
    logging.getLogger("torch.onnx._internal.exporter._registration").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            Used().eval(),
            ([torch.from_numpy(example[name]) for name in names],),
            input_names=names,
            output_names=["outputs", "next_memory"][: 1 + ("memory" in names)],
            dynamic_shapes=([{0: torch.export.Dim.DYNAMIC}] * len(names),),
            opset_version=OPSET,
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    return program.model_proto
