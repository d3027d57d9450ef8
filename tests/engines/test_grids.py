"""The grid model: its convolutions against known answers and PyTorch, and when it is chosen."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from hypothesis import given, settings
from hypothesis import strategies as st
from test_engines import LOSS, RATES, assert_close, loaded_engines, slopes_at_inputs
from toys import Spot, Toy, saved_arrays, train

import paceline
from paceline.data.layers import ACTOR, CRITIC, GridShape, LayerTable
from paceline.data.model_spec import DEFAULT_DISTRIBUTION, Critics
from paceline.data.spaces import ObservationLayout
from paceline.data.spaces.grids import find_grids
from paceline.engines.kernels.layers import Net
from paceline.engines.kernels.network import infer
from paceline.engines.models import initial_parameters, make_spec, with_layers
from paceline.engines.torch.model import build_model
from paceline.envs.policy_mapping import PolicySpaces
from paceline.options import ModelOptions
from paceline.training.setup import _default_model


def spec_of(observations, filters, hidden=(), layer_norm=False, state=0, actions=None):
    options = ModelOptions(model="grid", filters=filters, hidden=hidden, layer_norm=layer_norm)
    spaces = (("agent",), observations, actions or Discrete(2))
    return with_layers(make_spec(*spaces, options, state, DEFAULT_DISTRIBUTION, Critics()))


def box(*shape, dtype=np.float32):
    return Box(0, 9, shape, dtype)


GRIDS = st.sampled_from([box(3, 3), box(4, 5, 2), box(2, 6, 3), box(2, 3, 4, 2), box(3, 3, 17)])
OTHERS = st.sampled_from([box(1), box(5)])
SPECS = st.builds(
    spec_of,
    st.one_of(GRIDS, st.tuples(OTHERS, GRIDS, GRIDS, OTHERS).map(Tuple)),
    st.lists(st.sampled_from([1, 5, 16, 32, 35]), min_size=1, max_size=2),
    st.sampled_from([(), (12,)]),
    st.booleans(),
    st.sampled_from([0, 3]),
)


def test_a_filter_sums_the_cells_around_each_cell_and_other_features_pass():
    actor = spec_of(Tuple([box(1), box(3, 4), box(1)]), (1,)).layers.network(ACTOR)
    convolution = LayerTable(actor.rows[:1])
    assert convolution.rows[0].shape == GridShape(14, 14, 1, 1, 3, 4, 1, 1, side=5)
    weights = np.zeros(26, np.float32)
    weights[[2 * 5 + 4, 1 * 5 + 2, 25]] = 1, -1, 2  # two cells to the right, one above, the bias
    inputs = np.float32([[-7, *range(12), -8]])
    expected = [-7, *(4, 5, 2, 2), *(8, 8, 0, 0), *(8, 8, 0, 0), -8]
    assert infer(Net.over(weights, convolution)[:], inputs)[0].tolist() == expected


@settings(max_examples=25)
@given(SPECS, st.integers(1, 130))
def test_outputs_and_gradients_agree_with_pytorch(spec, steps):
    with loaded_engines(spec, steps) as ((fused, reference), _, acted_log_probs, units):
        ours, theirs = fused.predict(LOSS), reference.predict(LOSS)
        assert_close(ours, theirs)
        assert_close(ours[ACTOR], acted_log_probs)
        assert_close(fused.gradient(LOSS, units)[0], reference.gradient(LOSS, units)[0].numpy())


@settings(max_examples=10)
@given(SPECS, st.integers(1, 40))
def test_gradients_of_the_inputs_agree_with_pytorch(spec, steps):
    random, critic = np.random.default_rng(steps), spec.layers.network(CRITIC)
    inputs, slopes = (random.normal(size=(steps, n)).astype("f") for n in (critic.widths[0], 1))
    ours = slopes_at_inputs(Net.over(initial_parameters(spec, 0), critic), inputs, slopes[:, 0])
    leaf = torch.tensor(inputs, requires_grad=True)
    build_model(spec, 0).module.critic(leaf).backward(torch.tensor(slopes))
    assert_close(ours, leaf.grad.numpy())


def test_threads_never_change_a_bit():
    spec, outcomes = spec_of(box(4, 5, 2), (5, 3)), set()
    for threads in (1, 2, 5):
        with loaded_engines(spec, 700, threads=threads, engines=["fused"]) as parts:
            (fused,), (networks,), _, units = parts
            fused.epoch(LOSS, units, 2, RATES)
            outcomes.add(networks.read("parameters").tobytes())
    assert len(outcomes) == 1


@pytest.mark.parametrize(
    ("space", "planes_height_width_depth"),
    [
        (box(6, 7), (1, 6, 7, 1)),
        (box(6, 7, 2), (1, 6, 7, 2)),
        (box(2, 6, 7), (2, 6, 7, 1)),
        (box(2, 3, 3), (2, 3, 3, 1)),
        (box(8, 8, 111), (1, 8, 8, 111)),
        (box(17, 9, 9), (17, 9, 9, 1)),
        (box(4, 7, 7, 3), (4, 7, 7, 3)),
        (MultiDiscrete(np.full((4, 5), 3)), (1, 4, 5, 3)),
    ],
    ids=str,
)
def test_the_cells_are_told_from_the_channels(space, planes_height_width_depth):
    assert find_grids(ObservationLayout(space)) == [(0, *planes_height_width_depth)]


@pytest.mark.parametrize(
    ("space", "model"),
    [
        (box(7, 7, 3, dtype=np.uint8), "grid"),
        (box(19, 19, 17, dtype=np.int8), "grid"),
        (Dict(map=MultiBinary((5, 5)), fuel=box(1)), "grid"),
        (box(4, 4), "grid"),
        (box(21, 21, 3, dtype=np.uint8), "cnn"),
        (Dict(map=box(5, 5), camera=box(40, 40, dtype=np.uint8)), "cnn"),
        (box(21, 21), "mlp"),
        (box(2, 6), "mlp"),
        (box(5, 52, dtype=np.int8), "mlp"),
        (Box(-np.inf, np.inf, (5, 5)), "mlp"),
        (Box(0, np.tile(np.float32([1, 2, 3, 4]), (4, 1))), "mlp"),
    ],
)
def test_small_grids_choose_the_model_but_tables_and_large_images_do_not(space, model):
    assert _default_model({"agent": PolicySpaces(("agent",), space, Discrete(3))}) == model


def test_the_cells_of_a_channel_share_their_statistics():
    def env():
        toy = Toy()
        toy.observation_space = Box(0, 99, (3, 3, 2))
        toy.observe = lambda: np.dstack([np.arange(9.0).reshape(3, 3), np.eye(3) * 90])
        return toy

    shift, scale, _ = train(env, filters=2).policy._file.policies["agent"].weights.scaling
    assert shift == pytest.approx([4, 30] * 9)
    assert 1 / scale == pytest.approx([(60 / 9) ** 0.5, 1800**0.5] * 9)


@pytest.mark.parametrize(("choices", "shift"), [(9 * 12, 12 + 2), (12, 2), (9, 1)])
def test_on_a_board_the_first_outputs_follow_a_stone_wherever_it_lies(choices, shift):
    spec = spec_of(box(9, 12), (8,), actions=Discrete(choices))
    actor = Net.over(initial_parameters(spec, 0), spec.layers.network(ACTOR))
    boards = np.zeros((2, 9, 12), np.float32)
    boards[0, 3, 4] = boards[1, 4, 6] = 1
    here, moved = infer(actor[:], boards.reshape(2, -1))
    assert np.ptp(here) > 0.01
    assert moved == pytest.approx(np.roll(here, shift), abs=1e-6)


def test_a_run_resumes_exactly_and_a_warm_start_keeps_its_filters():
    options = {"filters": (3, 2), "anneal_lr": False, "lr": 3e-3}
    stopped = train(Spot, steps=128, **options)
    resumed = paceline.resume(stopped.path, env=Spot, steps=256)
    assert saved_arrays(resumed) == saved_arrays(train(Spot, **options))
    assert paceline.evaluate(resumed.policy, Spot, 20).mean_return == 1
    warm = train(Spot, init_from=stopped.path)
    assert warm.policy._file.policies["agent"].spec.filters == (3, 2)


WITHOUT_TORCH = """
import sys
sys.modules["torch"] = sys.modules["onnx"] = None
import gymnasium, numpy, paceline

seen = gymnasium.spaces.Box(0, 9, (5, 5, 2), numpy.uint8)
options = dict(num_envs=1, rollout_len=32, steps=32, address="127.0.0.1:0", quiet=True)
with paceline.Server(seen, gymnasium.spaces.Discrete(3), **options) as server:
    with paceline.Agent(server.address) as agent:
        episode = agent.episode()
        for _ in range(32):
            episode.reward(episode.act(seen.sample()))
        episode.end()
    run = server.wait()
assert 'model = "grid"' in (run.path / "config.toml").read_text() and len(run.history) == 1
"""


def test_a_server_and_its_agent_need_neither_pytorch_nor_onnx():
    subprocess.run([sys.executable, "-c", WITHOUT_TORCH], check=True)
