"""Raw observations through ONNX Runtime give what `act` gives."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from hypothesis import HealthCheck, given, settings
from own_models import WithStatistics
from strategies import any_space
from toys import Bandit, train

import paceline
from paceline.cli import main
from paceline.data.spaces import ActionLayout
from paceline.data.spaces.tree import leaves, name_of

sys.path.append(str(Path(__file__).parents[2]))

from benchmarks.common.c_policies import KINDS, as_policy, random_policy, situations

FAR = Box(90, 130, (3,))
IMAGE = Box(0, 255, (9, 8, 3), np.uint8)
EVERY_LAYOUT = Dict(
    choice=Discrete(3, start=-1),
    several=Tuple([MultiDiscrete([3, 2]), MultiBinary(2)]),
    tight=Box(np.float32([-np.inf, 0, 5]), np.float32([np.inf, np.inf, 5.5])),
    whole=Box(-9, 9, (2,), np.int32),
)


def random_mask(actions, random):
    layout = ActionLayout(actions)
    mask = random.random(layout.logits) < 0.5
    mask[layout.branches.cumsum() - 1 - random.integers(layout.branches)] = True
    return mask


def check_export(observations, actions, masked, **options):
    random = np.random.default_rng(0)
    masked = masked and ActionLayout(actions).logits > 0
    mask = random_mask(actions, random) if masked else None

    def make():
        return Bandit(actions, lambda _: random.normal(), observations, mask)

    # A high rate takes the outputs far from their start, out to where actions are clipped.
    policy = train(make, steps=128, hidden=(16, 8), lr=0.05, target_kl=None, **options).policy
    policy.export_onnx("policy.onnx")
    session = onnxruntime.InferenceSession(Path("policy.onnx").read_bytes())
    observations.seed(0)
    for size in (1, 7):
        steps = 3 if options.get("model") == "lstm" else 1
        seen = [[observations.sample() for _ in range(size)] for _ in range(steps)]
        if observations == FAR:
            seen[0][0] *= 1e4  # past the normaliser's limit
        masks = [random_mask(actions, random) if masked else None for _ in range(size)]
        compare(policy, session, seen, masks, observations, actions)


def compare(policy, session, seen, masks, observations, actions):
    """`seen` is [step][row]."""
    widths = {value.name: value.shape[1:] for value in session.get_inputs()}
    extra = {"mask": np.array(masks)} if masks[0] is not None else {}
    if "memory" in widths:
        extra["memory"] = np.zeros((len(masks), *widths["memory"]), np.float32)
    for batch in seen:
        feed = {
            name_of(("obs", *leaf.path)): np.array([leaf.pick(o) for o in batch], leaf.space.dtype)
            for leaf in leaves(observations)
        }
        assert set(feed | extra) == set(widths)
        names = [value.name for value in session.get_outputs()]
        outputs = dict(zip(names, session.run(None, feed | extra), strict=True))
        if "memory" in widths:
            extra["memory"] = outputs["next_memory"]
    for row, mask in enumerate(masks):
        policy.reset()
        for batch in seen[:-1]:
            policy.act(batch[row], mask)
        last = seen[-1][row]
        assert outputs["value"][row] == pytest.approx(policy.value(last, mask=mask), abs=1e-4)
        if ActionLayout(actions).logits:
            expected = policy.probabilities(last, mask)
            assert np.allclose(outputs["probabilities"][row], expected, atol=1e-4)
        action = policy.act(last, mask)
        for leaf in leaves(actions):
            exported = outputs[name_of(("action", *leaf.path))][row]
            assert (exported.dtype, exported.shape) == (leaf.space.dtype, leaf.space.shape)
            tolerance = 2e-3 if leaf.space.dtype == np.float16 else 1e-4
            assert np.allclose(exported, leaf.pick(action), rtol=tolerance, atol=1e-4)


@settings(max_examples=15, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(any_space, any_space)
def test_the_mlp_in_any_spaces(observations, actions):
    check_export(observations, actions, masked=True)


@pytest.mark.parametrize(
    ("observations", "actions", "masked", "options"),
    [
        (FAR, Discrete(4), False, {"activation": "relu"}),
        (FAR, EVERY_LAYOUT, True, {"engine": "torch"}),
        (IMAGE, Discrete(4), False, {"model": "mlp", "normalize_obs": False}),
        (IMAGE, EVERY_LAYOUT, False, {"model": "cnn"}),
        (Dict(eye=IMAGE, far=FAR, cell=Discrete(4)), EVERY_LAYOUT, True, {"model": "cnn"}),
        (FAR, EVERY_LAYOUT, True, {"model": "lstm"}),
        (Box(0, 255, (2, 14, 14), np.uint8), Box(-1, 1, (2,)), False, {"model": "lstm"}),
        (FAR, Discrete(3), True, {"model": WithStatistics}),
        (Dict(a=FAR, b=Box(0, 9, (2, 3, 4, 2)), c=IMAGE, d=FAR), EVERY_LAYOUT, True, {}),
    ],
    ids=[
        *("relu", "torch", "flat image", "cnn", "cnn in a Dict", "lstm", "lstm on images", "own"),
        "grids",
    ],
)
def test_every_model(observations, actions, masked, options):
    check_export(observations, actions, masked, **options)
    assert [path.name for path in Path().glob("*.onnx*")] == ["policy.onnx"]
    assert b"site-packages" not in Path("policy.onnx").read_bytes()


@pytest.mark.parametrize("name", KINDS)
def test_probabilities_and_value_of_each_kind_of_policy(name):
    state = random_policy(KINDS[name])
    policy, spec = as_policy(replace(state, masked=True)), state.spec
    policy.export_onnx("policy.onnx")
    session = onnxruntime.InferenceSession("policy.onnx")
    for observation, mask in situations(state, 20):
        feed = {"memory": np.zeros((1, spec.rnn_size), np.float32)} if spec.rnn_size else {}
        for leaf in (part.leaf for part in spec.observations.parts):
            is_rows = leaf.path == ("candidates",)
            value = leaf.pick(observation) if is_rows else leaf.read(observation)
            shape = value.shape if is_rows else leaf.space.shape
            feed[name_of(("obs", *leaf.path))] = value.astype(leaf.space.dtype).reshape(1, *shape)
        if spec.actions.logits:
            expected = policy.probabilities(observation, mask)
            mask = np.ones(len(expected), bool) if mask is None else mask
            feed["mask"] = mask[None]
            assert np.allclose(session.run(["probabilities"], feed)[0], expected, atol=1e-5)
        (value,) = session.run(["value"], feed)
        assert value.tolist() == [pytest.approx(policy.value(observation, mask=mask), abs=1e-4)]


def test_a_policy_without_a_critic_or_choices_has_only_the_action():
    state = random_policy(KINDS["ppo, controls"])
    as_policy(replace(state, weights=replace(state.weights, value_scale=None))).export_onnx(
        "p.onnx"
    )
    assert [port.name for port in onnxruntime.InferenceSession("p.onnx").get_outputs()] == [
        "action"
    ]


def test_a_mask_among_the_observations_even_a_nested_one():
    actions = Dict([("b", Discrete(3)), ("free", Discrete(2)), ("a", Discrete(2))])
    masks = Dict(a=Box(0, 1, (2,), np.int8), b=Box(0, 1, (3,), np.int8))
    observations = Dict(seen=FAR, action_mask=masks)

    def observe(a, b):
        mask = {"a": np.eye(2, dtype=np.int8)[a], "b": np.eye(3, dtype=np.int8)[b]}
        return {"seen": FAR.low, "action_mask": mask}

    class Masked(Bandit):
        def observe(self):
            return observe(0, 0)

    policy = train(lambda: Masked(actions, observation_space=observations)).policy
    policy.export_onnx("policy.onnx")
    seen = [[observe(n % 2, n % 3) for n in range(7)]]
    compare(
        policy, onnxruntime.InferenceSession("policy.onnx"), seen, [None] * 7, observations, actions
    )


def test_the_command_exports_one_agents_policy():
    run = train("classic/tictactoe-v3", policies="agent")
    assert main(["export", str(run.path)]) == 1
    assert main(["export", str(run.path), "--agent", "player_2"]) == 0
    board, mask = np.zeros((1, 3, 3, 2), np.int8), np.int8([[0, 1, 1, 0, 1, 0, 1, 1, 0]])
    session = onnxruntime.InferenceSession(run.path / "policy.onnx")
    (action,) = session.run(["action"], {"obs.observation": board, "obs.action_mask": mask})
    observation = {"observation": board[0], "action_mask": mask[0]}
    assert action[0] == paceline.load(run.path).act(observation, agent="player_2")


def test_an_mlp_and_an_lstm_export_without_pytorch_whichever_engine_trained_them():
    mlp = train("CartPole-v1", engine="torch")
    script = f"""
import sys, paceline
paceline.load({str(mlp.path)!r}).export_onnx("mlp.onnx")
lstm = paceline.train("CartPole-v1", model="lstm", hidden=8, steps=1, rollout_len=8)
paceline.load(lstm.path).export_onnx("lstm.onnx")
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)

    def names(path):
        session = onnxruntime.InferenceSession(path)
        return [value.name for value in (*session.get_inputs(), *session.get_outputs())]

    assert names("mlp.onnx") == ["obs", "action", "probabilities", "value"]
    assert names("lstm.onnx") == [
        "obs",
        "memory",
        "action",
        "next_memory",
        "probabilities",
        "value",
    ]
