"""What works in Gymnasium's or PettingZoo's own loop works here, and what does not is named."""

import sys
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from crowds import Scripted
from gymnasium.spaces import Box, Discrete, Tuple
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.wrappers import vector
from pettingzoo import AECEnv
from toys import LINE, TOYS, Toy, column, spying, train

import paceline
from paceline import PacelineError
from paceline.cli import main


class Changed(Toy):
    """Its steps' outcomes go through a function."""

    def __init__(self, change):
        super().__init__()
        self.change = change

    def step(self, action):
        return self.change(*super().step(action))


@pytest.mark.parametrize(
    "reward",
    [np.ones(1), [1], np.ones((1, 1), int), np.float16(1), np.uint8(1), np.True_],
    ids=repr,
)
def test_a_reward_may_be_one_number_in_any_form(reward):
    run = train(lambda: Changed(lambda obs, _, over, *rest: (obs, reward, [over], *rest)))
    assert set(column(run, "AverageEpRet")) == {5}

    class Crowd(Scripted):
        def step(self, actions):
            observations, rewards, *rest = super().step(actions)
            return observations, dict.fromkeys(rewards, reward), *rest

    assert set(column(train(lambda: Crowd({"a": [(0, 3)]})), "AverageEpRet")) == {3}


class Counting(VectorEnv):
    """Resets in the same step, every three steps, and declares no mode."""

    num_envs, single_observation_space, single_action_space = 4, LINE, Discrete(2)

    def __init__(self, key=None, reward=1.0):
        self.metadata, self.key, self.reward = {}, key, reward

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return np.zeros((4, 1)), {}

    def step(self, actions):
        self.t = (self.t + 1) % 3
        over = np.full(4, not self.t)
        info = {self.key: np.full((4, 1), 3.0)} if self.key and not self.t else {}
        info["events"] = []  # not one for each copy
        return np.full((4, 1), self.t), np.full((4, 1), self.reward), over, over & False, info


@pytest.mark.parametrize("key", ["final_obs", "final_observation"])
def test_an_undeclared_same_step_reset_is_recognised_by_its_final_observation(key):
    run = train(lambda: Counting(key), algo=(spy := spying()))
    assert set(column(run, "EpLen")) == {3}
    assert set(spy.seen[-1].features[:, 0]) == {0, 1, 2}


def test_an_undeclared_same_step_reset_is_never_passed_over_in_silence(capsys):
    with pytest.raises(PacelineError, match=r'metadata\["autoreset_mode"\]'):
        train(Counting)
    train(lambda: Counting(reward=0.0))
    assert "declares no autoreset_mode" in capsys.readouterr().err


def test_a_time_limit_holds_under_a_wrapper_that_resets_only_as_a_whole():
    def make():
        env = vector.NormalizeObservation(SyncVectorEnv([lambda: Toy(3), lambda: Toy(99)] * 2))
        env.update_running_mean = False
        return env

    run = train(make, max_episode_steps=7)
    assert (set(column(run, "MinEpRet")), set(column(run, "MaxEpRet"))) == ({3}, {7})


@pytest.mark.parametrize("mode", list(AutoresetMode)[:2])
def test_infos_may_come_as_a_list(mode):
    run = train(lambda: vector.DictInfoToList(SyncVectorEnv([Toy] * 4, autoreset_mode=mode)))
    assert set(column(run, "EpLen")) == {5}


def test_a_policy_from_a_vector_form_with_other_spaces_is_evaluated_on_that_form():
    def stacked(num_envs):
        return SyncVectorEnv(
            [lambda: gymnasium.wrappers.FrameStackObservation(Toy(), 3)] * num_envs
        )

    gymnasium.register("Stacked-v0", entry_point=Toy, vector_entry_point=stacked)
    policy = train("Stacked-v0").policy
    assert paceline.evaluate(policy, "Stacked-v0", 3).returns == [5, 5, 5]
    assert paceline.evaluate(policy, "Stacked-v0", 2, max_episode_steps=3).returns == [3, 3]


def test_mappo_trains_where_state_is_not_a_method():
    run = train("classic/rps-v2", algo="mappo", max_episode_steps=5)
    assert set(column(run, "AverageEpRet")) == {0}


def test_seeds_fit_the_31_bits_of_a_game_in_c():
    seeds = []

    class Game(Scripted):
        def reset(self, seed=None, options=None):
            seeds.append(seed)
            return super().reset()

    train(lambda: Game({"a": [(0, 2)]}))
    assert len(set(seeds)) > 100
    assert max(seeds) < 2**31


def test_a_turn_based_reward_is_what_last_gives():
    class Sloppy(AECEnv):
        """Never clears `rewards`, which PettingZoo's own loop does not read."""

        possible_agents, metadata = ["a", "b"], {}

        def observation_space(self, agent):
            return LINE

        def action_space(self, agent):
            return Discrete(2)

        def observe(self, agent):
            return np.zeros(1, np.float32)

        def reset(self, seed=None, options=None):
            self.agents, self.agent_selection, self.t = ["a", "b"], "a", 0
            self.rewards, self._cumulative_rewards = {"a": 0, "b": 0}, {"a": 0, "b": 0}
            self.terminations, self.truncations = {"a": False, "b": False}, {"a": False, "b": False}
            self.infos = {"a": {}, "b": {}}

        def step(self, action):
            agent = self.agent_selection
            if self.terminations[agent]:
                return self._was_dead_step(action)
            self.rewards[agent] = self._cumulative_rewards[agent] = 1
            self.t, self.agent_selection = self.t + 1, "ab"[agent == "a"]
            self.terminations = dict.fromkeys(self.agents, self.t == 6)

    assert paceline.evaluate(train(Sloppy).policy, Sloppy, 2).agent_returns == {
        "a": [3, 3],
        "b": [3, 3],
    }


def test_evaluation_has_seeds_of_its_own():
    seeds = []

    class Seen(Toy):
        def reset(self, *, seed=None, options=None):
            seeds.append(seed)
            return super().reset(seed=seed)

    policy = train(Seen).policy
    trained, seeds[:] = set(seeds), []
    paceline.evaluate(policy, Seen, 2)
    assert seeds[0] not in trained


def test_eval_adds_its_arguments_to_the_runs(capsys):
    run = train(f"{TOYS}:Toy", env_kwargs={"length": 9})
    assert (
        main(["eval", str(run.path), "--episodes", "1e0", "--env-kwargs", '{"truncates": 1}']) == 0
    )
    assert "Mean return 9.00" in capsys.readouterr().out


class Seedless(Toy):
    def reset(self):
        return super().reset()


class Infoless(Toy):
    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed)[0]


class VecEnv:
    num_envs, observation_space, action_space = 2, LINE, Discrete(2)

    def step_async(self, actions): ...


class OneReward(Counting):
    def step(self, actions):
        observations, _, *rest = super().step(actions)
        return observations, 1.0, *rest


class Spaceless(gymnasium.Env):
    pass


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (Seedless, r"reset\(\).*'seed'.*GymV21CompatibilityV0"),
        (Infoless, r"reset\(\) returned a float32 array of shape \(1,\).*GymV21"),
        (
            lambda: Changed(lambda o, r, a, b, i: (o, r, a, i)),
            r"step\(\) returned 4 values.*GymV21",
        ),
        (lambda: Changed(lambda *_: None), r"step\(\) returned None"),
        (
            lambda: Changed(lambda o, r, *x: (o, [r, r], *x)),
            r"\[1.0, 1.0\] as the reward.*ParallelEnv",
        ),
        (lambda: Changed(lambda o, r, *x: (o, np.ones(3), *x)), "LinearReward"),
        (lambda: Changed(lambda o, r, *x: (o, None, *x)), "None as the reward"),
        (
            lambda: Changed(lambda o, r, a, *x: (o, r, [a, a], *x)),
            r"\[False, False\] as terminated",
        ),
        (OneReward, "each of the 4 copies"),
        (VecEnv, "Stable-Baselines3 VecEnv"),
        (Spaceless, "must have observation_space and action_space"),
    ],
)
def test_an_error_names_the_call_what_arrived_and_the_adapter(make, words):
    with pytest.raises(PacelineError, match=words):
        train(make)


def test_the_adapter_for_list_rewards_works(monkeypatch):
    monkeypatch.setattr(sys, "path", [str(Path(__file__).parents[2] / "examples"), *sys.path])
    from list_rewards import ListRewards

    class Pair(Toy):
        observation_space, action_space = Tuple([Box(0, 9, (1,))] * 2), Tuple([Discrete(2)] * 2)

        def observe(self):
            return (super().observe(),) * 2

        def pay(self, action):
            return [1.0, 2.0]

    result = paceline.evaluate(
        train(lambda: ListRewards(Pair())).policy, lambda: ListRewards(Pair()), 1
    )
    assert result.agent_returns == {"agent_0": [5], "agent_1": [10]}
