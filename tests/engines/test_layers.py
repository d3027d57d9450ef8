"""The table of layers, and layer norm from training to export."""

import copy
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from gymnasium.spaces import Box, Dict, Discrete
from own_models import Own
from toys import Bandit, Recall, Toy, train

import paceline
from paceline.data.model_spec import DEFAULT_DISTRIBUTION, SQUASHED_GAUSSIAN, Critics
from paceline.data.storage import read_tree, write_tree
from paceline.engines.models import make_spec, with_layers
from paceline.engines.torch.model import build_model
from paceline.options import ModelOptions

CAMERAS = Dict(
    large=Box(0, 255, (40, 37, 3), np.uint8), small=Box(0, 255, (6, 7), np.uint8), x=Box(0, 1, (2,))
)


def spec_of(observations, distribution=DEFAULT_DISTRIBUTION, critics=None, **options):
    options = ModelOptions(normalize_images=False, **options)
    spaces = (("agent",), observations, Box(-1, 1, (2,)))
    return with_layers(make_spec(*spaces, options, 0, distribution, critics or Critics()))


def test_a_small_table_worked_out_by_hand():
    table = spec_of(Box(0, 1, (3,)), hidden=(5,), layer_norm=True).layers
    assert table.rows == (
        ("actor", "dense", (5, 3), 0, "linear"),
        ("actor", "layer_norm", (5, 5), 20, "tanh"),
        ("actor", "dense", (2, 5), 30, "linear"),
        ("critic", "dense", (5, 3), 44, "linear"),
        ("critic", "layer_norm", (5, 5), 64, "tanh"),
        ("critic", "dense", (1, 5), 74, "linear"),
    )
    assert (table.parameters, table.size) == ({"log_std": slice(42, 44)}, 80)


@pytest.mark.parametrize(
    "spec",
    [
        spec_of(CAMERAS, model="lstm", hidden=(6, 4), layer_norm=True),
        spec_of(CAMERAS, SQUASHED_GAUSSIAN, Critics(2, True), model="cnn", hidden=(6,)),
    ],
)
def test_pytorch_lays_its_tensors_out_as_the_table_says(spec):
    offset, tensors = 0, []
    for tensor in (tensor for group in build_model(spec, 0).groups() for tensor in group):
        if offset != spec.layers.distribution.start:
            tensors.append((offset, tuple(tensor.shape)))
        offset += tensor.numel()
    assert tensors == [tensor for layer in spec.layers.rows for tensor in layer.tensors()]
    assert offset == spec.layers.size


def test_a_file_carries_its_table_and_one_that_does_not_fit_is_refused():
    run = train(Toy, steps=1, hidden=(4,), layer_norm=True)
    tree = read_tree(run.path / "policy.safetensors", "policy")
    layers = tree["policies"]["agent"]["blueprint"]["layers"]
    assert [layer["kind"] for layer in layers] == ["dense", "layer_norm", "dense"] * 2
    for change, message in [
        ({"kind": "attention"}, "'attention' need a newer Paceline"),
        ({"offset": 10**9}, "table of layers does not fit"),
    ]:
        changed = copy.deepcopy(tree)
        changed["policies"]["agent"]["blueprint"]["layers"][1] |= change
        write_tree(Path("changed.safetensors"), "policy", changed)
        with pytest.raises(paceline.PacelineError, match=message):
            paceline.load("changed.safetensors")


@pytest.mark.parametrize(
    ("algo", "options"),
    [("ppo", {"steps": 2048}), ("sac", {"steps": 900, "learning_starts": 100})],
)
def test_layer_norm_learns(algo, options):
    def env():
        return Bandit(Box(-1, 1, (1,)), lambda action: -abs(float(action[0]) - 0.5))

    run = train(env, algo=algo, layer_norm=True, lr=3e-3, **options)
    assert paceline.evaluate(paceline.load(run.path), env, 3).mean_return > -0.15


def test_a_recurrent_model_with_layer_norm_remembers():
    run = train(Recall, model="lstm", hidden=(16,), layer_norm=True, steps=4096, lr=1e-2)
    assert paceline.evaluate(run.policy, Recall, 30).mean_return == 1


@pytest.mark.parametrize("model", ["mlp", "lstm"])
def test_onnx_gives_the_actions_of_a_policy_with_layer_norm(model):
    seen, random = Box(-3, 3, (5,), seed=0), np.random.default_rng(0)

    def env():
        return Bandit(Box(-99, 99, (2,)), lambda _: random.normal(), seen)

    policy = train(env, model=model, hidden=(16, 8), layer_norm=True, steps=128, lr=0.05).policy
    policy.export_onnx("policy.onnx")
    session, observation = onnxruntime.InferenceSession("policy.onnx"), seen.sample()
    feed = {"obs": observation[None]}
    if model == "lstm":
        feed["memory"] = np.zeros((1, 32), np.float32)
    assert session.run(["action"], feed)[0][0] == pytest.approx(policy.act(observation), abs=1e-3)


def test_a_warm_start_keeps_layer_norm_and_refuses_to_drop_it():
    first = train(Toy, steps=1, layer_norm=True)
    second = train(Toy, steps=1, init_from=first.path)
    assert "layer_norm = true" in (second.path / "config.toml").read_text()
    with pytest.raises(paceline.PacelineError, match="layer_norm"):
        train(Toy, steps=1, init_from=first.path, layer_norm=False)


@pytest.mark.parametrize(
    ("options", "message"), [({"model": Own}, "built-in models"), ({"hidden": (8, 1)}, "width 1")]
)
def test_layer_norm_is_refused_where_it_cannot_work(options, message):
    with pytest.raises(paceline.PacelineError, match=message):
        train(lambda: Bandit(Discrete(2)), layer_norm=True, **options)
