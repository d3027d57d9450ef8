"""A PyTorch model as an ONNX graph."""

import itertools
import logging
import warnings
from contextlib import ExitStack
from typing import Any

import numpy as np
import onnx
import torch

from paceline.data.model_spec import ModelSpec
from paceline.engines.onnx.graph import OPSET
from paceline.engines.onnx.parameters import PREFIX
from paceline.engines.torch.model import Model, build_model


class _Step(torch.nn.Module):
    """One step of a Model: its outputs, its next recurrent state and, with `critic`, its value."""

    def __init__(self, model: Model, critic: bool) -> None:
        super().__init__()
        self.model, self._critic = model, critic

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        features, pixels, rnn_state, action = inputs
        hidden, rnn_state = self.model.step(features, pixels, rnn_state, None)
        extras = action if action.shape[1] else None
        value = self.model.value(hidden, extras)[:, None] if self._critic else None
        return self.model.module.actor(hidden), rnn_state, value


def open_graph(spec: ModelSpec, critic: bool) -> onnx.ModelProto:
    model = build_model(spec, seed=0)
    step = _Step(model, critic)
    paths = {t: path for path, t in (*step.named_parameters(), *step.named_buffers())}
    tensors = [tensor for group in model.groups() for tensor in group]
    starts = itertools.accumulate((tensor.numel() for tensor in tensors), initial=0)
    features, pixels, _, rnn_state, _ = spec.new_inputs(2)
    example: dict[str, Any] = {"features": features, "pixels": pixels, "memory": rnn_state}
    example["action"] = np.zeros((2, spec.critic_extras if critic else 0), np.float32)
    names = [name for name, part in example.items() if part.size]
    distribution_size = len(model.distribution_parameters)
    wanted = {
        "outputs": 1,
        "next_memory": model.rnn_size,
        "value": critic,
        "log_std": distribution_size,
    }

    class Opened(torch.nn.Module):
        def forward(
            self, inputs: list[torch.Tensor], weights: list[torch.Tensor]
        ) -> list[torch.Tensor]:
            fed, empty = dict(zip(names, inputs, strict=True)), inputs[0][:, :0].float()
            parts = tuple(fed.get(name, empty) for name in example)
            state = {paths[t]: new.to(t.dtype) for t, new in zip(tensors, weights, strict=True)}
            outputs = torch.func.functional_call(step, state, parts)
            distribution = state.get("model.distribution_parameters", empty)
            results = zip((*outputs, distribution), wanted.values(), strict=True)
            return [result.clone() for result, width in results if width]

    # The exporter warns of its own internals, and of optional packages that it lacks.
    logger = logging.getLogger("torch.onnx._internal.exporter._registration")
    with warnings.catch_warnings(action="ignore"), ExitStack() as restoring:
        restoring.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.ERROR)
        program = torch.onnx.export(
            Opened().eval(),
            (
                [torch.from_numpy(example[name]) for name in names],
                [tensor.detach().float().clone() for tensor in tensors],
            ),
            input_names=[*names, *(f"{PREFIX}{start}" for start in list(starts)[:-1])],
            output_names=[name for name, width in wanted.items() if width],
            dynamic_shapes=([{0: torch.export.Dim.DYNAMIC}] * len(names), [None] * len(tensors)),
            opset_version=OPSET,
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    proto = program.model_proto
    for node in proto.graph.node:
        del node.metadata_props[:]  # these hold stack traces with the user's paths
    return proto
