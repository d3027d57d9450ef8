"""Compiled environments with Dict observations, candidates and info_fields."""

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete
from toys import column, saved_arrays, timeless, train

import paceline


class Depot(paceline.CompiledEnv):
    """Serves one of up to four orders. Padding is NaN, and the rows run out after five steps."""

    observation_space = Dict(
        candidates=Box(-9, 9, (4, 2)),
        clock=Dict(day=Discrete(7, start=1), shifts=MultiDiscrete([2, 3])),
        served=Box(0, 9, (1,), np.int16),
    )
    action_space = Discrete(4)
    state = np.dtype([("orders", "f4", (4, 2)), ("open", "i8"), ("t", "i2"), ("fee", "f8")])
    info_fields = ("fee", "t", "orders")
    max_episode_steps = 5

    @staticmethod
    def reset_state(s, p, rng):
        s.orders[:], s.open, s.t, s.fee = 1.0, 4, 0, 0.0

    @staticmethod
    def step_state(s, p, action, rng):
        s.t += 1
        s.fee = s.orders[action, 0]
        s.open = rng.integers(1, 5) if s.t < 5 else 0
        for order in range(4):
            s.orders[order, 0] = rng.random() if order < s.open else np.nan
        return s.fee, rng.random() < 0.1

    @staticmethod
    def observe(s, p, obs):
        for order in range(4):
            obs["candidates"][order, 0] = s.orders[order, 0]
        obs["clock"]["day"] = 1 + s.t
        obs.clock.shifts[1] = s.t % 3
        obs["served"][0] += s.t

    @staticmethod
    def mask(s, p, legal):
        legal[s.open :] = False


def through_python():
    return gymnasium.Wrapper(Depot())


def test_gymnasium_gets_the_dict_and_the_info():
    env = Depot()
    first, _ = env.reset(seed=0)
    assert env.observation_space.contains(first)
    for _ in range(2):
        obs, reward, _, _, info = env.step(0)
    assert (obs["clock"]["day"], obs["clock"]["shifts"].tolist()) == (3, [0, 2])
    assert (obs["served"].tolist(), obs["served"].dtype) == ([2], np.int16)
    assert (info["fee"], info["t"], info["orders"].shape) == (reward, 2, (4, 2))
    assert info["action_mask"].tolist() == np.isfinite(obs["candidates"][:, 0]).tolist()


def test_the_kernel_gives_the_run_and_the_infos_that_python_does():
    options = {"info_sums": ["fee"]}
    compiled, plain = train(Depot, **options), train(through_python, **options)
    assert saved_arrays(compiled) == saved_arrays(plain)
    np.testing.assert_equal(timeless(compiled), timeless(plain))
    assert column(compiled, "Sum/fee") == pytest.approx(column(compiled, "AverageEpRet"))
    assert column(compiled, "Info/t") == pytest.approx(column(compiled, "EpLen"))


def test_sums_of_open_episodes_survive_a_resume():
    options = {"steps": 192, "num_envs": 4, "rollout_len": 16, "info_sums": "fee", "quiet": True}
    with paceline.Trainer("test_compiled_dicts:Depot", out="broken", **options) as trainer:
        next(iter(trainer))
    resumed = paceline.resume("broken", quiet=True)
    assert column(resumed, "Sum/fee") == pytest.approx(column(resumed, "AverageEpRet"))


def test_evaluate_has_each_episodes_info():
    result = paceline.evaluate("random", Depot, 20, info_sums=["fee"])
    assert result.infos["Sum/fee"] == pytest.approx(result.returns)
    assert list(result.infos["t"]) == list(result.lengths)


@pytest.mark.parametrize("deterministic", [True, False])
def test_candidates_are_evaluated_in_the_kernel_as_in_python(deterministic):
    policy, arguments = train(Depot).policy, {"deterministic": deterministic, "info_sums": ["fee"]}
    compiled = paceline.evaluate(policy, Depot, 30, **arguments)
    assert compiled == paceline.evaluate(policy, through_python, 30, **arguments)
    assert len(set(compiled.returns)) > 20
