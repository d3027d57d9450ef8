"""Measuring any player, and asking a policy more than its action."""

import copy
import math

import numpy as np
import pytest
from crowds import Scripted
from gymnasium.spaces import Box, MultiDiscrete
from gymnasium.vector import SyncVectorEnv
from levels import Levels
from toys import Bandit, Drift, Recall, TakeTurns, Toy, train

import paceline
from paceline import Evaluation, PacelineError, evaluate


@pytest.mark.parametrize("env", [Drift, lambda: SyncVectorEnv([Drift] * 4)])
def test_a_function_is_measured_exactly_as_a_policy_is(env):
    run = train(Drift)
    results = [evaluate(player, env, 6) for player in (run.policy, run.path, run.policy.act)]
    assert results[0] == results[1]
    assert results[2].lengths == results[0].lengths
    assert results[2].returns == pytest.approx(results[0].returns, rel=1e-5)


@pytest.mark.parametrize("by", ["info", "observation", "method"])
def test_players_get_the_legal_choices(by):
    for player in ("random", lambda obs, mask: mask.argmax()):
        assert evaluate(player, TakeTurns, 2, env_kwargs={"by": by}).returns == [5, 5]


def test_a_function_plays_every_agent():
    result = evaluate(lambda obs: 1, lambda: Scripted({"a": [(0, 2)], "b": [(0, 4)]}), 1)
    assert result.agent_returns == {"a": [2], "b": [4]}


def test_an_object_is_reset_only_where_it_plays_alone():
    class Player:
        resets = 0

        def reset(self):
            self.resets += 1

        def __call__(self, obs):
            return 0

    def make():
        return Scripted({"a": [(0, 2)], "b": [(1, 4)]})

    evaluate(both := Player(), make, 3)
    evaluate(one := Player(), make, 3, random_agents=["a"])
    assert (both.resets, one.resets) == (0, 3)


def test_what_is_not_a_player_or_not_an_action_is_refused():
    with pytest.raises(PacelineError, match="not a player"):
        evaluate(3, Toy)
    with pytest.raises(PacelineError, match=r"The player.*action None does not fit Discrete\(2\)"):
        evaluate(lambda obs: None, Toy)


def test_an_evaluation_has_each_episodes_infos():
    class Sometimes(Levels):
        def info(self):
            return super().info() | ({"long": True} if self.t > 20 else {})

    result = evaluate("random", Sometimes, 12, info_sums=["cost"])
    assert result.infos["Sum/cost"] == [2 * length for length in result.lengths]
    assert result.infos["deep.even"] == [length % 2 == 0 for length in result.lengths]
    assert list(map(math.isnan, result.infos["long"])) == [n <= 20 for n in result.lengths]


@pytest.mark.parametrize(("count", "t"), [(2, 12.706), (10, 2.262), (1000, 1.962)])
def test_the_confidence_interval_is_students(count, t):
    returns = np.random.default_rng(0).normal(5, 2, count)
    reach = t * returns.std(ddof=1) / math.sqrt(count)
    low, high = Evaluation(list(returns), {}, []).confidence_interval
    assert (returns.mean() - low, high - returns.mean()) == pytest.approx((reach, reach), rel=1e-3)


def test_a_batch_acts_as_its_observations_do_alone():
    policy = train(Drift).policy
    observations = np.random.default_rng(0).normal(100, 10, (5, 2))
    for action, obs in zip(policy.act_batch(observations), observations, strict=True):
        assert action == policy.act(obs)
    samples = policy.act_batch([observations[0]] * 9, deterministic=False)
    assert len({sample["push"][0] for sample in samples}) > 2
    assert policy.act_batch([]) == []
    with pytest.raises(PacelineError, match=r"index 1 of the batch.*nan"):
        policy.act_batch([[0, 0], [0, math.nan], [0, 0]])


def test_a_recurrent_batch_keeps_a_state_for_each_place():
    policy = train(Drift, model="lstm", hidden=8).policy
    episodes = np.random.default_rng(0).normal(100, 10, (3, 2, 2))
    together = [policy.act_batch(step) for step in episodes][-1]
    with pytest.raises(PacelineError, match=r"Call reset\(\)"):
        policy.act_batch(episodes[0, :1])
    for place in range(2):
        policy.reset()
        value = policy.value(episodes[0, place])
        assert policy.value(episodes[0, place]) == value
        alone = [policy.act(obs) for obs in episodes[:, place]][-1]
        assert alone["push"] == pytest.approx(together[place]["push"], abs=1e-6)


def test_a_copy_of_a_recurrent_policy_plays_an_episode_of_its_own():
    policy = train(Drift, model="lstm", hidden=8).policy
    obs, twin = [100.0, 10.0], copy.copy(policy)
    first, second = (policy.act(obs)["push"] for _ in range(2))
    assert twin.act(obs)["push"] == first != second


def test_probabilities_are_those_of_the_samples():
    policy = train(lambda: Bandit(MultiDiscrete([3, 2]), lambda a: float(a[0]))).policy
    mask = [1, 0, 1, 1, 1]
    policy.reset(seed=0)
    samples = np.array(policy.act_batch([[0.0]] * 4000, [mask] * 4000, deterministic=False))
    shares = np.concatenate([np.bincount(branch) / 4000 for branch in samples.T])
    assert policy.probabilities([0.0], mask) == pytest.approx(shares, abs=0.03)
    assert policy.probabilities([0.0], mask)[1] == 0
    with pytest.raises(PacelineError, match="no choices"):
        train(lambda: Bandit(Box(-1, 1, (1,)))).policy.probabilities([0.0])


@pytest.mark.parametrize("model", ["mlp", "lstm"])
def test_a_value_is_in_the_rewards_units(model):
    class Rich(Toy):
        def pay(self, action):
            return 1000.0

    run = train(Rich, gamma=0.5, steps=1536, lr=0.01, model=model, hidden=16, minibatch_size=32)
    assert paceline.load(run.path).value([0.0]) == pytest.approx(1937.5, rel=0.03)
    with pytest.raises(PacelineError, match="vpg"):
        train(Recall, algo="vpg").policy.value([0.0])
