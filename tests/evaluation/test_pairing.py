"""A player and its baseline meet the same luck, and the interval of the gain means what it says."""

import math
import pickle
import random

import gymnasium
import numpy as np
import pytest
import scipy.stats
from crowds import Scripted
from gymnasium.spaces import Discrete
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv
from toys import LINE, TakeTurns, Toy, train

import paceline
from paceline import Evaluation, PacelineError, evaluate
from paceline.envs.compiled import program


class Luck(Toy):
    """Action 1 makes the episode longer, and every step draws a number from the named source."""

    def __init__(self, source="np_random", bonus=0.0):
        super().__init__()
        self.source, self.bonus, self.episodes = source, bonus, 0

    def reset(self, *, seed=None, options=None):
        self.episodes += 1
        if seed is not None:
            self.generator = np.random.default_rng(seed)
        return super().reset(seed=seed)

    def info(self):
        return {"episodes": self.episodes}

    def pay(self, action):
        if not self.t:
            self.length = 7 if action else 3
        if self.source == "late" and self.episodes < 3:
            return 0.0
        sources = {"np_random": self.np_random.normal, "generator": self.generator.normal}
        sources |= {"numpy": np.random.normal, "late": np.random.normal, "random": random.random}
        luck = sources[self.source]()
        return luck + self.bonus * action if self.t < 3 else 0.0


def slow(obs):
    np.random.random(), random.random()  # a rule may use the global generators too
    return 1


def quick(obs):
    return 0


@pytest.mark.parametrize("source", ["np_random", "generator", "numpy", "random", "late"])
def test_luck_cancels_out_whatever_its_source(source):
    result = evaluate(slow, Luck, 90, baseline=quick, env_kwargs={"source": source})
    assert (result.lengths, result.baseline.lengths) == ([7] * 90, [3] * 90)
    assert len(set(result.returns[2:])) == 88
    assert result.gains == [0] * 90
    assert result.baseline == evaluate(quick, Luck, 90, env_kwargs={"source": source})


def test_a_policy_and_a_function_meet_the_same_global_numbers():
    policy = train(Luck).policy
    result = evaluate(policy, Luck, 4, baseline=slow, env_kwargs={"source": "numpy"})
    assert result.gains == [0] * 4


def vector(mode, copies=3, source="np_random"):
    return lambda: SyncVectorEnv([lambda: Luck(source)] * copies, autoreset_mode=mode)


@pytest.mark.parametrize("env", [Luck(), *map(vector, AutoresetMode), vector("NextStep")()])
def test_instances_and_vector_environments_have_the_same_episodes(env):
    result = evaluate(slow, env, 7, baseline=quick)
    assert result.returns == result.baseline.returns == evaluate(quick, Luck, 7).returns


def test_a_vector_environment_may_use_the_global_generators():
    result = evaluate(slow, vector("NextStep", 2, "numpy"), 6, baseline=quick)
    assert len(set(result.returns)) == 6
    assert result.gains == [0] * 6


class Cases(Luck):
    """Goes through a list of cases, and back to the first when it is given a seed."""

    def reset(self, *, seed=None, options=None):
        self.case = 0 if seed is not None else self.case + 1
        return super().reset(seed=seed)

    def info(self):
        return {"case": self.case}


@pytest.mark.parametrize("source", ["np_random", "generator", "numpy"])
def test_a_list_of_cases_is_played_through_and_still_paired(source):
    result = evaluate(slow, Cases, 5, baseline=quick, env_kwargs={"source": source})
    assert result.infos["case"] == result.baseline.infos["case"] == [0, 1, 2, 3, 4]
    assert result.gains == [0] * 5


def test_the_copies_of_a_vector_environment_go_on_to_further_cases():
    assert len(set(evaluate(quick, lambda: SyncVectorEnv([Cases] * 2), 6).infos["case"])) == 3


class CasesSideBySide(VectorEnv):
    """A vector environment of the user's own, with a list of cases and a generator for each copy.
    The reward is ten times the case's number, plus luck."""

    num_envs, metadata = 2, {"autoreset_mode": AutoresetMode.NEXT_STEP}
    single_observation_space, single_action_space = LINE, Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.first_case = self.first_case + 2 if seed is None else 0
        if seed is not None:
            self.generators = [np.random.default_rng(seed + copy) for copy in range(2)]
        self.steps = 0
        return np.zeros((2, *LINE.shape), np.float32), {}

    def step(self, actions):
        self.steps += 1
        luck = np.array([generator.random() for generator in self.generators])
        rewards = (10 * (self.first_case + np.arange(2)) + luck) * (self.steps == 1)
        ended = self.steps > np.asarray(actions)
        return np.zeros((2, *LINE.shape), np.float32), rewards, ended, np.zeros(2, bool), {}


def test_a_vector_environment_of_the_users_own_goes_on_to_further_cases_and_is_paired():
    result = evaluate(slow, CasesSideBySide, 6, baseline=quick)
    assert [total // 10 for total in result.returns] == [0, 1, 2, 3, 4, 5]
    assert result.gains == [0] * 6


@pytest.mark.parametrize("source", ["generator", "numpy"])
def test_an_environment_may_pass_a_seed_of_none_on_to_numpy(source):
    class Reseeded(Cases):
        def reset(self, *, seed=None, options=None):
            outcome = super().reset(seed=seed)
            self.generator = np.random.default_rng(seed)
            np.random.seed(seed and seed % 2**32)
            return outcome

    from_system = np.random.bit_generator.randbits
    result = evaluate(slow, Reseeded, 4, baseline=quick, env_kwargs={"source": source})
    assert result.infos["case"] == [0, 1, 2, 3]
    assert len(set(result.returns)) == 4
    assert result.gains == [0] * 4
    assert np.random.bit_generator.randbits is from_system


def test_each_episode_has_one_reset():
    assert evaluate(quick, Luck, 4).infos["episodes"] == [1, 2, 3, 4]


class Walk(paceline.CompiledEnv):
    """Luck, compiled. It shows how many episodes it has begun."""

    observation_space, action_space = LINE, Discrete(2)
    state = np.dtype([("t", "i8"), ("episodes", "i8")])
    params = {"table": np.zeros(1)}  # noqa: RUF012

    @staticmethod
    def reset_state(s, p, rng):
        s.t, s.episodes = 0, s.episodes + 1

    @staticmethod
    def step_state(s, p, action, rng):
        s.t += 1
        luck = rng.normal() + action * p.table[-1]
        return luck * (s.t <= 3), s.t >= 3 + 4 * action

    @staticmethod
    def observe(s, p, obs):
        obs[0] = s.episodes


def test_a_compiled_environment_is_paired_and_compiled_once():
    result = evaluate(slow, Walk, 4, baseline=quick, keep_steps=True)
    assert result.returns == result.baseline.returns == evaluate(quick, Luck, 4).returns
    assert result.baseline.steps["obs"].tolist() == np.repeat([1, 2, 3, 4], 3).tolist()
    programs = len(program._programs)
    scenarios = [{"table": [0, 1]}, {"table": np.arange(3.0)}]
    assert evaluate(slow, Walk, 1, baseline=quick, scenarios=scenarios).gains == pytest.approx(
        [3, 6]
    )
    assert len(program._programs) == programs


class Duel(Scripted):
    """Agent a decides how long the game is, and earns b's first three actions as binary digits."""

    def __init__(self):
        super().__init__({"a": [(0, 3)], "b": [(0, 3)]})

    def step(self, actions):
        self.lives = dict.fromkeys("ab", ((0, 7 if actions["a"] else 3),))
        earned = actions["b"] * 2**self.t if self.t < 3 else 0
        observations, _, *rest = super().step(actions)
        return observations, {"a": earned, "b": -earned}, *rest


def tossing(obs):
    return np.random.randint(2)


@pytest.mark.parametrize("opponent", ["random", tossing, ["random", quick, slow]])
def test_opponents_have_the_same_luck_too(opponent):
    result = evaluate(slow, Duel, 12, baseline=quick, opponents={"b": opponent})
    assert len(set(result.returns)) > 2
    assert result.gains == [0] * 12


def test_an_environment_that_ignores_its_seed_is_pointed_out():
    class Wild(Toy):
        def observe(self):
            return np.float32([random.SystemRandom().random()])

    with pytest.warns(UserWarning, match="different observations"):
        evaluate(slow, Wild, 2, baseline=quick)


def test_scenarios_add_to_the_arguments_and_have_seeds_of_their_own():
    scenarios = [{}, {"bonus": 1.0}, {"bonus": 5.0}]
    arguments = {"source": "generator", "bonus": 2.0}
    result = evaluate(slow, Luck, 2, baseline=quick, scenarios=scenarios, env_kwargs=arguments)
    assert result.scenarios == [0, 0, 1, 1, 2, 2]
    assert result.gains == pytest.approx([6, 6, 3, 3, 15, 15])
    assert len(set(result.baseline.returns)) == 6
    wanted = scipy.stats.ttest_1samp([6, 3, 15], 0).confidence_interval()
    assert result.gain_interval == pytest.approx(wanted)
    wanted = scipy.stats.ttest_1samp(result.scenario_returns, 0).confidence_interval()
    assert result.confidence_interval == pytest.approx(wanted)
    assert pickle.loads(pickle.dumps(result)) == result


def test_one_episode_gives_no_interval_and_no_baseline_no_gain():
    assert evaluate(slow, Luck, 1, baseline=quick).gain_interval == (-math.inf, math.inf)
    alone = evaluate(slow, Luck, 2)
    assert alone.baseline is alone.gain is alone.gain_interval is alone.steps is None


@pytest.mark.parametrize(("scenarios", "episodes"), [(1, 3), (1, 30), (4, 10)])
def test_the_interval_covers_the_true_gain_95_times_in_100(scenarios, episodes):
    rng, covered = np.random.default_rng(0), 0
    index = np.repeat(range(scenarios), episodes)
    for _ in range(2000):
        luck = rng.normal(0, 50, len(index))
        by_scenario = rng.normal(0, 3 if scenarios > 1 else 0, scenarios)[index]
        returns = luck + 1 + by_scenario + rng.normal(size=len(index))
        rule = Evaluation(luck.tolist(), {}, [])
        result = Evaluation(returns.tolist(), {}, [], scenarios=index.tolist(), baseline=rule)
        low, high = result.gain_interval
        covered += low <= 1 <= high
    assert covered / 2000 == pytest.approx(0.95, abs=0.02)  # four standard errors


def test_a_policys_time_limit_holds_for_both_players():
    policy = train(Toy, max_episode_steps=2).policy
    assert evaluate(quick, Toy, 1, baseline=policy).lengths == [2]
    assert evaluate(policy, Toy, 1, baseline=quick).baseline.lengths == [2]


@pytest.mark.parametrize(
    ("env", "arguments", "message"),
    [
        (Toy, {"scenarios": {"length": 3}}, "cannot be a dict"),
        (Toy, {"scenarios": []}, "from 1 to"),
        (Toy, {"scenarios": iter(dict, None)}, "from 1 to"),
        (Toy, {"scenarios": [{}, 3]}, r"scenarios\[1\] is not a dict"),
        (Toy, {"scenarios": [{}, {"size": 3}]}, r"scenarios\[1\]: Toy does not take"),
        (Toy(), {"scenarios": [{"length": 3}]}, "already made"),
        (Toy, {"baseline": 3}, "not a player"),
        (TakeTurns, {"baseline": quick}, "baseline played.*step 1.*mask forbids"),
        (gymnasium.make("Pendulum-v1"), {"baseline": lambda obs: None}, "baseline played"),
    ],
)
def test_mistakes_are_named(env, arguments, message):
    with pytest.raises(PacelineError, match=message):
        evaluate("random", env, 2, **arguments)
