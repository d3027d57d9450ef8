"""Accelerators. Without one, only the tests with a stand-in for CUDA graphs run."""

from contextlib import closing
from functools import partial
from unittest.mock import MagicMock

import numpy as np
import pytest
import torch
from batches import ppo_loss, random_batch
from gymnasium.spaces import Box, Discrete
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from toys import Drift, Recall, Spot, column, train

import paceline
from paceline.data.layers import ACTOR, CRITIC
from paceline.data.model_spec import ModelSpec
from paceline.data.spaces import ActionLayout, ObservationLayout
from paceline.engines import make_engine
from paceline.engines.models import with_layers
from paceline.engines.torch.graphs import StepGraphs
from paceline.training.options import Options

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
needs_mps = pytest.mark.skipif(not torch.backends.mps.is_available(), reason="no MPS device")
DEVICES = [pytest.param("cuda", marks=needs_cuda), pytest.param("mps", marks=needs_mps)]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("env", "model"), [(Drift, "mlp"), (Spot, "cnn"), (Recall, "lstm")])
def test_a_device_learns_as_the_cpu_does_and_its_policy_loads_anywhere(device, env, model):
    there, here = (train(env, model=model, engine="torch", device=d) for d in (device, "cpu"))
    assert there.history[0]["DeltaLossV"] == pytest.approx(here.history[0]["DeltaLossV"], rel=0.05)
    assert np.isfinite(column(there, "KL")).all()
    assert len(paceline.evaluate(paceline.load(there.path), env, 2).returns) == 2


class CpuGraph(TorchDispatchMode):
    """Stands in for a CUDA graph. It records operations with their tensors, and replays them
    without running any of the step's Python. Like CUDA, it refuses to record a read-back."""

    def __init__(self):
        super().__init__()
        self.operations, self.has_just_run = [], True

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.overloadpacket.__name__ == "_local_scalar_dense":
            raise RuntimeError("operation not permitted when stream is capturing")
        result = function(*args, **kwargs or {})
        if not function.is_view:
            self.operations.append((function, args, kwargs or {}, result))
        return result

    @torch.no_grad()
    def replay(self):
        if self.has_just_run:  # unlike a real capture, the recording also did the work
            self.has_just_run = False
            return
        for function, args, kwargs, recorded in self.operations:
            results = tree_leaves(function(*args, **kwargs))
            for place, result in zip(tree_leaves(recorded), results, strict=True):
                if place is not None:
                    place.copy_(result)


class ReadsBack(paceline.Algorithm):
    """Its loss cannot be recorded as a graph, although it claims to be built in."""

    def policy_loss(self, batch, options):
        return super().policy_loss(batch, options) + 0 * batch.entropy.sum().item()

    def has_fused_loss(self):
        return True


def train_epochs(algorithm, device, cpu_graphs=False):
    """Return the parameters after some epochs, and the engine's StepGraphs."""
    spec = with_layers(ModelSpec((), ObservationLayout(Box(0, 1, (3,))), ActionLayout(Discrete(2))))
    random, options = np.random.default_rng(0), Options(engine="torch", device=device)
    with closing(make_engine(spec, options, 0)) as engine:
        if cpu_graphs:
            engine._batch.graphs, engine._batch.reuses_buffers = StepGraphs(device), True
        # New data and a new rate must reach the graph. The last batch needs larger buffers.
        for rate, steps in ((1e-3, 256), (1e-4, 256), (1e-3, 512)):
            batch = random_batch(spec, [steps], random)
            batch.steps["actions"] = random.integers(2, size=(steps, 1))
            loaded = engine.load(batch)
            old, advantages, returns = random.normal(-0.7, 0.1, (3, steps)).astype("f")
            loaded.set_targets(old_log_probs=old, advantages=advantages, returns=returns)
            loss, order = ppo_loss(options, algorithm), random.permutation(steps)
            loaded.epoch(loss, order, steps // 32, {ACTOR: rate, CRITIC: rate})
        return engine.networks.read("parameters"), loaded.graphs


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_cuda)])
def train_with_graphs(request, monkeypatch):
    if request.param == "cpu":
        cuda = MagicMock(CUDAGraph=CpuGraph, graph=lambda graph, **_: graph)
        monkeypatch.setattr("paceline.engines.torch.graphs.torch", MagicMock(cuda=cuda))
    return partial(train_epochs, device=request.param, cpu_graphs=request.param == "cpu")


def test_steps_replayed_as_a_graph_match_plain_steps(train_with_graphs):
    parameters, graphs = train_with_graphs(paceline.Algorithm)
    assert len(graphs) == 1
    assert parameters == pytest.approx(train_epochs(paceline.Algorithm, "cpu")[0], abs=1e-4)


def test_a_step_that_cannot_be_recorded_warns_once_and_runs_without_a_graph(train_with_graphs):
    with pytest.warns(UserWarning, match="could not be recorded as a CUDA graph") as warnings:
        parameters, graphs = train_with_graphs(ReadsBack)
    assert sum("CUDA graph" in str(warning.message) for warning in warnings) == 1
    assert len(graphs) == 0
    assert parameters == pytest.approx(train_epochs(ReadsBack, "cpu")[0], abs=1e-4)
