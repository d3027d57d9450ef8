"""DQN on actions whose branches depend on each other."""

import itertools

import numpy as np
import onnxruntime
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from toys import Bandit, column, train

import paceline

SMALL = {"algo": "dqn", "hidden": (24,), "minibatch_size": 32, "lr": 1e-2}
STILL = Box(0, 0, (1,))
# The best action is (1, 0). On average, though, the best choices are 0 and 1.
PRIZES = np.array([[0, 2, 1.5], [3, 1.7, -4]])
NESTED = Dict(row=Discrete(2, start=5), rest=Tuple([MultiBinary(1), Discrete(3)]))


def grid(mask=None):
    return Bandit(MultiDiscrete([2, 3]), lambda a: PRIZES[a[0], a[1]], STILL, mask)


@pytest.mark.parametrize("engine", ["fused", "torch"])
def test_dqn_values_each_combination_of_choices(engine):
    policy = train(grid, engine=engine, steps=1000, epsilon=1, **SMALL).policy
    assert policy.act([0]).tolist() == [1, 0]
    assert policy.value([0]) == pytest.approx(3, abs=0.1)
    assert policy.act([0], mask=[1, 1, 0, 1, 1]).tolist() == [0, 1]
    assert policy.act([0], mask=[0, 1, 0, 1, 1]).tolist() == [1, 1]


def test_the_parts_of_a_nested_action_are_chosen_together():
    def pay(action):
        (switch,), place = action["rest"]
        return PRIZES[action["row"] - 5, place] * (2 * switch - 1)

    policy = train(lambda: Bandit(NESTED, pay, STILL), steps=1500, **SMALL).policy
    assert pay(policy.act([0])) == 4


def test_an_export_and_the_probabilities_agree_with_act_under_every_mask():
    policy = train(lambda: grid(np.ones(5, bool) ^ np.eye(5, dtype=bool)[4]), **SMALL).policy
    policy.export_onnx("policy.onnx")
    masks = np.array(list(itertools.product([False, True], repeat=5)))
    masks = masks[masks[:, :2].any(axis=1) & masks[:, 2:].any(axis=1)]
    seen = np.zeros((len(masks), 1), np.float32)
    (exported,) = onnxruntime.InferenceSession("policy.onnx").run(
        ["action"], {"obs": seen, "mask": masks}
    )
    assert exported.tolist() == np.array(policy.act_batch(seen, masks)).tolist()
    for mask, action in zip(masks, exported, strict=True):
        shares = policy.probabilities([0], mask)
        assert [shares[:2].argmax(), shares[2:].argmax()] == action.tolist()
        assert not shares[~mask].any()


def test_both_engines_copy_a_teachers_likeliest_combination():
    """The likeliest choice of each branch is 0, but the two are taken together less often."""
    actions = [[0, 1]] * 3 + [[0, 0]] * 3 + [[1, 0]] * 4
    pairs = [([0], action, [1, 1, 1, 1, 0]) for action in actions] * 10
    options = {"algo": "dqn", "hidden": (24,), "steps": 2500, "lr": 0.03, "quiet": True}
    runs = [paceline.imitate(pairs, grid, engine=e, **options) for e in ("fused", "torch")]
    assert [run.policy.act([0], [1, 1, 1, 1, 0]).tolist() for run in runs] == [[1, 0], [1, 0]]
    for name in ("LossPi", "Entropy", "GradNorm"):
        assert column(runs[0], name)[:5] == pytest.approx(column(runs[1], name)[:5], rel=1e-2)


def test_an_agent_and_its_server_learn_a_combination():
    options = SMALL | {"address": "127.0.0.1:0", "steps": 1000, "quiet": True}
    with (
        paceline.Server(STILL, grid().action_space, **options) as server,
        paceline.Agent(server.address) as agent,
    ):
        for _ in range(1000):
            episode = agent.episode()
            row, place = episode.act(np.zeros(1, np.float32))
            episode.reward(PRIZES[row, place])
            episode.end()
        assert server.wait(120).policy.act([0]).tolist() == [1, 0]


def test_too_many_combinations_are_added_up_and_the_run_says_so(caplog):
    run = train(lambda: Bandit(MultiBinary(70), np.sum, STILL), **SMALL)
    assert "cannot learn choices that depend on each other" in caplog.text
    assert run.policy.act([0]).shape == (70,)
