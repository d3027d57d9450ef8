"""A policy that was trained on a log takes and gives the log's own values, wherever it goes."""

from types import SimpleNamespace

import gymnasium
import numpy as np
import pandas as pd
import pytest
from gymnasium.spaces import Box, Dict, Discrete, Sequence

import paceline
from paceline.cli import main
from paceline.data.sample_batch import Ending
from paceline.logs.log import log_spec

QUICK = {"steps": 20_000, "quiet": True}


class Valve(gymnasium.Env):
    """Pays the valve's position, once."""

    observation_space, action_space = Box(-1, 1, (2,)), Box(0, 100, (1,))

    def reset(self, *, seed=None, options=None):
        return np.array([0.5, 0], np.float32), {}

    def step(self, action):
        return np.zeros(2, np.float32), float(action[0]), True, False, {}


def valve_log():
    table = pd.DataFrame(np.random.default_rng(0).uniform(-1, 1, (500, 2)), columns=["a", "b"])
    table = table.assign(valve=30 + 10 * table.a, reward=0)
    return paceline.read_log(table, observation=["a", "b"], action="valve")


def test_text_goes_in_and_comes_out_after_loading():
    random = np.random.default_rng(0)
    table = pd.DataFrame({"shop": random.choice([11, 12], 500), "age": random.uniform(20, 70, 500)})
    table["device"] = random.choice(["phone", "desk"], 500)
    table["offer"] = np.where(table.device == "phone", "app", np.where(table.shop == 11, "a", "b"))
    table.to_csv("offers.csv")
    columns = "--observation age device shop --categories shop --action offer"
    assert main(f"imitate offers.csv {columns} --steps 20000 --out copy --quiet".split()) == 0
    policy = paceline.load("copy")
    assert policy.act({"age": 30, "device": "desk", "shop": 12, "other": None}) == "b"
    assert policy.act_batch([row for _, row in table.iterrows()]) == table.offer.tolist()
    with pytest.warns(UserWarning, match="device has a value that is none of"):
        assert policy.act({"age": 30, "device": "watch", "shop": 11}) in ("app", "a")
    with pytest.raises(paceline.PacelineError, match="device"):
        policy.act({"age": 30, "device": None, "shop": 11})


def test_amounts_keep_their_units_in_a_simulator_with_wider_bounds():
    policy = paceline.imitate(valve_log(), **QUICK).policy
    (valve,) = policy.act([0.5, 0])
    assert valve == pytest.approx(35, abs=1)
    assert policy.act({"b": 0, "a": 0.5}) == valve
    assert paceline.evaluate(policy, Valve, 2).mean_return == pytest.approx(valve)
    with pytest.raises(paceline.PacelineError, match="lacks the column 'b'"):
        policy.act({"a": 0.5})
    assert policy.act(pd.Series([0.5, 0])) == valve
    with pytest.raises(paceline.PacelineError, match="lacks the column 'b'"):
        policy.act(pd.Series({"B": 0, "a": 0.5}))
    narrow = type("Narrow", (Valve,), {"action_space": Box(0, 1, (1,))})
    with pytest.raises(paceline.PacelineError, match="beyond the bounds"):
        paceline.evaluate(policy, narrow, 2)


def test_a_guess_at_how_a_simulator_numbers_text_is_announced(recwarn):
    class Gate(Valve):
        action_space = Discrete(2)

        def step(self, action):
            return super().step([action])

    def earned(**space):
        table = {"a": [0.5, 0.5, -1], "b": [0, 0, 0], "gate": ["open", "open", "shut"]}
        log = paceline.read_log(table, observation=["a", "b"], action="gate", **space)
        policy = paceline.imitate(log, steps=3000, quiet=True).policy
        return paceline.evaluate(policy, Gate, 2).mean_return

    assert earned(action_space=["shut", "open"]) == 1
    assert not [warning for warning in recwarn if "alphabetical" in str(warning.message)]
    with pytest.warns(UserWarning, match="alphabetical order.*'open', 'shut'"):
        assert earned() == 0


def test_rows_are_matched_to_another_model_by_name():
    def read(kinds, order, valves, **more):
        table = {"k": kinds, "x": [1, 2], "y": [3, 4], "valve": valves, "mode": kinds}
        return paceline.read_log(table, observation=order, **more)

    log = read(["b", "c"], ["x", "y"], [10.5, 30], action="valve")
    other = read(["a", "b"], ["y", "x"], [0.5, 20.5], action="valve")
    steps = log.batch_for(other.spec).steps
    assert steps["features"].tolist() == [[3, 1], [4, 2]]
    assert steps["actions"].ravel() == pytest.approx([0, 1.95])

    log = read(["b", "c"], ["k"], [0, 0], action="mode")
    other = read(["a", "b"], ["k"], [0, 0], action="mode", action_space=["c", "a", "b"])
    steps = log.batch_for(other.spec).steps
    assert steps["features"].tolist() == [[0, 1], [0.5, 0.5]]
    assert other.actions(steps) == ["b", "c"]
    with pytest.raises(paceline.PacelineError, match=r"do not fit.*categories differ"):
        other.batch_for(log.spec)


def test_the_steps_of_an_evaluation_are_a_log():
    result = paceline.evaluate("random", "Taxi-v4", 2, keep_steps=True, max_episode_steps=5)
    spaces = {"observation_space": Discrete(500), "action_space": Discrete(6)}
    log = paceline.read_log(result.steps, **spaces)
    assert (log.masked, log.batch.heads["lengths"].tolist()) == (True, [5, 5])
    assert log.observations() == result.steps["obs"].tolist()
    assert log.actions() == result.steps["action"].tolist()


def test_absent_candidates_need_no_values():
    table = {"c_0": [1, 3], "c_1": [2, None], "m_0": [1, 1], "m_1": [1, 0], "pick": [1, 0]}
    space = Dict(candidates=Sequence(Box(0, 9, (1,)), stack=True))
    spaces = {"observation_space": space, "action_space": Discrete(2)}
    log = paceline.read_log(table, observation="c", action="pick", mask="m", **spaces)
    assert [obs["candidates"].tolist() for obs in log.observations()] == [[[1], [2]], [[3]]]
    wider = log.batch_for(log_spec(space, Discrete(3))).steps
    assert wider["masks"].tolist() == [[True, True, False], [True, False, False]]


@pytest.mark.parametrize("infos", [{}, {"action_mask": np.array([[1, 0], [1, 1], [0, 1]])}])
def test_a_minari_dataset_keeps_its_rewards_and_final_observations(infos):
    def episode(terminated):
        observations = {"x": np.array([[0.0], [1], [2]]), "k": np.array([0, 1, 1])}
        outcomes = {"rewards": np.array([5, 6]), "terminations": [False, terminated]}
        return SimpleNamespace(observations=observations, actions=[0, 1], infos=infos, **outcomes)

    dataset = SimpleNamespace(
        observation_space=Dict(k=Discrete(2), x=Box(0, 9, (1,))),
        action_space=Discrete(2),
        iterate_episodes=lambda: map(episode, (True, False)),
    )
    log = paceline.read_log(dataset)
    assert (log.masked, log.actions()) == (bool(infos), [0, 1, 0, 1])
    assert log.batch.steps["rewards"].tolist() == [5, 6, 5, 6]
    assert log.batch.heads["endings"].tolist() == [Ending.TERMINATED, Ending.TRUNCATED]
    np.testing.assert_equal(log.observations(log.transitions().finals)[1], {"k": 1, "x": [2]})


def test_the_commands_take_a_table(capsys):
    random = np.random.default_rng(0)
    table = pd.DataFrame({"x": random.random(400), "item": random.choice([17, 40], 400), "p": 0.5})
    table.assign(click=table.item == 40).to_csv("clicks.csv")
    log = "clicks.csv --observation x --action item --reward click --probability p --choices 40 17"
    assert main(f"improve {log} --steps 200 --out better".split()) == 0
    assert "400 single decisions" in capsys.readouterr().out
    assert paceline.load("better").act({"x": 0.5}) == 40
    assert main(f"estimate random {log}".split()) == 0
    assert "mean reward" in capsys.readouterr().out
    assert main(f"improve {log.partition(' --choices')[0]} --action-range 1".split()) == 1
    assert "a low and then a higher bound" in capsys.readouterr().err
