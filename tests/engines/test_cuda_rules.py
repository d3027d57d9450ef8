"""What CUDA asks of the torch engine, as far as a CPU can show it."""

from contextlib import closing

import numpy as np
import pytest
import torch
from batches import BOTH, ppo_loss, random_batch
from gymnasium.spaces import Box, Dict, Discrete, Tuple
from torch.utils._python_dispatch import TorchDispatchMode

from paceline.data.model_spec import ModelSpec
from paceline.data.spaces import ActionLayout, ObservationLayout
from paceline.engines import make_engine
from paceline.engines.models import with_layers
from paceline.training.options import Options

OPTIONS, STEPS = Options(engine="torch"), 8
RATES = dict.fromkeys(BOTH, 0.01)
# Plain features on both sides of an image of floats, which lies among the features too.
SEEN = Dict(a=Box(0, 1, (3,)), b=Box(0, 1, (5, 5)), c=Box(0, 255, (5, 5), np.uint8), d=Discrete(2))


def spec_of(model):
    observations = ObservationLayout(SEEN, keep_images=model != "mlp")
    actions = ActionLayout(Tuple([Discrete(3), Box(-1, 1, (1,))]))
    return with_layers(ModelSpec((), observations, actions, model, (7,), normalize_images=True))


def load_batch(engine, spec):
    random = np.random.default_rng(0)
    batch = random_batch(spec, [STEPS], random)
    batch.steps["masks"][:, -1] = False
    loaded = engine.load(batch)
    old, advantages, returns = random.normal(-2, 0.1, (3, STEPS)).astype("f")
    loaded.set_targets(old_log_probs=old, advantages=advantages, returns=returns)
    return loaded, np.arange(len(loaded.lengths))


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.names.add(function.overloadpacket.__name__)
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("model", ["mlp", "cnn"])
def test_a_step_that_a_graph_records_moves_nothing_between_host_and_device(model):
    spec = spec_of(model)
    with closing(make_engine(spec, OPTIONS, 0)) as engine:
        loaded, units = load_batch(engine, spec)
        selection = loaded._select(units)
        with Operations() as operations:
            gradient, _ = loaded._gradient(ppo_loss(OPTIONS), selection)
            engine.networks.apply(gradient, BOTH)
    assert "_fused_adam_" in operations.names
    # A tensor made from Python's numbers, a number read back, and shapes that depend on values.
    assert not operations.names & {"lift_fresh", "_local_scalar_dense", "nonzero", "masked_select"}


def test_the_encoder_gets_the_features_around_an_image_in_their_order():
    spec, seen = spec_of("cnn"), []
    with closing(make_engine(spec, OPTIONS, 0)) as engine:
        engine.networks.model.module.encoder.register_forward_pre_hook(
            lambda _, args: seen.append(args[0])
        )
        engine.networks.model.encode(
            torch.arange(30.0)[None], torch.zeros(1, 25, dtype=torch.uint8)
        )
    assert seen[0].tolist() == [[0, 1, 2, 28, 29]]


@pytest.mark.parametrize("model", ["mlp", "cnn", "lstm"])
def test_every_parameter_is_aligned(model):
    with closing(make_engine(spec_of(model), OPTIONS, 0)) as engine:
        assert {parameter.data_ptr() % 16 for parameter in engine.networks.model.parameters()} == {
            0
        }


def test_an_lstm_learns_the_same_once_its_parameters_have_moved():
    spec, learned = spec_of("lstm"), []
    for moves in (False, True):
        with closing(make_engine(spec, OPTIONS, 0)) as engine:
            if moves:  # as `flatten_parameters` does under cuDNN
                for parameter in engine.networks.model.module.lstm.parameters():
                    parameter.data = parameter.data.clone()
            loaded, units = load_batch(engine, spec)
            loaded.epoch(ppo_loss(OPTIONS), units, 1, RATES)
            learned.append(engine.networks.read("parameters"))
    np.testing.assert_array_equal(*learned)
