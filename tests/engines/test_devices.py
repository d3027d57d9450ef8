"""Accelerators. Each test skips where PyTorch finds none."""

from contextlib import closing

import numpy as np
import pytest
import torch
from batches import ppo_loss, random_batch
from gymnasium.spaces import Box, Discrete
from toys import Drift, Recall, Spot, column, train

import paceline
from paceline.data.model_spec import ModelSpec
from paceline.data.spaces import ActionLayout, ObservationLayout
from paceline.engines import make_engine
from paceline.engines.base import ACTOR, CRITIC
from paceline.engines.models import with_layers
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


class ReadsBack(paceline.Algorithm):
    def policy_loss(self, batch, options):
        return super().policy_loss(batch, options) + 0 * batch.entropy.sum().item()


@needs_cuda
@pytest.mark.parametrize(("algorithm", "graphs"), [(paceline.Algorithm, 1), (ReadsBack, 0)])
def test_steps_replayed_as_a_graph_match_the_cpus(algorithm, graphs):
    spec = with_layers(ModelSpec((), ObservationLayout(Box(0, 1, (3,))), ActionLayout(Discrete(2))))
    parameters = {}
    for device in ("cpu", "cuda"):
        random, options = np.random.default_rng(0), Options(engine="torch", device=device)
        loss = ppo_loss(options, algorithm)
        with closing(make_engine(spec, options, 0)) as engine:
            for rate in (1e-3, 1e-4):  # new data and a new rate must both reach the graph
                batch = random_batch(spec, [256], random)
                batch.steps["actions"] = random.integers(2, size=(256, 1))
                engine.load(batch)
                old, advantages, returns = random.normal(-0.7, 0.1, (3, 256)).astype("f")
                engine.set_targets(old_log_probs=old, advantages=advantages, returns=returns)
                engine.epoch(loss, random.permutation(256), 8, {ACTOR: rate, CRITIC: rate})
            parameters[device] = engine.parameters()
    assert len(engine.graphs) == graphs
    assert parameters["cuda"] == pytest.approx(parameters["cpu"], abs=1e-4)
